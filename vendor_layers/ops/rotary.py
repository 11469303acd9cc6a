"""The rotary position embedding."""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Replicate, Shard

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
    sum_to,
)
from vendor_layers.ops.sharding import Strategy
from vendor_layers.tensors.dtypes import cast, widened

_MODES = ("half", "interleave")
_TABLES = ("cos", "sin")


def rotate(x: Tensor, mode: str) -> Tensor:
    """Maps each pair (a, b) to (-b, a)."""
    if mode == "half":
        first, second = paddle.split(x, 2, axis=-1)
        return paddle.concat([-second, first], axis=-1)
    pairs = x.reshape([*[0] * (x.ndim - 1), x.shape[-1] // 2, 2])
    return rotate(pairs, "half").flatten(-2)


def check(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> None:
    require_floats("rotary_mul", x=x, cos=cos, sin=sin)
    if mode not in _MODES:
        raise UsageError(f"Unknown rotary_mode {mode!r}. Use one of {_MODES}.")
    shape = x.shape
    if not 1 < len(shape) <= 4 or shape[-1] % 2:
        raise UsageError(f"rotary_mul needs 2 to 4 axes, the last of even size: {list(shape)}.")
    for table in (cos.shape, sin.shape):
        if (
            len(table) != len(shape)
            or table[-1] != shape[-1]
            or any(n != 1 and n != size > -1 for n, size in zip(table, shape, strict=True))
        ):
            raise UsageError(
                f"A table of shape {list(table)} does not fit x of shape {list(shape)}. Give it "
                "the same axes at full width, with 1 where it broadcasts, such as [1, S, 1, D]."
            )


def _strategies(
    ranks: int, x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half"
) -> list[Strategy]:
    check(x, cos, sin, rotary_mode)
    return [
        Strategy(
            [Shard(axis)]
            + [Replicate() if t.shape[axis] == 1 else Shard(axis) for t in (cos, sin)],
            [Shard(axis)],
        )
        for axis in range(x.ndim - 1)
    ]


def _portable(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    wide = widened(x)
    return cast(wide * cast(cos, wide.dtype) + rotate(wide, mode) * cast(sin, wide.dtype), x.dtype)


def _sample(variant: str, draw: Draw) -> Sample:
    shape, table = {
        "bnsd": ((2, 3, 5, 18), (2, 1, 5, 18)),
        "sbnd": ((5, 2, 3, 64), (5, 1, 1, 64)),
        "tnd": ((5, 3, 64), (5, 1, 64)),
        "two_axes": ((5, 64), (5, 64)),
        "narrow_head": ((2, 5, 3, 64), (1, 5, 1, 64)),
        "decoding": ((2, 1, 3, 128), (1, 1, 1, 128)),
        "per_batch": ((2, 5, 3, 64), (2, 5, 1, 64)),
        "per_head": ((2, 5, 3, 64), (1, 5, 3, 64)),
        # The shape of x does not tell which of these axes is the sequence.
        "square_bsnd": ((4, 4, 4, 128), (1, 4, 1, 128)),
        "square_bnsd": ((4, 4, 4, 128), (1, 1, 4, 128)),
    }.get(variant, ((2, 5, 3, 128), (1, 5, 1, 128)))
    mode = "interleave" if variant == "interleave" else "half"
    arguments = {"x": draw(*shape), "cos": draw(*table), "sin": draw(*table), "rotary_mode": mode}
    if variant == "graded":
        arguments["x"] = graded(draw, 16, *shape[1:])
    elif variant == "unlike_tables":
        arguments["sin"] = draw(2, 1, 3, 128)
    trains_tables = variant in ("trained_tables", "interleave", "bnsd", "sbnd", "unlike_tables")
    return Sample(
        arguments,
        constant=() if trains_tables else _TABLES,
        wide=_TABLES if variant == "float32_tables" else (),
        by_row=variant == "graded",
    )


def _sized(draw: Draw, choose: Choose, batch: int, length: int, heads: int, pairs: int) -> Sample:
    shape, table = choose(
        *[((batch, length, heads), (1, length, 1))] * 3,
        ((batch, length, heads), (batch, length, 1)),
        ((batch, heads, length), (1, 1, length)),
        ((length, batch, heads), (length, 1, 1)),
        ((batch * length, heads), (batch * length, 1)),
    )
    arguments = {
        "x": draw(*shape, 2 * pairs),
        **{name: draw(*table, 2 * pairs) for name in _TABLES},
        "rotary_mode": choose(*_MODES),
    }
    return Sample(arguments, choose(_TABLES, _TABLES, ()), wide=choose((), (), _TABLES))


def _reference(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, rotary_mode: str) -> Reference:
    width = x.shape[-1]
    first = np.arange(width // 2) * (1 if rotary_mode == "half" else 2)
    second = first + (width // 2 if rotary_mode == "half" else 1)
    partner, sign = np.empty(width, int), np.ones(width)
    partner[first], partner[second], sign[first] = second, first, -1
    turned = x[..., partner] * sign

    def gradients(grad: np.ndarray) -> tuple[np.ndarray, ...]:
        dx = grad * cos + (grad * sin * sign)[..., partner]
        return dx, sum_to(grad * x, cos), sum_to(grad * turned, sin)

    return x * cos + turned * sin, gradients


_VARIANTS = (
    *("plain", "interleave", "bnsd", "sbnd", "tnd", "trained_tables", "strided", "two_axes"),
    *("narrow_head", "decoding", "per_batch", "per_head", "square_bsnd", "square_bnsd"),
    *("graded", "unlike_tables", "float32_tables"),
)
_AXES = {
    "batch": Axis((1, 2)),
    "length": Axis((3, 1, 6)),
    "heads": Axis((2, 1, 3)),
    "pairs": Axis((64, 32, 2, 9), 40_001),
}
ROTARY = Operation(
    "rotary_mul",
    _portable,
    _strategies,
    _VARIANTS,
    _sample,
    _reference,
    family=Family(_AXES, _sized, lambda **sizes: 2 * math.prod(sizes.values())),
    non_finite=("interleave", "narrow_head"),
)


@ROTARY.entry
def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half") -> Tensor:
    """`x * cos + rotate(x) * sin`, in the dtype of `x`.

    Args:
        x: In any layout whose last axis is the head's width: BNSD, BSND, SBND or TND.
        cos, sin: Full-width tables with the axes of `x`, of size 1 where they broadcast.
        rotary_mode: A pair is two values half the width apart ("half"), or adjacent
            ("interleave").
    """
    check(x, cos, sin, rotary_mode)
    if 0 in x.shape:
        return zeros_from(x.shape, x, cos, sin)
    return ROTARY(x, cos, sin, rotary_mode)
