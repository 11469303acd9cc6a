"""What a checkpoint holds and where, whatever its format. Plain data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vendor_layers.checkpoint.formats.dtypes import STORAGE
from vendor_layers.core.layout import Layout, Range, Shard

SECTIONS = ("model", "optimizer")
RANK = "rank"  # the section of a file that holds one rank's random streams and `extra`
TENSOR = "tensor"
MASTER = "master_weight"
# Optimizer slots of shape [1], which could be mistaken for those of a one-element shard.
COUNTERS = ("beta1_pow_acc", "beta2_pow_acc", "m")


@dataclass(frozen=True, slots=True)
class Piece:
    """One shard, as C-ordered bytes in a file.

    Attributes:
        rank: Its number. With several splits, the last one's counts fastest.
        further: The same as `ranges` for each further split, with the axis.
        ranges: What it holds along the split axis, in order. Empty if the tensor is not split.
        segments: If the data group had shared out its flattened elements, those runs, in order.
            Each then has a file, an offset and a checksum of its own.
        mean_of: If its values are the mean of other pieces', those.
    """

    rank: int
    shape: tuple[int, ...]
    ranges: tuple[Range, ...]
    file: str
    offset: int = 0
    crc32: int | None = None
    segments: tuple[Piece, ...] = ()
    further: tuple[tuple[int, tuple[Range, ...]], ...] = ()
    mean_of: tuple[Piece, ...] = ()

    @classmethod
    def of(
        cls,
        layout: Layout,
        degree: int,
        rank: int,
        file: str,
        offset: int = 0,
        crc32: int | None = None,
        further: Sequence[Shard] = (),
    ) -> Piece:
        first, cuts = rank, []
        for split in reversed(further):
            first, place = divmod(first, split.degree)
            cuts.append((split.layout.axis or 0, split.layout.ranges(split.degree, place)))
        shape = list(layout.local_shape(degree, first))
        for axis, ranges in cuts:
            shape[axis] = sum(stop - start for start, stop in ranges)
        ranges = layout.ranges(degree, first)
        return cls(rank, tuple(shape), ranges, file, offset, crc32, (), tuple(cuts))

    @property
    def runs(self) -> tuple[Piece, ...]:
        """Its stretches of bytes in files: the segments, or else itself."""
        return self.segments or (self,)


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor. An optimizer's is named `<parameter>/<slot>`, such as `fc.weight/moment1`.

    Attributes:
        degree: The number of ranks that it is split over; 1 if it is not split.
        pieces: The shards. Empty ones may be left out.
        stages: The pipeline stages that held it.
        over: The mesh's axis that `layout` and `degree` are about.
        further: Splits of its other axes, over other axes of the mesh, each as its first shard.
        encoding: If it holds a weight's codes and not its values, how to decode them.
        is_linear: Whether it is a linear layer's weight. None if the checkpoint does not say.
        has_known_parts: For a fused layer, whether `layout` has its parts. None likewise.
        copies: If it differed between ranks, each one's own. The other fields describe the first.
    """

    name: str
    dtype: str
    layout: Layout
    degree: int
    pieces: tuple[Piece, ...]
    stages: tuple[int, ...] = (0,)
    over: str = TENSOR
    further: tuple[Shard, ...] = ()
    encoding: dict[str, Any] | None = field(default=None, hash=False)
    is_linear: bool | None = None
    has_known_parts: bool | None = None
    copies: Copies | None = field(default=None, hash=False)

    @property
    def every_copy(self) -> list[Stored]:
        if self.copies is None:
            return [self]
        return list({id(copy): copy for copy in self.copies.by_rank.values()}.values())

    @property
    def itemsize(self) -> int:
        return STORAGE[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.layout.shape) * self.itemsize

    def size_of(self, piece: Piece) -> int:
        return math.prod(piece.shape) * self.itemsize


@dataclass(frozen=True, slots=True)
class Copies:
    """The values that the ranks held under one name.

    Attributes:
        by_rank: Ranks that held equal values share one object. A rank that had none is absent.
        along: The axes of the mesh along which they differ.
        uses: For a `SharedLayerDesc`'s, by stage: the entries of the `PipelineLayer` that use it.
        trained: For such a tensor, the stages on which it has had a gradient.
    """

    by_rank: dict[int, Stored]
    along: tuple[str, ...]
    uses: dict[int, list[int]]
    trained: tuple[int, ...]

    def as_tensor(self) -> Stored:
        return replace(self.by_rank[min(self.by_rank)], copies=self)


@dataclass(frozen=True, slots=True)
class File:
    section: str
    size: int
    header_size: int
    header_crc32: int


@dataclass
class Contents:
    """A whole checkpoint.

    Attributes:
        format: "vendor_layers", "safetensors" or "paddlenlp-trainer".
        mesh: The data, pipeline and tensor degrees that it was written at.
        tensors: By section, and then by name.
        aliases: The other names of tied tensors, each with the name that it is stored under.
        optimizer: The optimizer's class and learning-rate state, if there is an optimizer.
        files: What each file must be like, where the format records that.
        version: Of our format.
        adapters: By name, the settings of each, and which of the model's tensors are its own.
        scaler: A loss scaler's state.
        job: The ranks that saved it: `axes`, and for each of `ranks` its place and its file.
        from_torch: Whether linear weights are `[out, in]`. None if the files do not say.
        config: A published folder's config.json.
        index: The file that lists a published folder's shards, if it has any.
        entry: The file by which this set of weights was found in its folder. None if the caller
            named a file.
        earlier_sets: The other sets that the folder held at the save. None if that is not known.
    """

    folder: Path
    format: str
    mesh: dict[str, int] = field(default_factory=lambda: {"data": 1, "pipeline": 1, "tensor": 1})
    tensors: dict[str, dict[str, Stored]] = field(default_factory=lambda: {s: {} for s in SECTIONS})
    aliases: dict[str, str] = field(default_factory=dict)
    optimizer: dict[str, Any] | None = None
    files: dict[str, File] = field(default_factory=dict)
    from_torch: bool | None = False
    version: int | None = None
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)
    scaler: dict[str, Any] | None = None
    job: dict[str, Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    index: str | None = None
    entry: str | None = None
    earlier_sets: list[str] | None = None

    def __iter__(self) -> Iterator[tuple[str, Stored]]:
        for section in SECTIONS:
            for stored in self.tensors[section].values():
                yield section, stored

    def runs(self) -> Iterator[tuple[Stored, Piece]]:
        """Every stretch of bytes in its files, with the copy that it belongs to."""
        for stored in (copy for _, found in self for copy in found.every_copy):
            yield from ((stored, run) for piece in stored.pieces for run in piece.runs)


def some(names: list[str], limit: int = 5) -> str:
    """A list for a message."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
