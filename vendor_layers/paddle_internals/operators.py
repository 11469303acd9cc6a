"""Paddle's kernels without their Python wrappers, which cost more than a small kernel does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.base import core
from paddle.base.framework import OpProtoHolder, _current_expected_place_

from vendor_layers.core import settings

add = _C_ops.add
concat = _C_ops.concat
empty_at = _C_ops.empty
matmul = _C_ops.matmul
moe_combine = _C_ops.moe_combine
reshape = _C_ops.reshape
squared_l2_norm = _C_ops.squared_l2_norm
sum_over = _C_ops.sum
swiglu = _C_ops.swiglu


def empty(shape: Sequence[int], dtype: Any) -> Tensor:
    return _C_ops.empty(shape, dtype, _current_expected_place_())


def sent_to_device(values: Any, dtype: Any, place: Any = None) -> Tensor:
    """As `paddle.to_tensor`, which would first wait for all the device's work."""
    on_host = paddle.to_tensor(values, dtype, paddle.CPUPlace())
    place = _current_expected_place_() if place is None else place
    return on_host if on_host.place._equals(place) else on_host._copy_to(place, False)


def write_steps(block: Tensor, x: Tensor, start: int, stop: int) -> None:
    """`block[:, start:stop] = x`."""
    _C_ops.set_value_with_tensor_(block, x, [start], [stop], [1], [1], [], [])


def write_part(x: Tensor, part: Tensor, place: Sequence[range]) -> None:
    """`x[place] = part`, with a range for each of the leading axes."""
    starts, stops = [span.start for span in place], [span.stop for span in place]
    axes = list(range(len(place)))
    _C_ops.set_value_with_tensor_(x, part, starts, stops, [1] * len(axes), axes, [], [])


def first_steps(block: Tensor, count: int) -> Tensor:
    """`block[:, :count]`."""
    return _C_ops.slice(block, [1], [0], [count], [1], [])


def fused_rms_norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _C_ops.fused_rms_norm_ext(rows, weight, epsilon)[0]


def add_weight_gradient(x: Tensor, grad: Tensor, total: Tensor) -> Tensor:
    """`total + x.T @ grad`, in the memory of `total` where the kernel can."""
    wider = total.element_size() > grad.element_size()
    return _C_ops.fused_linear_param_grad_add(x, grad, total, None, wider, False)[0]


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, bias: Tensor | None = None
) -> Tensor:
    """The kernel itself. Paddle's function of that name may choose another, or drop `causal`."""
    return _C_ops.flash_attn(query, key, value, None, bias, 0.0, causal, False, False, "")[0]


def _seed_and_offset(seed: int) -> Tensor:
    return paddle.to_tensor([seed, 0], "int64", paddle.CPUPlace())


def flash_block(
    inputs: Sequence[Tensor], causal: bool, bias: Tensor | None, dropout: float, seed: int
) -> tuple[Tensor, Tensor]:
    """Of a query, a key and a value: the result, and the log-sum-exp `[batch, heads, queries]`."""
    given = _seed_and_offset(seed), bias, dropout, causal, False, False, ""
    out, _, lse, _ = _C_ops.flash_attn(*inputs, *given)
    return out, lse


def flash_block_gradients(
    inputs: Sequence[Tensor],
    causal: bool,
    bias: Tensor | None,
    dropout: float,
    seed: int,
    results: Sequence[Tensor],
    grad: Tensor,
) -> Sequence[Tensor]:
    """`results` are like those of `flash_block`."""
    given = _seed_and_offset(seed), bias, grad, dropout, causal
    return _C_ops.flash_attn_grad(*inputs, *results, *given)


def packed_flash_attention(
    inputs: Sequence[Tensor], offsets: Tensor, longest: int, scale: float, causal: bool
) -> Tensor:
    """Of a query, a key and a value of `[tokens, heads, width]`."""
    layout = offsets, offsets, None, None, longest, longest
    return _C_ops.flash_attn_unpadded(*inputs, *layout, scale, 0.0, causal, False, False, "")[0]


def causal_flashmask_attention(inputs: Sequence[Tensor], ends: Tensor) -> Tensor:
    """`ends` is `[batch, 1, keys, 1]`: the first query that no longer sees each key."""
    return _C_ops.flashmask_attention(*inputs, ends, None, 0.0, True, False, False, "")[0]


def parallel_cross_entropy(logits: Tensor, target: Tensor, ignored: int, group: Any) -> Tensor:
    """`[rows, 1]`, from this rank's equal share of the vocabulary. The kernel communicates."""
    ring = group.id, group.rank, group.nranks
    return _C_ops.c_softmax_with_cross_entropy(logits, target, ignored, *ring)[1]


def plugin_operators() -> dict[str, Callable[..., list[Tensor]]]:
    """Register the custom operators of each device plug-in, and return them by name."""
    from paddle.utils.cpp_extension import extension_utils

    root = settings.text("CUSTOM_DEVICE_ROOT")
    for library in Path(root).glob("*.so") if root else ():
        extension_utils.load_op_meta_info_and_register_op(str(library))
    known = OpProtoHolder.instance().op_proto_map  # with those that someone registered before
    return {name: functools.partial(core.eager._run_custom_op, name) for name in known}


@functools.cache
def _registry() -> dict[str, list[str]]:
    return core._get_registered_phi_kernels("function")


def kernel_dtypes(kernel: str, device: str) -> set[str]:
    """The dtypes for which Paddle has `kernel` on this type of device."""
    place = "gpu" if device == "rocm" else device.lower()
    # A key reads "(CPU, Undefined(AnyLayout), float32)".
    keys = [key.strip("()").lower().split(", ") for key in _registry().get(kernel, ())]
    registered = {key[-1] for key in keys if key[0] == place}
    return (
        registered & _xpu_list().get(kernel, set()) if registered and place == "xpu" else registered
    )


@functools.cache
def _xpu_list() -> dict[str, set[str]]:
    """An XPU runs a kernel only if the chip's list has it, by its name or a former one."""
    version = core.get_xpu_device_version(core.get_xpu_current_device_id())
    banned = (settings.text("XPU_BLACK_LIST") or "").split(",")
    listed: dict[str, set[str]] = {}
    for name, types in core.get_xpu_device_op_list(version).items():
        dtypes = {
            kind.name.lower().replace("fp", "float").replace("bf16", "bfloat16") for kind in types
        }
        for spelling in () if name in banned else (name, core._get_phi_kernel_name(name)):
            listed.setdefault(spelling, set()).update(dtypes)
    return listed
