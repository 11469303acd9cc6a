"""The fused matmul-and-collective operators. None has a gradient."""

from __future__ import annotations

import paddle
from paddle.base import core

from ._support import HALF_TYPES, calls, choice, custom_op, require, require_one_type, uninitialised

_CHIP = choice("VENDOR_LAYERS_EMULATED_CHIP", ("a2", "a3", "950", "910a"))

# From CANN's operator documents. A chip that they do not confirm is left out. The plug-in's own
# check holds reduce-scatter to 8 ranks, although the later chips' kernels go further.
_WORLD_SIZES: dict[str, dict[str, tuple[int, ...]]] = {
    "fused_allgather_mm": {"a2": (2, 4, 8), "a3": (2, 4, 8, 16, 32)},
    "fused_mm_reduce_scatter": {"a2": (2, 4, 8), "a3": (2, 4, 8), "950": (2, 4, 8)},
    "fused_mm_allreduce": {"a2": (1, 2, 4, 8), "950": (1, 2, 4, 8, 16, 32, 64)},
}
_INNER_SIZES = {
    "fused_allgather_mm": range(256, 65535),
    "fused_mm_reduce_scatter": range(256, 65535),
    "fused_mm_allreduce": range(1, 2**31),
}

_groups: dict[str, core.ProcessGroupCustom] = {}
_used_names: set[str] = set()
_get_comm_name = core.ProcessGroupCustom.get_comm_name


def _record_comm_name(group: core.ProcessGroupCustom, rank: int) -> str:
    name: str = _get_comm_name(group, rank)
    _groups[name] = group
    calls["get_comm_name"] += 1
    return name


# The operators receive only the name, so remember which group each name came from.
core.ProcessGroupCustom.get_comm_name = _record_comm_name


@custom_op("fused_allgather_mm")
def fused_allgather_mm(
    x1: paddle.Tensor,
    x2: paddle.Tensor,
    bias: paddle.Tensor | None,
    hcom: str,
    world_size: int,
    gather_index: int,
    gather_output: bool,
    comm_turn: int,
) -> list[paddle.Tensor]:
    """`[gathered @ x2, gathered]`, where `gathered` stacks the rows of every rank's `x1`."""
    require(gather_index == 0, f"gather_index must be 0, not {gather_index!r}.")
    require(_is_zero(bias), "fused_allgather_mm takes no bias but zeros. Add it afterwards.")
    group = _admit("fused_allgather_mm", x1, x2, bias, hcom, world_size, comm_turn)
    gathered = paddle.empty([x1.shape[0] * world_size, x1.shape[1]], x1.dtype)
    group.all_gather_into_tensor_on_calc_stream(gathered, x1.detach().contiguous())
    product = _product(gathered, x2, None)
    return [product, gathered if gather_output else uninitialised(x1.dtype)]


@custom_op("fused_mm_reduce_scatter")
def fused_mm_reduce_scatter(
    x1: paddle.Tensor,
    x2: paddle.Tensor,
    bias: paddle.Tensor | None,
    hcom: str,
    world_size: int,
    reduce_op: str,
    comm_turn: int,
) -> paddle.Tensor:
    """This rank's rows of the sum over ranks of `x1 @ x2 + bias`."""
    require(reduce_op == "sum", f"reduce_op must be 'sum', not {reduce_op!r}.")
    require(
        _CHIP == "950" or _is_zero(bias),
        f"fused_mm_reduce_scatter takes no bias but zeros on chip {_CHIP}. Add it afterwards.",
    )
    group = _admit("fused_mm_reduce_scatter", x1, x2, bias, hcom, world_size, comm_turn)
    rows = x1.shape[0]
    require(rows % world_size == 0, f"world_size {world_size} must divide x1's {rows} rows.")
    output = paddle.empty([rows // world_size, x2.shape[1]], x1.dtype)
    group.reduce_scatter_tensor_on_calc_stream(output, _product(x1, x2, bias), core.ReduceOp.SUM)
    return output


@custom_op("fused_mm_allreduce")
def fused_mm_allreduce(
    x1: paddle.Tensor,
    x2: paddle.Tensor,
    bias: paddle.Tensor | None,
    hcom: str,
    reduce_op: str,
    comm_turn: int,
) -> paddle.Tensor:
    """The sum over ranks of `x1 @ x2 + bias`: a bias counts once for each rank."""
    require(reduce_op == "sum", f"reduce_op must be 'sum', not {reduce_op!r}.")
    group = _admit("fused_mm_allreduce", x1, x2, bias, hcom, _group(hcom).size(), comm_turn)
    output = _product(x1, x2, bias)
    group.all_reduce_on_calc_stream(output, core.ReduceOp.SUM)
    return output


def _admit(
    name: str,
    x1: paddle.Tensor,
    x2: paddle.Tensor,
    bias: paddle.Tensor | None,
    hcom: str,
    world_size: int,
    comm_turn: int,
) -> core.ProcessGroupCustom:
    """Checks the limits that the three operators share, and returns the group."""
    require(
        x1.ndim == x2.ndim == 2 and x1.shape[1] == x2.shape[0],
        f"{name} takes 2-D x1 [m, k] and x2 [k, n], not {list(x1.shape)} and {list(x2.shape)}.",
    )
    require_one_type(HALF_TYPES, x1=x1, x2=x2)
    if bias is not None:
        require_one_type(HALF_TYPES, x1=x1, bias=bias)
        require(
            list(bias.shape) == [x2.shape[1]],
            f"bias must have shape [{x2.shape[1]}], not {list(bias.shape)}.",
        )
    inner = _INNER_SIZES[name]
    require(
        x1.shape[1] in inner, f"{name} needs {inner.start} <= k < {inner.stop}, not {x1.shape[1]}."
    )
    require(comm_turn == 0, f"comm_turn must be 0, not {comm_turn!r}.")
    group = _group(hcom)
    require(world_size == group.size(), f"world_size is {world_size}, not hcom's {group.size()}.")
    sizes = _WORLD_SIZES[name].get(_CHIP, ())
    require(bool(sizes), f"{name} is not supported on chip {_CHIP}.")
    require(world_size in sizes, f"{name} runs on {sizes} ranks of chip {_CHIP}, not {world_size}.")
    require(
        _CHIP != "a2" or _used_names <= {hcom},
        "On chip a2 all MC2 operators must share one communicator, and another is in use.",
    )
    _used_names.add(hcom)
    return group


def _group(hcom: str) -> core.ProcessGroupCustom:
    require(
        hcom in _groups,
        f"hcom {hcom!r} names no communicator. Import paddle_custom_device, then pass what "
        "group.process_group.get_comm_name(device_id) returns.",
    )
    return _groups[hcom]


def _is_zero(bias: paddle.Tensor | None) -> bool:
    return bias is None or not bias.astype("float32").numpy().any()


def _product(x1: paddle.Tensor, x2: paddle.Tensor, bias: paddle.Tensor | None) -> paddle.Tensor:
    product = paddle.matmul(x1.detach(), x2.detach())
    return product if bias is None else product + bias.detach()
