"""Documents and windows as several plain calls, none of which spans a whole packed row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionOptions
from vendor_layers.ops.attention import masks
from vendor_layers.ops.attention.segments import on_device
from vendor_layers.tensors.dtypes import cast, widened

# `plain(query, key, value, causal, mask, scale)` gives tensors `[batch, queries, heads, any]`.
Plain = Callable[..., Sequence[Tensor]]
_FEWEST_QUERIES = 256  # in a piece of a window: smaller ones cost more in calls than they save


def attend(
    plain: Plain, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Sequence[Tensor]:
    """`plain` for each length of document, and for each piece of a window."""

    def in_windows(tensors: Sequence[Tensor], options: AttentionOptions) -> Sequence[Tensor]:
        query, key, value = tensors
        return _in_windows(plain, query, key, value, options)

    if options.documents is None:
        return in_windows([query, key, value], options)
    return by_length(in_windows, [query, key, value], options)


def by_length(
    run: Callable[[Sequence[Tensor], AttentionOptions], Sequence[Tensor]],
    tensors: Sequence[Tensor],
    options: AttentionOptions,
) -> Sequence[Tensor]:
    """Documents of one length become one batch, so n tokens make under sqrt(2n) batches.

    `run` takes and gives tensors of `[batch, tokens, heads, any]`, and is given no documents.
    """
    assert options.documents is not None
    batch, tokens = tensors[0].shape[:2]
    starts, lengths = options.documents.offsets[:-1], options.documents.lengths
    order = np.argsort(lengths.repeat(lengths), kind="stable")
    distinct, counts = (found.tolist() for found in np.unique(lengths, return_counts=True))
    sizes = [length * count for length, count in zip(distinct, counts, strict=True)]
    is_sorted = bool((lengths[1:] >= lengths[:-1]).all())
    there, back = (None if is_sorted else on_device(x) for x in (order, np.argsort(order)))
    parts = [_split(take(tokens_of(x), there), sizes, 0) for x in tensors]
    results = []
    for length, count, *own in zip(distinct, counts, *parts, strict=True):
        mask = options.mask
        if mask is not None:
            places = (divmod(start, tokens) for start in starts[lengths == length].tolist())
            mask = joined([_within(mask, row, start, length) for row, start in places], 0)
        seed = hash((options.seed, length)) % 2**62
        rows = [x.reshape([count, length, *x.shape[1:]]) for x in own]
        found = run(rows, replace(options, mask=mask, documents=None, seed=seed))
        results.append([tokens_of(x) for x in found])
    whole = (take(joined(outputs, 0), back) for outputs in zip(*results, strict=True))
    return [x.reshape([batch, tokens, *x.shape[1:]]) for x in whole]


def _in_windows(
    plain: Plain, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Sequence[Tensor]:
    """A piece of the queries sees its own keys, and those of the piece before it."""
    queries, keys, window = query.shape[1], key.shape[1], options.window
    if window is None or window >= keys:
        return plain(query, key, value, options.causal, options.mask, options.scale)
    step = max(window, _FEWEST_QUERIES)
    # Counted from the end, where queries and keys are aligned. The first piece takes what is left.
    cuts = range((min(queries, keys) - 1) // step * step, 0, -step)
    of_queries, of_keys = (
        list(itertools.pairwise([0, *(total - cut for cut in cuts), total]))
        for total in (queries, keys)
    )
    q, k, v = (
        _split(x, [stop - start for start, stop in runs], 1)
        for x, runs in ((query, of_queries), (key, of_keys), (value, of_keys))
    )
    results = []
    for n, (start, stop) in enumerate(of_queries):
        seen = slice(max(n - 1, 0), n + 1)
        first, last = of_keys[seen.start][0], of_keys[n][1]
        mask = options.mask
        if mask is not None:
            mask = masks.cut(masks.cut(mask, 2, start, stop), 3, first, last)
        mask = masks.restricted(mask, masks.window_visibility(stop - start, last - first, window))
        results.append(
            plain(q[n], joined(k[seen], 1), joined(v[seen], 1), True, mask, options.scale)
        )
    return [joined(outputs, 1) for outputs in zip(*results, strict=True)]


def tokens_of(x: Tensor) -> Tensor:
    """The batch's rows end to end. Ascend's `flatten` does not take bfloat16."""
    return x.reshape([x.shape[0] * x.shape[1], *x.shape[2:]])


def take(x: Tensor, rows: Tensor | None) -> Tensor:
    """These rows of `x`, or all of them."""
    return x if rows is None else cast(paddle.gather(widened(x), rows), x.dtype)


def _within(mask: Tensor, row: int, start: int, length: int) -> Tensor:
    mask = masks.cut(mask, 0, row, row + 1)
    return masks.cut(masks.cut(mask, 2, start, start + length), 3, start, start + length)


def _split(x: Tensor, sizes: list[int], axis: int) -> Sequence[Tensor]:
    # Not slices: the gradient of each would be as large as `x`.
    return paddle.split(x, sizes, axis) if len(sizes) > 1 else [x]


def joined(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """In float32, since the CPU's `concat` has no bfloat16 gradient."""
    if len(pieces) == 1:
        return pieces[0]
    return cast(paddle.concat([widened(x) for x in pieces], axis), pieces[0].dtype)
