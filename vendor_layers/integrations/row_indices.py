"""FlashMask's `startend_row_indices`, which the libraries pass for packing, on `ops.attention`.

Each key has one, two or four numbers, which name the query rows from which it is hidden:

| Numbers | Causal | Hidden from the rows |
|---|---|---|
| `a` | Either | From `a` on |
| `a, b` | Yes | From `a` up to `b` |
| `a, b` | No | From `a` on, and before `b` |
| `a, b, c, d` | Either | From `a` up to `b`, and from `c` up to `d` |
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.backend import Documents
from vendor_layers.errors import UsageError
from vendor_layers.integrations.common import remembered
from vendor_layers.ops.attention import masks, operation, pieces, segments
from vendor_layers.tensors.dtypes import dtype_name, widened

_MOST_COPIES = 4  # of each token, on average, when shared prompts are repeated


@dataclass(frozen=True)
class _Packing:
    """The indices as documents, perhaps of tokens that are first gathered into one row.

    Attributes:
        sources: The tokens of that row. Padding is left out, and a shared prompt is repeated.
        places: Each token's place in that row. That of padding is just past the end.
    """

    segment_ids: Tensor
    causal: bool
    window: int | None = None
    sources: Tensor | None = None
    places: Tensor | None = None


@dataclass
class _Reading:
    """The indices on the host, and what they have come to under each `causal` and `window`."""

    values: np.ndarray
    packings: dict[tuple[bool, int | None], _Packing | None] = field(default_factory=dict)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    row_indices: Tensor | None,
    *,
    causal: bool,
    mask: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    window: int | None = None,
    return_lse: bool = False,
) -> Any:
    """`ops.attention`, in which `row_indices` hides keys too. Padding that sees none gives zeros.

    Args:
        row_indices: `[batch, keys]`, `[batch, heads, keys]` or `[batch, heads, keys, 1, 2 or 4]`,
            with one head, the key heads or the query heads. Pass every layer the same tensor, and
            not a new view of it, so that it is read from the device once.
    """
    given: dict[str, Any] = {"scale": scale, "dropout": dropout, "return_lse": return_lse}
    if row_indices is None:
        return ops.attention(query, key, value, causal=causal, mask=mask, window=window, **given)
    operation.check(query, key, value, mask)
    operation.check_window(window, causal)
    (batch, queries, heads, _), packing = query.shape, None
    shape = _checked_shape(row_indices, batch, key.shape[1], key.shape[2], heads)
    is_local = query.is_dense() and row_indices.is_dense()
    if is_local and queries == key.shape[1] and 0 not in (*query.shape, *value.shape):
        reading = remembered(row_indices, lambda x: _Reading(x.numpy().astype(np.int64)))
        if (causal, window) not in reading.packings:
            values = np.broadcast_to(reading.values.reshape(shape), (batch, *shape[1:]))
            reading.packings[causal, window] = _as_packing(values, causal, window)
        packing = reading.packings[causal, window]
    if packing is None or (packing.sources is not None and mask is not None):
        visible = _as_mask(row_indices.reshape(shape), causal, queries, heads)
        mask = masks.restricted(mask, visible)
        return ops.attention(query, key, value, causal=causal, mask=mask, window=window, **given)
    given |= {"causal": packing.causal, "window": packing.window}
    if packing.sources is None:
        return ops.attention(query, key, value, mask=mask, segment_ids=packing.segment_ids, **given)
    row = (
        pieces.take(pieces.tokens_of(x), packing.sources).unsqueeze(0) for x in (query, key, value)
    )
    found = ops.attention(*row, segment_ids=packing.segment_ids, **given)

    def put_back(x: Tensor, padding: float) -> Tensor:
        x = pieces.joined([x, paddle.full([1, *x.shape[1:]], padding, widened(x).dtype)], 0)
        return pieces.take(x, packing.places).reshape([batch, queries, *x.shape[1:]])

    if not return_lse:
        return put_back(found.squeeze(0), 0)
    out, lse = (x.squeeze(0) for x in found)
    return put_back(out, 0), put_back(lse.t(), -math.inf).transpose([0, 2, 1])


def causal_mask(row_indices: Tensor, batch: int, tokens: int) -> Tensor:
    """Bools `[batch, 1, tokens, tokens]`, for a model that takes only a dense mask."""
    shape = _checked_shape(row_indices, batch, tokens, 1, 1)
    visible = _as_mask(row_indices.reshape(shape), True, tokens, 1)
    return (visible & masks.causal_visibility(tokens, tokens)).expand([batch, 1, tokens, tokens])


def in_place(row_indices: Tensor) -> tuple[Documents | None, int | None, Tensor | None]:
    """Causal indices `[batch, 1, tokens]` as documents, a window and a mask, with no token moved.

    Padding becomes a mask of the keys, so only a shared prompt needs one of tokens by tokens.
    """
    ends = row_indices.numpy().astype(np.int64)[:, 0]
    (batch, tokens), own = ends.shape, np.arange(ends.shape[1])
    is_seen = ends > own
    # What a hidden key's index says does not matter, so it may as well continue its document.
    filled = np.where(is_seen, ends, np.maximum(np.maximum.accumulate(ends, 1), own + 1))
    packing = _as_packing(filled[:, None, :, None], True, None)
    if packing is None or packing.sources is not None:
        return None, None, causal_mask(row_indices, batch, tokens)
    documents = segments.documents_of(packing.segment_ids.numpy())
    mask = None if is_seen.all() else paddle.to_tensor(is_seen[:, None, None])
    return documents if len(documents.lengths) > batch else None, packing.window, mask


def _checked_shape(
    row_indices: Any, batch: int, keys: int, key_heads: int, heads: int
) -> list[int]:
    """Its shape with four axes."""
    is_tensor = isinstance(row_indices, Tensor)
    if not is_tensor or row_indices.dtype not in segments.INTEGERS:
        found = dtype_name(row_indices.dtype) if is_tensor else type(row_indices).__name__
        raise UsageError(f"startend_row_indices must be an integer tensor, not {found}.")
    given = list(row_indices.shape)
    shape = [given[0], 1, given[1], 1] if len(given) == 2 else [*given, 1][: max(len(given), 4)]
    allowed = (1, batch), (1, key_heads, heads), (keys,), (1, 2, 4)
    if len(shape) != 4 or any(n not in sizes for n, sizes in zip(shape, allowed, strict=True)):
        raise UsageError(
            "startend_row_indices must be [batch, keys], [batch, heads, keys] or [batch, heads, "
            f"keys, 1, 2 or 4], with a batch of {batch}, {keys} keys, and one head, the "
            f"{key_heads} key heads or the {heads} query heads. It has shape {given}."
        )
    return shape


def _hidden_rows(columns: list[Any], causal: bool, queries: int) -> list[tuple[Any, Any]]:
    """For each key, the runs of query rows that do not see it."""
    if len(columns) == 1:
        return [(columns[0], queries)]
    if len(columns) == 2 and not causal:
        return [(columns[0], queries), (0, columns[1])]
    return list(zip(columns[::2], columns[1::2], strict=True))


def _as_mask(row_indices: Tensor, causal: bool, queries: int, heads: int) -> Tensor:
    indices = row_indices.detach().astype("int64")
    if indices.shape[1] not in (1, heads):
        indices = paddle.stack([indices] * (heads // indices.shape[1]), 2).flatten(1, 2)
    columns = [indices[..., n].unsqueeze(2) for n in range(indices.shape[3])]
    rows, visible = paddle.arange(queries).unsqueeze(1), None
    for start, stop in _hidden_rows(columns, causal, queries):
        visible = masks.restricted(visible, (rows < start) | (rows >= stop))
    assert visible is not None
    return visible


def _viewers(values: np.ndarray, causal: bool, window: int | None) -> np.ndarray | None:
    """`[2, batch, keys]`: the first row that sees a key and the end of them, if they are a run."""
    if (values != values[:, :1]).any():
        return None
    batch, _, tokens, _ = values.shape
    own = np.broadcast_to(np.arange(tokens), (batch, tokens))
    first = own * bool(causal)
    stop = np.minimum(own + min(window or tokens, tokens), tokens)
    runs = _hidden_rows(list(np.moveaxis(values[:, 0], -1, 0)), causal, tokens)
    for start, end in runs * 2:  # twice, since one run may reach an edge only through the other
        first = np.where(start <= first, np.maximum(first, end), first)
        stop = np.where(end >= stop, np.minimum(stop, start), stop)
    if any((np.maximum(start, first) < np.minimum(end, stop)).any() for start, end in runs):
        return None
    return np.stack([first, stop])


def _as_packing(values: np.ndarray, causal: bool, window: int | None) -> _Packing | None:
    """None if only a mask can say what the indices do."""
    viewers = _viewers(values, causal, window)
    if viewers is None:
        return None
    batch, tokens = viewers.shape[1:]
    # From here on, the rows are laid end to end.
    first, stop = (viewers + np.arange(batch)[:, None] * tokens).reshape(2, -1)
    own, is_seen = np.arange(batch * tokens), first < stop
    if not is_seen.any() or (is_seen & ((first > own) | (stop <= own))).any():
        return None
    stop = np.where(is_seen, stop, 0)
    reach = np.append(0, np.maximum.accumulate(stop)[:-1])  # of the keys before each token
    if (reach > own)[~is_seen].any():
        return None  # a token that no one sees is not padding if it sees others
    kept, starts = own[is_seen], (reach <= own)[is_seen]
    first, stop, ids = first[kept], stop[kept], starts.cumsum() - 1
    ends = np.maximum.reduceat(stop, np.flatnonzero(starts))[ids]
    causal, widest = bool((first == kept).all()), int((stop - kept).max())
    if not causal and (first != kept[starts][ids]).any():
        return None
    if (stop == ends).all():
        window = None
    elif causal and (stop == np.minimum(ends, kept + widest)).all():
        window = widest
    elif causal and (branches := _branches(kept, stop)):
        ids = np.arange(len(branches)).repeat([len(branch) for branch in branches])
        return _gathered(np.concatenate(branches), ids, len(own), True, None)
    else:
        return None
    if len(kept) < len(own):
        return _gathered(kept, ids, len(own), causal, window)
    return _Packing(segments.on_host(ids.reshape(batch, tokens)), causal, window)


def _branches(kept: np.ndarray, stop: np.ndarray) -> list[np.ndarray] | None:
    """Each answer with the prompt that it shares with others, as a causal document of its own."""
    edges = [0, *(np.flatnonzero(np.diff(stop)) + 1).tolist(), len(kept)]
    branches: list[np.ndarray] = []
    in_sight: list[tuple[int, np.ndarray]] = []  # runs of keys, each with the end of its viewers
    room = _MOST_COPIES * len(kept)
    for start, end in itertools.pairwise(edges):
        if in_sight and stop[start] > in_sight[-1][0]:
            return None
        in_sight.append((stop[start], kept[start:end]))
        after = kept[end - 1] + 1
        if stop[start] > after:
            continue
        branches.append(np.concatenate([keys for _, keys in in_sight]))
        if (room := room - len(branches[-1])) < 0:
            return None
        in_sight = [run for run in in_sight if run[0] > after]
    return branches


def _gathered(
    sources: np.ndarray, ids: np.ndarray, tokens: int, causal: bool, window: int | None
) -> _Packing:
    places = np.full(tokens, len(sources))
    present, first_places = np.unique(sources, return_index=True)
    places[present] = first_places
    there, back = segments.on_device(sources), segments.on_device(places)
    return _Packing(segments.on_host(ids[None]), causal, window, there, back)
