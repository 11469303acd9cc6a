"""How a tensor is split over the ranks of a tensor-parallel group. Does not import Paddle.

A `Layout` is a rule that holds at every degree. Layers declare it, initialisation slices by it,
gradient reduction reads it, and checkpoints store it.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from vendor_layers.errors import UsageError

Range = tuple[int, int]


def even_range(count: int, degree: int, rank: int) -> Range:
    """This rank's run of `count` items. Earlier ranks take the remainder."""
    size, remainder = divmod(count, degree)
    start = rank * size + min(rank, remainder)
    return start, start + size + (rank < remainder)


@lru_cache(maxsize=1024)
def even_sizes(count: int, degree: int) -> tuple[int, ...]:
    """Each rank's share of `count`. Earlier ranks take the remainder."""
    size, remainder = divmod(count, degree)
    return tuple(size + (rank < remainder) for rank in range(degree))


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """`value` as an int, or an error that calls it `name`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class Layout:
    """The whole shape of a tensor and the rule that splits it.

    Attributes:
        shape: The shape of the whole tensor.
        axis: The axis that is split. None means that every rank holds the whole tensor.
        parts: The sizes of the fused parts along `axis`, each split on its own. A rank holds its
            piece of every part, in order. Defaults to a single part.
        granularity: Parts are split in whole units of this size, such as attention heads.
        kv_heads: The units of each part form this many groups, and a rank never holds pieces of
            two groups unless it holds them whole. With more ranks than groups, each group gets a
            run of ranks. These share out its units (query heads) or, where the group is a single
            unit (a key or value head), each hold a replica.
    """

    shape: tuple[int, ...]
    axis: int | None = None
    parts: tuple[int, ...] = ()
    granularity: int = 1
    kv_heads: int | None = None

    def __post_init__(self) -> None:
        shape = tuple(whole_number("A tensor's size", size, 0) for size in self.shape)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "granularity", whole_number("granularity", self.granularity))
        if self.kv_heads is not None:
            object.__setattr__(self, "kv_heads", whole_number("kv_heads", self.kv_heads))
        if self.axis is None:
            object.__setattr__(self, "parts", ())
            return
        if whole_number("The split axis", self.axis, 0) >= len(shape):
            raise UsageError(f"A tensor of shape {list(shape)} has no axis {self.axis} to split.")
        length = shape[self.axis]
        parts = tuple(whole_number("A fused part", size, 0) for size in self.parts) or (length,)
        object.__setattr__(self, "parts", parts)
        if sum(parts) != length:
            raise UsageError(
                f"The fused parts {parts} add up to {sum(parts)}, but there are {length} "
                "features. Make the sizes add up."
            )
        for size in parts:
            if size % self.granularity:
                raise UsageError(
                    f"{size} features are not a whole number of units of granularity "
                    f"{self.granularity}. Choose a granularity that divides them."
                )
            if size // self.granularity % (self.kv_heads or 1):
                raise UsageError(
                    f"{size // self.granularity} heads of width {self.granularity} do not form "
                    f"kv_heads={self.kv_heads} equal groups. Set granularity to the head width "
                    "and kv_heads to a divisor of the number of heads."
                )

    def ranges(self, degree: int, rank: int) -> tuple[Range, ...]:
        """The index ranges along `axis` that a rank holds: one for each part, maybe empty."""
        found = []
        offset = 0
        for size in self.parts:
            first, last = self._units(size // self.granularity, degree, rank)
            found.append((offset + first * self.granularity, offset + last * self.granularity))
            offset += size
        return tuple(found)

    def _units(self, count: int, degree: int, rank: int) -> Range:
        if self.kv_heads is None:
            return even_range(count, degree, rank)
        per_group = count // self.kv_heads
        if degree <= self.kv_heads:
            first, last = even_range(self.kv_heads, degree, rank)
            return first * per_group, last * per_group
        size, larger = divmod(degree, self.kv_heads)  # the first groups have one more rank
        group = max(rank // (size + 1), (rank - larger) // size)
        first_rank, end_rank = even_range(degree, self.kv_heads, group)
        if per_group == 1:
            return group, group + 1
        first, last = even_range(per_group, end_rank - first_rank, rank - first_rank)
        return group * per_group + first, group * per_group + last

    def owns(self, degree: int, rank: int) -> tuple[bool, ...]:
        """For each of `ranges`, whether this is the first rank to hold it."""
        if rank == 0:
            return (True,) * len(self.parts)
        pairs = zip(self.ranges(degree, rank), self.ranges(degree, rank - 1), strict=True)
        return tuple(mine != previous or mine[0] == mine[1] for mine, previous in pairs)

    def has_replicas(self, degree: int) -> bool:
        """Whether the tensor is split, yet some of it is held by more than one rank."""
        return sum(self.sizes(degree)) > sum(self.parts)

    def sizes(self, degree: int) -> tuple[int, ...]:
        """Each rank's length along `axis`."""
        return tuple(
            sum(stop - start for start, stop in self.ranges(degree, rank)) for rank in range(degree)
        )

    def local_shape(self, degree: int, rank: int) -> tuple[int, ...]:
        if self.axis is None:
            return self.shape
        length = sum(stop - start for start, stop in self.ranges(degree, rank))
        return (*self.shape[: self.axis], length, *self.shape[self.axis + 1 :])

    def take(self, whole: np.ndarray, degree: int, rank: int) -> np.ndarray:
        """A rank's shard of the whole array."""
        if whole.shape != self.shape:
            raise UsageError(
                f"Expected the whole tensor, of shape {list(self.shape)}, not {list(whole.shape)}."
            )
        if self.axis is None:
            return whole
        pieces = [whole[self._index(*span)] for span in self.ranges(degree, rank)]
        return np.concatenate(pieces, self.axis)

    def merge(self, shards: Sequence[np.ndarray]) -> np.ndarray:
        """The whole array, from every rank's shard in rank order."""
        degree = len(shards)
        for rank, shard in enumerate(shards):
            if shard.shape != self.local_shape(degree, rank):
                raise UsageError(
                    f"Shard {rank} of {degree} has shape {list(shard.shape)}; its layout gives "
                    f"{list(self.local_shape(degree, rank))}."
                )
        if self.axis is None:
            return shards[0]
        whole = np.empty(self.shape, shards[0].dtype)
        for rank in reversed(range(degree)):  # so that the first replica wins
            offset = 0
            for start, stop in self.ranges(degree, rank):
                piece = shards[rank][self._index(offset, offset + stop - start)]
                whole[self._index(start, stop)] = piece
                offset += stop - start
        return whole

    def _index(self, start: int, stop: int) -> tuple[slice, ...]:
        return (slice(None),) * (self.axis or 0) + (slice(start, stop),)

    @property
    def transposed(self) -> Layout:
        """That of a matrix's transpose, or of a stack of those."""
        order = [*range(len(self.shape) - 2), len(self.shape) - 1, len(self.shape) - 2]
        axis = None if self.axis is None else order[self.axis]
        return replace(self, shape=tuple(self.shape[n] for n in order), axis=axis)

    def to_dict(self) -> dict[str, Any]:
        """Plain data. Checkpoints store it, so a key never changes its meaning."""
        return {
            "shape": list(self.shape),
            "axis": self.axis,
            "parts": list(self.parts),
            "granularity": self.granularity,
            "kv_heads": self.kv_heads,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Layout:
        try:
            return cls(**data)
        except TypeError as error:
            raise UsageError(f"{data!r} is not a layout: {error}") from error


@dataclass(frozen=True)
class Shard:
    """One rank's place in a layout.

    Attributes:
        over: The mesh's axis along which the `degree` ranks lie.
        further: If other axes of the tensor are split too, over other axes of the mesh, its place
            in each of those layouts. `ranges`, `sizes`, `has_replicas` and `is_split` are about
            the first split alone.
    """

    layout: Layout
    degree: int = 1
    rank: int = 0
    over: str = "tensor"
    further: tuple[Shard, ...] = ()

    @property
    def cuts(self) -> tuple[Shard, ...]:
        """One for each split: this, and then the further ones."""
        return (self, *self.further)

    @property
    def number(self) -> int:
        """Its place among all the tensor's shards. The last split's rank counts fastest."""
        number = 0
        for cut in self.cuts:
            number = number * cut.degree + cut.rank
        return number

    @cached_property
    def shape(self) -> tuple[int, ...]:
        shapes = [cut.layout.local_shape(cut.degree, cut.rank) for cut in self.cuts]
        return tuple(map(min, zip(*shapes, strict=True)))

    @cached_property
    def ranges(self) -> tuple[Range, ...]:
        return self.layout.ranges(self.degree, self.rank)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return self.layout.sizes(self.degree)

    @cached_property
    def has_replicas(self) -> bool:
        return self.layout.has_replicas(self.degree)

    @property
    def transposed(self) -> Shard:
        return self.with_layouts(lambda layout: layout.transposed)

    @property
    def of_matrix(self) -> Shard:
        """For a stack of matrices: its share of each one that it holds."""
        for cut in self.cuts:
            if cut.layout.axis:
                layout = replace(cut.layout, shape=cut.layout.shape[1:], axis=cut.layout.axis - 1)
                return Shard(layout, cut.degree, cut.rank, cut.over)
        return Shard(Layout(self.layout.shape[1:]))

    def with_layouts(self, change: Callable[[Layout], Layout]) -> Shard:
        further = tuple(cut.with_layouts(change) for cut in self.further)
        return Shard(change(self.layout), self.degree, self.rank, self.over, further)

    @property
    def is_split(self) -> bool:
        return self.degree > 1 and self.layout.axis is not None
