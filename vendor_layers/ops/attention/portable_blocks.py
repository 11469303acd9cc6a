"""A block of attention and its gradient on Paddle's operators, a slab of queries at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionOptions, AttentionResult
from vendor_layers.mesh.dropout import seeded
from vendor_layers.ops.attention import masks
from vendor_layers.tensors.dtypes import widened
from vendor_layers.tensors.views import join, narrow

_MOST_SCORES = 1 << 22  # that are held at once
_FEWEST_QUERIES = 64  # in a slab, or its products would be slow


class _Slab(NamedTuple):
    """Heads come before tokens here.

    Attributes:
        scores: `[batch, heads, these queries, the keys up to the last that they see]`.
        kept: What dropout multiplies each weight by.
    """

    start: int
    stop: int
    scores: Tensor
    kept: Tensor | None


def _by_head(x: Tensor) -> Tensor:
    return widened(x).transpose([0, 2, 1, 3])


def _grouped(x: Tensor, key_heads: int) -> Tensor:
    """The queries of all the heads that share a key head become the rows of one product."""
    return x.reshape([x.shape[0], key_heads, -1, x.shape[3]])


def _slabs(q: Tensor, k: Tensor, options: AttentionOptions) -> Iterator[_Slab]:
    (batch, heads, queries, _), (_, key_heads, keys, _) = q.shape, k.shape
    step = max(_MOST_SCORES // (batch * heads * keys), _FEWEST_QUERIES)
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        seen = stop if options.causal else keys
        rows = _grouped(narrow(q, 2, start, stop), key_heads)
        scores = paddle.matmul(rows, narrow(k, 2, 0, seen), transpose_y=True)
        scores = scores.reshape([batch, heads, stop - start, seen])
        if options.mask is not None:
            mask = masks.cut(masks.cut(options.mask, 2, start, stop), 3, 0, seen)
            scores = scores + masks.as_bias(mask, scores.dtype)
        if options.causal:
            visible = masks.causal_visibility(stop - start, seen)
            scores = scores + masks.as_bias(visible, scores.dtype)
        kept = None
        if options.dropout:
            with seeded(hash((options.seed, start)) % 2**31):
                kept = paddle.nn.functional.dropout(paddle.ones_like(scores), options.dropout)
        yield _Slab(start, stop, scores, kept)


def finite_or_zero(peak: Tensor) -> Tensor:
    return paddle.where(peak == -math.inf, paddle.zeros_like(peak), peak)


def at_least_some(total: Tensor) -> Tensor:
    """1 in place of 0, for a divisor."""
    return total + (total == 0).astype(total.dtype)


def forward(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> list[Tensor]:
    """`Backend.attention_block`, but that the result is at least float32."""
    q, k, v = _by_head(query) * options.scale, _by_head(key), _by_head(value)
    found = []
    for _, _, scores, kept in _slabs(q, k, options):
        peak = scores.max(-1, keepdim=True)
        weights = (scores - finite_or_zero(peak)).exp()
        total = weights.sum(-1, keepdim=True)
        weights = _grouped(weights if kept is None else weights * kept, k.shape[1])
        out = paddle.matmul(weights, narrow(v, 2, 0, scores.shape[3]))
        found.append((out.reshape([*peak.shape[:3], -1]) / at_least_some(total), peak, total))
    return [join([_by_head(x) for x in slabs], 1) for slabs in zip(*found, strict=True)]


def gradients(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    whole: AttentionResult,
    grad: Tensor,
    of_mask: bool,
) -> list[Tensor]:
    """`Backend.attention_block_gradients` likewise. With `of_mask`, the mask's gradient follows."""
    q, k, v = _by_head(query) * options.scale, _by_head(key), _by_head(value)
    dout, (_, key_heads, keys, _) = _by_head(grad), k.shape
    mean = (dout * _by_head(whole.out)).sum(-1, keepdim=True)
    by_query = q, dout, mean, _by_head(whole.peak), _by_head(whole.total)
    dq, dk, dv, dmask = [], paddle.zeros_like(k), paddle.zeros_like(v), []
    for start, stop, scores, kept in _slabs(q, k, options):
        rows, incoming, mean, peak, total = (narrow(x, 2, start, stop) for x in by_query)
        seen, incoming = scores.shape[3], _grouped(incoming, key_heads)
        weights = (scores - peak).exp() / total
        slopes = paddle.matmul(incoming, narrow(v, 2, 0, seen), transpose_y=True)
        slopes = slopes.reshape(scores.shape)
        slopes = weights * ((slopes if kept is None else slopes * kept) - mean)
        if of_mask:
            assert options.mask is not None
            dmask.append(summed_to(_padded(slopes, 3, keys), options.mask.shape))
        slopes = _grouped(slopes, key_heads)
        weights = _grouped(weights if kept is None else weights * kept, key_heads)
        dq.append(_by_head(paddle.matmul(slopes, narrow(k, 2, 0, seen)).reshape(rows.shape)))
        dk += _padded(paddle.matmul(slopes, _grouped(rows, key_heads), transpose_x=True), 2, keys)
        dv += _padded(paddle.matmul(weights, incoming, transpose_x=True), 2, keys)
    found = [join(dq, 1) * options.scale, _by_head(dk), _by_head(dv)]
    if options.mask is not None and of_mask:
        found.append(join(dmask, 2) if options.mask.shape[2] > 1 else sum(dmask[1:], dmask[0]))
    return found


def _padded(x: Tensor, axis: int, length: int) -> Tensor:
    shape = list(x.shape)
    shape[axis] = length - shape[axis]
    return paddle.concat([x, paddle.zeros(shape, x.dtype)], axis) if shape[axis] else x


def summed_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    return x.sum(axes, keepdim=True) if axes else x
