"""Attention's masks. What they hide is kept from any kernel, where zero times NaN is NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionOptions
from vendor_layers.ops.attention.segments import on_device
from vendor_layers.ops.attention.tiles import Visibility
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


def band_visibility(queries: int, keys: int, least: int, most: int) -> Tensor:
    """`[1, 1, queries, keys]`, True where `key - query` is from `least` to `most`."""
    first, last = (paddle.arange(edge, edge + queries).unsqueeze(1) for edge in (least, most))
    return ((paddle.arange(keys) >= first) & (paddle.arange(keys) <= last)).unsqueeze([0, 1])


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
    if x.shape[1] == 0:
        return paddle.zeros([x.shape[0], x.shape[2], 0], "float32")
    return (widened(x.detach()).abs() < limit).all(-1).astype("float32").transpose([0, 2, 1])


def _as_rows(flags: Tensor) -> Tensor:
    return flags.transpose([0, 2, 1]).unsqueeze(-1) > 0


def _keep(x: Tensor, flags: Tensor) -> Tensor:
    if x.shape[1] == 0:
        return x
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


class Share(NamedTuple):
    """A rank's part in a sequence of `queries`. The functions take `[batch, heads, tokens]`."""

    queries: int
    all_keys: Callable[[Tensor], Tensor] = lambda flags: flags
    own_queries: Callable[[Tensor], Tensor] = lambda flags: flags
    own_keys: Callable[[Tensor], Tensor] = lambda flags: flags


def without_hidden_junk(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, share: Share | None = None
) -> tuple[Any, ...]:
    """The three with zeros for junk, and a term for the output: NaN where a query did see junk."""
    (batch, own_queries, heads, _), key_heads = query.shape, key.shape[2]
    share = share or Share(own_queries)
    kept = _rows_below(key, math.inf) * _rows_below(value, math.inf)
    finite = share.all_keys(kept)
    queries, keys, causal, mask = share.queries, finite.shape[2], options.causal, options.mask
    spans = Visibility.of(options, batch, queries, keys).spans() if options.is_packed else None
    above = partial(_visible, mask, causal, queries, keys, spans)
    visible = reachable = None if mask is None else above(_HIDING)
    if mask is not None and mask.dtype != paddle.bool:
        # A query whose keys all have one such bias still attends to them, unless it is the lowest.
        reachable = above(paddle.finfo(mask.dtype).min / 4)
    if visible is not None:
        seen = visible.sum(2).expand([batch, heads, keys]).reshape([batch, key_heads, -1, keys])
        is_small = _rows_below(key, _HUGE) * _rows_below(value, _HUGE)
        kept = kept * (share.own_keys(seen.sum(2)) + is_small)
    key, value = _keep(key, kept), _keep(value, kept)
    if own_queries == 0:
        return query, key, value, None
    junk = (1 - finite).unsqueeze(2).expand([batch, key_heads, heads // key_heads, keys])
    in_sight = _count_seen(paddle.ones([1, 1, keys], "float32"), reachable, causal, queries, spans)
    sound = _rows_below(query, math.inf)
    spoilt = _count_seen(junk.reshape([batch, heads, keys]), visible, causal, queries, spans)
    in_sight, spoilt = share.own_queries(in_sight), share.own_queries(spoilt)
    term = paddle.zeros([batch, own_queries, heads, 1], "float32")
    term = paddle.where(_as_rows(spoilt + (1 - sound) * in_sight), term + math.nan, term)
    return _keep(query, sound * in_sight), key, value, term


def finished(out: Tensor, lse: Tensor | None, spoilt: Tensor | None) -> Any:
    """What `attention` returns, given that term. `lse` is `[batch, queries, heads, 1]`."""
    if spoilt is not None:
        wide = widened(out)
        spoilt = cast(spoilt, wide.dtype)
        out = cast(wide + spoilt, out.dtype)
        lse = None if lse is None else lse + spoilt
    return out if lse is None else (out, lse.squeeze(-1).transpose([0, 2, 1]))
