"""Products of runs of rows, each with a matrix of its own, as experts need."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Replicate, Shard

from vendor_layers.backend.refusal import Refusal
from vendor_layers.core.layout import whole_number
from vendor_layers.core.precision import current_precision
from vendor_layers.errors import UsageError
from vendor_layers.ops.arguments import require_floats, zeros_from
from vendor_layers.ops.declaration import (
    Axis,
    Choose,
    Draw,
    Family,
    Operation,
    Reference,
    Sample,
    graded,
)
from vendor_layers.ops.sharding import Strategy
from vendor_layers.paddle_internals.amp import autocast_dtype
from vendor_layers.paddle_internals.storage import shared_run
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import cast, dtype_name, widened
from vendor_layers.tensors.function import Function, Saved
from vendor_layers.tensors.views import contiguous

_NO_BFLOAT16 = Refusal(
    "Paddle has no bfloat16 matmul on the CPU, so it runs in float32",
    "Use the cpu backend, on a processor with bfloat16 instructions.",
)
_SIZES = {
    "empty_groups": (0, 9, 0, 8, 0),
    "one_group": (17,),
    "few_rows": (1, 2, 0, 4, 3),
    "empty": (0, 0),
}


def _checked_sizes(x: Tensor, weight: Tensor, group_sizes: Sequence[int]) -> tuple[int, ...]:
    require_floats("grouped_matmul", x=x, weight=weight)
    if isinstance(group_sizes, Tensor | np.ndarray):
        group_sizes = group_sizes.tolist()
    if not isinstance(group_sizes, Sequence):
        raise UsageError(f"group_sizes must be a list of counts of rows, not {group_sizes!r}.")
    sizes = tuple([whole_number("Each of group_sizes", size, 0) for size in group_sizes])
    if weight.ndim != 3 or [sum(sizes), weight.shape[1]] != x.shape or len(sizes) != len(weight):
        raise UsageError(
            "grouped_matmul takes [rows, in], [groups, in, out], and for each group its number of "
            f"rows. It got {list(x.shape)}, {list(weight.shape)} and {list(sizes)}."
        )
    return sizes


def _strategies(
    ranks: int, x: Tensor, weight: Tensor, group_sizes: Sequence[int]
) -> list[Strategy]:
    _checked_sizes(x, weight, group_sizes)
    return [Strategy([Replicate(), Shard(2)], [Shard(1)])]


def matrix_of(stack: Tensor, index: int) -> Tensor:
    """`stack[index]` in the same memory and with no gradient. Ascend slices no bytes."""
    return shared_run(stack, index, index + 1).reshape(stack.shape[1:])


class _Matrices(Function):
    """`paddle.split` would copy them, and each product would keep its copy until backward."""

    label = "ops.grouped_matmul"
    twice = True

    def forward(self, *inputs: Tensor) -> tuple[tuple[Tensor, ...], Saved]:
        stack = contiguous(inputs[0]).detach()
        # It is saved so that a change in place is noticed.
        return tuple([matrix_of(stack, index) for index in range(len(stack))]), inputs

    def backward(self, saved: Saved, *grads: Tensor) -> Sequence[Tensor]:
        return [paddle.stack(grads)]


def _matrices(stack: Tensor) -> Sequence[Tensor]:
    if not paddle.in_dynamic_mode():
        return paddle.unbind(stack)
    matrices = _Matrices()(stack)
    return [matrices] if isinstance(matrices, Tensor) else matrices


def _portable(x: Tensor, weight: Tensor, group_sizes: Sequence[int], precision: str) -> Tensor:
    dtype = x.dtype
    if paddle.get_device() == "cpu":
        if precision != "float32":
            resolve().fallbacks.record("matmul_precision", _NO_BFLOAT16)
        x, weight = widened(x), widened(weight)
    elif precision != "float32" and dtype == paddle.float32:
        x, weight = x.astype(precision), weight.astype(precision)
    # Splits, since the gradient of each slice would be as large as the whole.
    runs = paddle.split(x, [size for size in group_sizes if size])
    matrices = itertools.compress(_matrices(weight), group_sizes)
    products = [paddle.matmul(run, m) for run, m in zip(runs, matrices, strict=True)]
    return cast(paddle.concat(products), dtype)


def _sample(variant: str, draw: Draw) -> Sample:
    sizes = _SIZES.get(variant, (6, 5, 7))
    x = graded(draw, sum(sizes), 21) if variant == "graded" else draw(sum(sizes), 21)
    arguments = {"x": x, "weight": draw(len(sizes), 21, 34), "group_sizes": sizes}
    constant = {"frozen": ("weight",), "graded": ("weight",), "constant_rows": ("x",)}
    return Sample(arguments, constant=constant.get(variant, ()), by_row=variant == "graded")


def _sized(draw: Draw, choose: Choose, rows: int, groups: int, inner: int, outer: int) -> Sample:
    cuts = np.sort((np.abs(draw(groups - 1)) * 997).astype("int64") % (rows + 1))
    sizes = tuple(np.diff([0, *cuts, rows]).tolist())
    # Of one sign, since a lone sum of products can cancel to nothing.
    x, weight = np.abs(draw(rows, inner)), np.abs(draw(groups, inner, outer, scale=0.25))
    return Sample({"x": x, "weight": weight, "group_sizes": sizes})


def _reference(x: np.ndarray, weight: np.ndarray, group_sizes: Sequence[int]) -> Reference:
    bounds = np.cumsum(group_sizes)[:-1]
    groups = list(zip(np.split(x, bounds), weight, strict=True))

    def gradients(grad: np.ndarray) -> tuple[np.ndarray, ...]:
        pairs = list(zip(np.split(grad, bounds), groups, strict=True))
        dx = np.concatenate([part @ matrix.T for part, (_, matrix) in pairs])
        return dx, np.stack([run.T @ part for part, (run, _) in pairs])

    return np.concatenate([run @ matrix for run, matrix in groups]), gradients


_AXES = {
    "rows": Axis((24, 1, 7), 4099),
    "groups": Axis((4, 1, 3), 65),
    "inner": Axis((32, 3, 21), 1025),
    "outer": Axis((48, 5, 17), 1025),
}
GROUPED_MATMUL = Operation(
    "grouped_matmul",
    _portable,
    _strategies,
    ("plain", *_SIZES, "strided", "frozen", "constant_rows", "graded"),
    _sample,
    _reference,
    family=Family(
        _AXES,
        _sized,
        lambda rows, groups, inner, outer: rows * (inner + outer) + groups * inner * outer,
    ),
)


@GROUPED_MATMUL.entry
def grouped_matmul(x: Tensor, weight: Tensor, group_sizes: Sequence[int]) -> Tensor:
    """Each run of rows of `x` times its own matrix of `weight`, which is `[groups, in, out]`.

    Args:
        group_sizes: The length of each run. It may be 0. The host has to wait to read a tensor.
    """
    sizes, dispatcher = _checked_sizes(x, weight, group_sizes), resolve()
    narrow = None if dispatcher.device == "cpu" else autocast_dtype()
    if narrow is not None and weight.dtype != paddle.float64:
        x, weight = cast(x, narrow), cast(weight, narrow)
    if x.dtype != weight.dtype:
        raise UsageError(
            f"x is {dtype_name(x.dtype)} but the weight is {dtype_name(weight.dtype)}. Cast one."
        )
    if 0 in x.shape or 0 in weight.shape:
        return zeros_from([x.shape[0], weight.shape[2]], x, weight)
    precision = current_precision()
    if precision != "float32" and (refusal := dispatcher.backend.precision_refusal(precision)):
        dispatcher.fallbacks.record("matmul_precision", refusal)
        precision = "float32"
    return GROUPED_MATMUL(x, weight, sizes, precision)
