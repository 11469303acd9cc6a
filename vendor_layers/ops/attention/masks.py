"""Keeps what attention's masks hide from reaching any kernel, where zero times NaN is NaN."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.storage import memory_span
from vendor_layers.tensors.dtypes import cast, widened

_HUGE = 1e18  # from here on, a product of two values may overflow float32
_WIDEST_SPAN = 16
_HIDING = -9e3  # models hide a key with a bias of -1e4, -1e9 or the lowest number


def causal_visibility(queries: Any, keys: Any) -> Tensor:
    """`[queries, keys]`, True where the query may see the key."""
    return paddle.arange(keys) <= paddle.arange(keys - queries, keys).unsqueeze(1)


def are_tame(*tensors: Tensor) -> bool:
    """Whether all values are known to be finite and not huge. An accelerator is not asked."""
    if not paddle.in_dynamic_mode() or not tensors[0].place.is_cpu_place():
        return False
    return all(_is_tame(x.detach()) for x in tensors)


def _is_tame(x: Tensor) -> bool:
    # Paddle gathers a strided tensor slowly, so first try it together with what lies between.
    span = x if x.is_contiguous() or not x.is_dense() else memory_span(x)
    tries = [span, x] if x.size < span.size <= _WIDEST_SPAN * x.size else [x]
    return any(operators.squared_l2_norm(widened(y)).item() < _HUGE**2 for y in tries)


# Flags are float32 ones and zeros here, since Ascend cannot transpose bools.


def _rows_below(x: Tensor, limit: float) -> Tensor:
    """`[batch, heads, sequence]`. A row with a NaN is below no limit."""
    return (widened(x.detach()).abs() < limit).all(-1).astype("float32").transpose([0, 2, 1])


def _as_rows(flags: Tensor) -> Tensor:
    return flags.transpose([0, 2, 1]).unsqueeze(-1) > 0


def _keep(x: Tensor, flags: Tensor) -> Tensor:
    wide = widened(x)  # not every device has a 16-bit `where`
    return cast(paddle.where(_as_rows(flags), wide, paddle.zeros_like(wide)), x.dtype)


def _count_seen(flags: Tensor, visible: Tensor | None, causal: bool, queries: int) -> Tensor:
    """`[batch, heads, queries or 1]`: how many of the flagged keys each query sees."""
    if visible is not None and visible.shape[2] > 1:
        with without_autocast():
            return paddle.matmul(visible, flags.unsqueeze(-1)).squeeze(-1)
    if visible is not None:
        flags = flags * visible.squeeze(2)
    if not causal:
        return flags.sum(-1, keepdim=True)
    none = paddle.zeros([*flags.shape[:2], queries], "float32")
    return paddle.concat([none, flags.cumsum(-1)], -1)[:, :, -queries:]


def _visible(mask: Tensor, causal: bool, queries: int, keys: int, floor: float) -> Tensor:
    """`causal` is included only if the mask has a row for each query."""
    if mask.dtype != paddle.bool:
        mask = ~(widened(mask.detach()) <= floor)
    mask = mask.expand([*mask.shape[:3], keys])
    if causal and mask.shape[2] > 1:
        mask = mask & causal_visibility(queries, keys)
    return mask.astype("float32")


def without_hidden_junk(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, mask: Tensor | None
) -> tuple[Tensor, ...]:
    """The three with zeros for junk, and a term for the output: NaN where a query did see junk."""
    batch, queries, heads, _ = query.shape
    keys, key_heads = key.shape[1:3]
    visible = reachable = None if mask is None else _visible(mask, causal, queries, keys, _HIDING)
    if mask is not None and mask.dtype != paddle.bool:
        # A query whose keys all have one such bias still attends to them, unless it is the lowest.
        reachable = _visible(mask, causal, queries, keys, paddle.finfo(mask.dtype).min / 4)
    kept = finite = _rows_below(key, math.inf) * _rows_below(value, math.inf)
    if visible is not None:
        seen = visible.sum(2).expand([batch, heads, keys]).reshape([batch, key_heads, -1, keys])
        kept = finite * (seen.sum(2) + _rows_below(key, _HUGE) * _rows_below(value, _HUGE))
    junk = (1 - finite).unsqueeze(2).expand([batch, key_heads, heads // key_heads, keys])
    in_sight = _count_seen(paddle.ones([1, 1, keys], "float32"), reachable, causal, queries)
    sound = _rows_below(query, math.inf)
    spoilt = _count_seen(junk.reshape([batch, heads, keys]), visible, causal, queries)
    term = paddle.zeros([batch, queries, heads, 1], "float32")
    term = paddle.where(_as_rows(spoilt + (1 - sound) * in_sight), term + math.nan, term)
    return _keep(query, sound * in_sight), _keep(key, kept), _keep(value, kept), term
