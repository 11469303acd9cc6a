"""Attention's masks. What they hide is kept from any kernel, where zero times NaN is NaN."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionOptions
from vendor_layers.ops.attention.segments import on_device
from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.storage import memory_span
from vendor_layers.tensors import substitutes
from vendor_layers.tensors.dtypes import cast, widened

_HUGE = 1e18  # from here on, a product of two values may overflow float32
_WIDEST_SPAN = 16
_HIDING = -9e3  # models hide a key with a bias of -1e4, -1e9 or the lowest number


def causal_visibility(queries: Any, keys: Any) -> Tensor:
    """`[queries, keys]`, True where the query may see the key."""
    return paddle.arange(keys) <= paddle.arange(keys - queries, keys).unsqueeze(1)


def window_visibility(queries: Any, keys: Any, window: int) -> Tensor:
    """`[1, 1, queries, keys]`, False for the keys before a query's window."""
    oldest = substitutes.minus(paddle.arange(keys - queries, keys).unsqueeze(1), window - 1)
    return (paddle.arange(keys) >= oldest).unsqueeze([0, 1])


def as_bias(mask: Tensor, dtype: Any) -> Tensor:
    return mask.astype(dtype).log() if mask.dtype == paddle.bool else cast(mask, dtype)


def restricted(mask: Tensor | None, visible: Tensor) -> Tensor:
    """`mask`, which then also hides what the bools `visible` do."""
    if mask is None or mask.dtype == paddle.bool:
        return visible if mask is None else mask & visible
    wide = widened(mask)
    return wide + as_bias(visible, wide.dtype)


def cut(mask: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """A run along an axis, unless the mask is broadcast along it."""
    is_whole = mask.shape[axis] in (1, stop - start)
    return mask if is_whole else paddle.slice(mask, [axis], [start], [stop])


def _spans(options: AttentionOptions, batch: int, queries: int, keys: int) -> np.ndarray:
    """`[2, batch, queries]`: each query's first key, and the end of its keys, whatever the mask."""
    first, stop = spans = np.zeros((2, batch, queries), np.int64)
    stop += keys
    if (documents := options.documents) is not None:
        starts = (documents.offsets[:-1] % keys).repeat(documents.lengths)
        first += starts.reshape(batch, queries)
        stop[:] = first + documents.lengths.repeat(documents.lengths).reshape(batch, queries)
    after_own = np.arange(keys - queries, keys) + 1
    if options.causal:
        stop[:] = after_own.clip(0)
    if options.window is not None:
        np.maximum(first, after_own - options.window, out=first)
    return spans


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
    return cast(substitutes.zero_unless(_as_rows(flags), wide), x.dtype)


def _count_in_spans(flags: Tensor, spans: np.ndarray) -> Tensor:
    (_, batch, queries), (_, heads, keys) = spans.shape, flags.shape
    totals = flags.expand([batch, heads, keys]).cumsum(-1)
    totals = paddle.concat([paddle.zeros([batch, heads, 1], "float32"), totals], -1)
    rows = on_device((spans + np.arange(batch)[:, None] * (keys + 1)).ravel())
    found = paddle.gather(totals.transpose([0, 2, 1]).reshape([-1, heads]), rows)
    before, until = paddle.split(found, 2)
    return (until - before).reshape([batch, queries, heads]).transpose([0, 2, 1])


def _count_seen(
    flags: Tensor, visible: Tensor | None, causal: bool, queries: int, spans: np.ndarray | None
) -> Tensor:
    """`[batch, heads, queries or 1]`: how many of the flagged keys each query sees."""
    if visible is not None and visible.shape[2] > 1:
        with without_autocast():
            return paddle.matmul(visible, flags.unsqueeze(-1)).squeeze(-1)
    if visible is not None:
        flags = flags * visible.squeeze(2)
    if spans is not None:
        return _count_in_spans(flags, spans)
    if not causal:
        return flags.sum(-1, keepdim=True)
    none = paddle.zeros([*flags.shape[:2], queries], "float32")
    return paddle.concat([none, flags.cumsum(-1)], -1)[:, :, -queries:]


def _visible(
    mask: Tensor, causal: bool, queries: int, keys: int, spans: np.ndarray | None, floor: float
) -> Tensor:
    """`causal` and `spans` are included only if the mask has a row for each query."""
    if mask.dtype != paddle.bool:
        mask = ~(widened(mask.detach()) <= floor)
    mask = mask.expand([*mask.shape[:3], keys])
    if spans is not None and mask.shape[2] > 1:
        first, stop = (on_device(ends[:, None, :, None]) for ends in spans)
        mask = mask & (paddle.arange(keys) >= first) & (paddle.arange(keys) < stop)
    elif causal and mask.shape[2] > 1:
        mask = mask & causal_visibility(queries, keys)
    return mask.astype("float32")


def without_hidden_junk(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> tuple[Tensor, ...]:
    """The three with zeros for junk, and a term for the output: NaN where a query did see junk."""
    batch, queries, heads, _ = query.shape
    keys, key_heads = key.shape[1:3]
    causal, mask = options.causal, options.mask
    spans = _spans(options, batch, queries, keys) if options.is_packed else None
    above = partial(_visible, mask, causal, queries, keys, spans)
    visible = reachable = None if mask is None else above(_HIDING)
    if mask is not None and mask.dtype != paddle.bool:
        # A query whose keys all have one such bias still attends to them, unless it is the lowest.
        reachable = above(paddle.finfo(mask.dtype).min / 4)
    kept = finite = _rows_below(key, math.inf) * _rows_below(value, math.inf)
    if visible is not None:
        seen = visible.sum(2).expand([batch, heads, keys]).reshape([batch, key_heads, -1, keys])
        kept = finite * (seen.sum(2) + _rows_below(key, _HUGE) * _rows_below(value, _HUGE))
    junk = (1 - finite).unsqueeze(2).expand([batch, key_heads, heads // key_heads, keys])
    in_sight = _count_seen(paddle.ones([1, 1, keys], "float32"), reachable, causal, queries, spans)
    sound = _rows_below(query, math.inf)
    spoilt = _count_seen(junk.reshape([batch, heads, keys]), visible, causal, queries, spans)
    term = paddle.zeros([batch, queries, heads, 1], "float32")
    term = paddle.where(_as_rows(spoilt + (1 - sound) * in_sight), term + math.nan, term)
    return _keep(query, sound * in_sight), _keep(key, kept), _keep(value, kept), term
