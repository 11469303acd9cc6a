"""The gated activation."""

from __future__ import annotations

import paddle
from paddle import Tensor
from paddle.distributed import Shard

from vendor_layers.errors import UsageError
from vendor_layers.ops.dispatch import attempt, cast, require_floats, widened, zeros_from
from vendor_layers.ops.sharding import Strategy, register_sharding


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


@register_sharding(_strategies)
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    """`silu(x) * y`. Without `y`, the two are the halves of the last axis of `x`."""
    _check(x, y)
    if 0 in x.shape:
        return zeros_from([*x.shape[:-1], x.shape[-1] // (2 if y is None else 1)], x, y)
    out = attempt("swiglu", x, y)
    if out is not None:
        return out
    gate, up = paddle.split(widened(x), 2, axis=-1) if y is None else (widened(x), widened(y))
    return cast(gate * paddle.nn.functional.sigmoid(gate) * up, x.dtype)
