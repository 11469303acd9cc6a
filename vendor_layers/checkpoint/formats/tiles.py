"""A rank's part of a tensor that is split over any of the mesh's axes, or over several."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from vendor_layers.checkpoint.formats.stored import TENSOR, Split
from vendor_layers.core.layout import Layout, Shard


@dataclass(frozen=True)
class Tile(Shard):
    """As a `Shard`, it is the first split. `over` and `further` are as in `Stored`."""

    over: str = TENSOR
    further: tuple[Tile, ...] = ()

    @cached_property
    def shape(self) -> tuple[int, ...]:
        shapes = [cut.layout.local_shape(cut.degree, cut.rank) for cut in cuts_of(self)]
        return tuple(map(min, zip(*shapes, strict=True)))

    @property
    def transposed(self) -> Shard:
        return with_layouts(self, lambda layout: layout.transposed)


def cuts_of(shard: Shard) -> tuple[Shard, ...]:
    return (shard, *shard.further) if isinstance(shard, Tile) else (shard,)


def splits_of(shard: Shard) -> list[Split]:
    return [Split(cut.layout, cut.degree, getattr(cut, "over", TENSOR)) for cut in cuts_of(shard)]


def number_of(shard: Shard) -> int:
    """That of its `Piece`."""
    number = 0
    for cut in cuts_of(shard):
        number = number * cut.degree + cut.rank
    return number


def with_layouts(shard: Shard, change: Callable[[Layout], Layout]) -> Shard:
    first, *further = [
        Tile(change(cut.layout), cut.degree, cut.rank, split.over)
        for cut, split in zip(cuts_of(shard), splits_of(shard), strict=True)
    ]
    return Tile(first.layout, first.degree, first.rank, first.over, tuple(further))
