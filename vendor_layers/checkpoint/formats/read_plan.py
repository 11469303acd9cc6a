"""Which source ranks and byte ranges a destination rank needs. Pure: it touches no file."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vendor_layers.checkpoint.formats.stored import Piece, Stored
from vendor_layers.core.layout import Range, Shard

Box = tuple[slice, ...]


@dataclass(frozen=True, slots=True)
class Copy:
    """`destination[target] = piece[source]`."""

    piece: Piece
    source: Box
    target: Box

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.source)

    def byte_ranges(self, itemsize: int) -> tuple[list[int], int]:
        """Where each run of `piece[source]` starts within the piece, and the length of a run."""
        whole, shape = self.piece.shape, self.shape
        cut = max((axis for axis in range(len(whole)) if shape[axis] != whole[axis]), default=None)
        if cut is None:
            return [0], math.prod(whole) * itemsize
        indices = np.zeros(1, np.int64)
        for span, size in zip(self.source[:cut], whole, strict=False):
            indices = np.add.outer(indices * size, np.arange(span.start, span.stop)).ravel()
        inner = math.prod(whole[cut + 1 :]) * itemsize
        starts = (indices * whole[cut] + self.source[cut].start) * inner
        return starts.tolist(), shape[cut] * inner


def _blocks(
    shape: tuple[int, ...], cuts: Sequence[tuple[int | None, tuple[Range, ...]]]
) -> Iterator[tuple[tuple[Range, ...], tuple[int, ...]]]:
    """A shard's blocks: each one's extent in the whole tensor, and its shift into the shard."""
    runs = [[((0, size), 0)] for size in shape]
    for axis, ranges in cuts:
        if axis is not None:
            held = itertools.accumulate((stop - start for start, stop in ranges), initial=0)
            runs[axis] = [(span, at - span[0]) for span, at in zip(ranges, held, strict=False)]
    for block in itertools.product(*runs):
        yield tuple(span for span, _ in block), tuple(shift for _, shift in block)


def _box(extent: list[Range], shift: tuple[int, ...]) -> Box:
    return tuple(slice(a + by, b + by) for (a, b), by in zip(extent, shift, strict=True))


def plan(stored: Stored, wanted: Shard) -> list[Copy]:
    """The copies that fill `wanted`, each element once. The whole shapes must be equal."""
    shape, axis = stored.layout.shape, stored.layout.axis
    if 0 in wanted.shape:
        return []
    cuts = [(cut.layout.axis, cut.ranges) for cut in wanted.cuts]
    for piece in stored.pieces:
        if [(axis, piece.ranges), *reversed(piece.further)] == cuts:
            everything = tuple(slice(0, size) for size in piece.shape)
            return [Copy(piece, everything, everything)]
    needs = list(_blocks(shape, cuts))
    copies, seen = [], set()
    for piece in stored.pieces:
        for held, source_shift in _blocks(shape, [(axis, piece.ranges), *piece.further]):
            if held in seen:  # a replicated key-value head
                continue
            seen.add(held)
            for needed, target_shift in needs:
                both = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(held, needed, strict=True)]
                if all(start < stop for start, stop in both):
                    copies.append(Copy(piece, _box(both, source_shift), _box(both, target_shift)))
    return copies
