"""Keeps what attention's masks hide from reaching any kernel, where zero times NaN is NaN."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.tensors.kinds import cast, widened

_HUGE = 1e18  # from here on, a product of two values may overflow float32


def causal_visibility(queries: Any, keys: Any) -> Tensor:
    """`[queries, keys]`, True where the query may see the key."""
    return paddle.arange(keys) <= paddle.arange(keys - queries, keys).unsqueeze(1)


def are_tame(*tensors: Tensor) -> bool:
    """Whether all values are known to be finite and not huge. An accelerator is not asked."""
    if not paddle.in_dynamic_mode() or not tensors[0].place.is_cpu_place():
        return False
    return all(operators.squared_l2_norm(widened(x.detach())).item() < _HUGE**2 for x in tensors)


def _rows_below(x: Tensor, limit: float) -> Tensor:
    """`[batch, heads, sequence]`. A row with a NaN is below no limit."""
    return (widened(x.detach()).abs() < limit).all(-1).transpose([0, 2, 1])


def _keep(x: Tensor, rows: Tensor) -> Tensor:
    wide = widened(x)  # not every device has a 16-bit `where`
    kept = paddle.where(rows.transpose([0, 2, 1]).unsqueeze(-1), wide, paddle.zeros_like(wide))
    return cast(kept, x.dtype)


def _count_seen(marked: Tensor, visible: Tensor | None, causal: bool, queries: int) -> Tensor:
    """`[batch, heads, queries or 1]`: how many of the `marked` keys each query sees."""
    counts = marked.astype("float32")
    if visible is not None and visible.shape[2] > 1:
        with without_autocast():
            return paddle.matmul(visible.astype("float32"), counts.unsqueeze(-1)).squeeze(-1)
    if visible is not None:
        counts = counts * visible.squeeze(2).astype("float32")
    if not causal:
        return counts.sum(-1, keepdim=True)
    none = paddle.zeros([*counts.shape[:2], queries], "float32")
    return paddle.concat([none, counts.cumsum(-1)], -1)[:, :, -queries:]


def without_hidden_junk(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, mask: Tensor | None
) -> tuple[Tensor, ...]:
    """The three with zeros for junk, and a term for the output: NaN where a query did see junk."""
    batch, queries, heads, _ = query.shape
    keys, key_heads = key.shape[1:3]
    visible = None
    if mask is not None:
        # The lowest finite number serves as minus infinity in many libraries.
        visible = (
            mask
            if mask.dtype == paddle.bool
            else ~(widened(mask.detach()) <= paddle.finfo(mask.dtype).min / 4)
        )
        visible = visible.expand([*visible.shape[:3], keys])
        if causal and visible.shape[2] > 1:
            visible = visible & causal_visibility(queries, keys)
    finite = _rows_below(key, math.inf) & _rows_below(value, math.inf)
    kept = finite
    if visible is not None:
        seen = visible.any(2).expand([batch, heads, keys]).reshape([batch, key_heads, -1, keys])
        kept = finite & (seen.any(2) | (_rows_below(key, _HUGE) & _rows_below(value, _HUGE)))
    junk = (~finite).unsqueeze(2).expand([batch, key_heads, heads // key_heads, keys])
    junk = junk.reshape([batch, heads, keys])
    sees_any = _count_seen(paddle.ones([1, 1, keys], "bool"), visible, causal, queries) > 0
    sound = _rows_below(query, math.inf)
    spoilt = (_count_seen(junk, visible, causal, queries) > 0) | (~sound & sees_any)
    term = paddle.zeros([batch, queries, heads], widened(query[:, :1]).dtype)
    term = paddle.where(spoilt.transpose([0, 2, 1]), term + math.nan, term)
    return _keep(query, sound & sees_any), _keep(key, kept), _keep(value, kept), term.unsqueeze(-1)
