"""The rotary position embedding."""

from __future__ import annotations

import paddle
from paddle import Tensor
from paddle.distributed import Replicate, Shard

from vendor_layers.errors import UsageError
from vendor_layers.ops.dispatch import attempt, cast, require_floats, widened, zeros_from
from vendor_layers.ops.sharding import Strategy, register_sharding

_MODES = ("half", "interleave")


def rotate(x: Tensor, mode: str) -> Tensor:
    """Maps each pair (a, b) to (-b, a)."""
    if mode == "half":
        first, second = paddle.split(x, 2, axis=-1)
        return paddle.concat([-second, first], axis=-1)
    pairs = x.reshape([*[0] * (x.ndim - 1), x.shape[-1] // 2, 2])
    return rotate(pairs, "half").flatten(-2)


def _check(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> None:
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
    _check(x, cos, sin, rotary_mode)
    return [
        Strategy(
            [Shard(axis)]
            + [Replicate() if t.shape[axis] == 1 else Shard(axis) for t in (cos, sin)],
            [Shard(axis)],
        )
        for axis in range(x.ndim - 1)
    ]


@register_sharding(_strategies)
def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half") -> Tensor:
    """`x * cos + rotate(x) * sin`, in the dtype of `x`.

    Args:
        x: In any layout whose last axis is the head's width: BNSD, BSND, SBND or TND.
        cos, sin: Full-width tables with the axes of `x`, of size 1 where they broadcast.
        rotary_mode: A pair is two values half the width apart ("half"), or adjacent
            ("interleave").
    """
    _check(x, cos, sin, rotary_mode)
    if 0 in x.shape:
        return zeros_from(x.shape, x, cos, sin)
    out = attempt("rotary_mul", x, cos, sin, rotary_mode)
    if out is not None:
        return out
    wide = widened(x)
    out = wide * cast(cos, wide.dtype) + rotate(wide, rotary_mode) * cast(sin, wide.dtype)
    return cast(out, x.dtype)
