"""The gated activation."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Shard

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
    leading_axes,
)
from vendor_layers.ops.sharding import Strategy
from vendor_layers.tensors.dtypes import cast, widened


def _check(x: Tensor, y: Tensor | None) -> None:
    require_floats("swiglu", x=x, y=x if y is None else y)
    shape = x.shape
    if not shape or (y is None and shape[-1] % 2):
        raise UsageError(
            f"swiglu splits the last axis into gate and up, which {list(shape)} does not allow."
        )
    if y is not None and (y.shape != shape or y.dtype != x.dtype):
        raise UsageError(
            f"swiglu needs one shape and dtype, not {list(shape)} of {x.dtype} and "
            f"{list(y.shape)} of {y.dtype}."
        )


def _strategies(ranks: int, x: Tensor, y: Tensor | None = None) -> list[Strategy]:
    _check(x, y)
    if y is None:
        return [Strategy([Shard(axis)], [Shard(axis)]) for axis in range(x.ndim - 1)]
    return [Strategy([Shard(axis)] * 2, [Shard(axis)]) for axis in range(x.ndim)]


def _portable(x: Tensor, y: Tensor | None) -> Tensor:
    gate, up = paddle.split(widened(x), 2, axis=-1) if y is None else (widened(x), widened(y))
    return cast(gate * paddle.nn.functional.sigmoid(gate) * up, x.dtype)


def _sample(variant: str, draw: Draw) -> Sample:
    shape = {"odd_width": (5, 37), "empty": (0, 8)}.get(variant, (5, 2, 48))
    gate, up = draw(*shape, scale=1000.0 if variant == "large" else 3.0), draw(*shape)
    if variant == "graded":
        return Sample({"x": graded(draw, 16, 48), "y": draw(16, 48)}, by_row=True)
    if variant == "tail":  # where the gate is nearly shut
        return Sample({"x": -6 - np.abs(gate), "y": up})
    if variant == "large_up":
        up = draw(*shape, scale=300.0)
    return _as_sample(gate, up, joined=variant == "one_input")


def _as_sample(gate: np.ndarray, up: np.ndarray, joined: bool) -> Sample:
    return Sample({"x": np.concatenate([gate, up], -1)} if joined else {"x": gate, "y": up})


def _sized(draw: Draw, choose: Choose, rows: int, width: int) -> Sample:
    shape = (*leading_axes(choose, rows), width)
    return _as_sample(draw(*shape, scale=3.0), draw(*shape), joined=choose(False, True))


def _reference(x: np.ndarray, y: np.ndarray | None = None) -> Reference:
    gate, up = np.split(x, 2, -1) if y is None else (x, y)
    sigmoid = np.exp(-np.logaddexp(0, -gate))

    def gradients(grad: np.ndarray) -> tuple[np.ndarray, ...]:
        both = grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid
        return (np.concatenate(both, -1),) if y is None else both

    return gate * sigmoid * up, gradients


SWIGLU = Operation(
    "swiglu",
    _portable,
    _strategies,
    (
        *("plain", "one_input", "odd_width", "large", "strided", "empty"),
        *("graded", "tail", "large_up"),
    ),
    _sample,
    _reference,
    family=Family({"rows": Axis((4, 1, 3, 18)), "width": Axis((64, 2, 7, 40))}, _sized),
    non_finite=("one_input", "odd_width"),
    may_round=True,
)


@SWIGLU.entry
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    """`silu(x) * y`. Without `y`, the two are the halves of the last axis of `x`."""
    _check(x, y)
    if 0 in x.shape:
        return zeros_from([*x.shape[:-1], x.shape[-1] // (2 if y is None else 1)], x, y)
    return SWIGLU(x, y)
