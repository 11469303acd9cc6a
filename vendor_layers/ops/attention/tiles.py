"""Cuts the scores of a run of queries and a run of keys into tiles that a kernel can take.

Positions count along the whole sequence. What no query sees is in no tile, and a causal tile is
square, since vendors' kernels do not agree on how to align any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vendor_layers.backend import AttentionOptions, Documents

_WINDOW_STEP = 512  # queries along a window's edge that share a mask


class Tile(NamedTuple):
    """`causal`, `window` and `documents` are what a kernel is told.

    Attributes:
        rows: Of the batch.
        band: The least and the greatest `key - query` that is visible, counted within the tile.
    """

    rows: range
    queries: range
    keys: range
    causal: bool = False
    band: tuple[int, int] | None = None
    window: int | None = None
    documents: Documents | None = None


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


@dataclass(frozen=True)
class Visibility:
    """Which keys each query may see, apart from a mask. It can be the key of a cache.

    Attributes:
        offsets: The bytes of `Documents.offsets`, if there are documents.
    """

    batch: int
    queries: int
    keys: int
    causal: bool
    window: int | None = None
    offsets: bytes | None = None

    @classmethod
    def of(cls, options: AttentionOptions, batch: int, queries: int, keys: int) -> Visibility:
        packed = options.documents
        offsets = None if packed is None else packed.offsets.astype(np.int64).tobytes()
        return cls(batch, queries, keys, options.causal, options.window, offsets)

    @cached_property
    def _edges(self) -> list[np.ndarray]:
        """For each row: 0, and then the end of each of its documents."""
        offsets = np.frombuffer(self.offsets or b"", np.int64)
        places = offsets.searchsorted(np.arange(self.batch + 1) * self.keys)
        pairs = enumerate(itertools.pairwise(places))
        return [offsets[first : last + 1] - row * self.keys for row, (first, last) in pairs]

    def spans(self) -> np.ndarray:
        """`[2, batch, queries]`: each query's first key, and the end of its keys."""
        first, stop = spans = np.zeros((2, self.batch, self.queries), np.int64)
        stop += self.keys
        if self.offsets is not None:
            offsets = np.frombuffer(self.offsets, np.int64)
            lengths = np.diff(offsets)
            first += (offsets[:-1] % self.keys).repeat(lengths).reshape(first.shape)
            stop[:] = first + lengths.repeat(lengths).reshape(first.shape)
        after_own = np.arange(self.keys - self.queries, self.keys) + 1
        if self.causal:
            stop[:] = after_own.clip(0)
        if self.window is not None:
            np.maximum(first, after_own - self.window, out=first)
        return spans

    def tiles(self, queries: range, keys: range, packs: bool) -> list[Tile]:
        """Each visible pair is in exactly one. With `packs`, one may have documents or a window."""
        every_row = range(self.batch)
        if packs and queries == keys and self.queries == self.keys:
            return [self._on_the_diagonal(queries)]
        if self.offsets is None:
            return list(self._of_one_document(every_row, queries, keys))
        found: list[Tile] = []
        shared = [self._shared_documents(row, queries, keys) for row in every_row]
        for regions, alike in itertools.groupby(every_row, shared.__getitem__):
            rows = list(alike)
            for region in regions:
                found += self._of_one_document(range(rows[0], rows[-1] + 1), *region)
        return found

    def _on_the_diagonal(self, run: range) -> Tile:
        documents, longest = None, len(run)
        if self.offsets is not None:
            ends = [np.unique(x.clip(run.start, run.stop))[1:] - run.start for x in self._edges]
            if sum(map(len, ends)) > self.batch:
                in_a_row = [x + row * len(run) for row, x in enumerate(ends)]
                documents = Documents(np.concatenate([np.zeros(1, np.int64), *in_a_row]))
                longest = documents.longest
        window = self.window if self.window is not None and self.window < longest else None
        return Tile(range(self.batch), run, run, self.causal, None, window, documents)

    def _shared_documents(self, row: int, queries: range, keys: range) -> list[tuple[range, range]]:
        """The queries and the keys of each document that has some of both."""
        edges, both = self._edges[row], overlap(queries, keys)
        has_both = (edges[:-1] < both.stop) & (edges[1:] > both.start)
        documents = map(range, edges[:-1][has_both].tolist(), edges[1:][has_both].tolist())
        return [(overlap(queries, tokens), overlap(keys, tokens)) for tokens in documents]

    def _of_one_document(self, rows: range, queries: range, keys: range) -> Iterator[Tile]:
        if not self.causal:
            yield Tile(rows, queries, keys)
            return
        shift = self.keys - self.queries  # from a query to its own key
        behind = (self.window or self.keys) - 1  # how many earlier keys a query sees
        queries = overlap(queries, range(keys.start - shift, keys.stop - shift + behind))
        has_edge = queries.stop - 1 + shift - behind > keys.start
        step = _WINDOW_STEP if has_edge else max(len(queries), 1)
        for start in range(queries.start, queries.stop, step):
            piece = range(start, min(start + step, queries.stop))
            own = range(piece.start + shift, piece.stop + shift)
            seen = overlap(keys, range(own.start - behind, own.stop))
            # The keys before this one are too old for some of the piece's queries.
            edge = max(own.stop - 1 - behind, seen.start)
            edge = seen.stop if edge > own.start else min(edge, seen.stop)
            if masked := range(seen.start, edge):
                band = own.start - seen.start - behind, own.start - seen.start
                yield Tile(rows, piece, masked, band=band)
            if earlier := range(edge, min(own.start, seen.stop)):
                yield Tile(rows, piece, earlier)
            if square := range(max(own.start, edge), seen.stop):
                middle = piece.start + len(square)
                yield Tile(rows, range(piece.start, middle), square, causal=True)
                if middle < piece.stop:
                    yield Tile(rows, range(middle, piece.stop), square)
