"""Offline resharding, one tensor at a time."""

from __future__ import annotations

import dataclasses
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

import numpy as np

from vendor_layers.checkpoint.formats import copies, detection, fused, links
from vendor_layers.checkpoint.formats.dtypes import STORAGE, raw
from vendor_layers.checkpoint.formats.files import os_errors
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.formats.read_plan import plan
from vendor_layers.checkpoint.formats.reader import CHUNK, Reader
from vendor_layers.checkpoint.formats.safetensors import Writer
from vendor_layers.checkpoint.formats.stored import RANK, SECTIONS, TENSOR, Contents, Piece, Stored
from vendor_layers.checkpoint.formats.transaction import is_shard_folder
from vendor_layers.checkpoint.formats.weight_sets import is_a_models
from vendor_layers.checkpoint.offline.destination import copy_into, staged
from vendor_layers.core.layout import Layout, Shard

Progress = Callable[[int], object]
_TENSOR_X = "tensor_x"


class Resharding(Protocol):
    """A plan. Making one checks everything that can be checked without writing."""

    contents: Contents
    sizes: dict[str, int]  # the files to write, each with the bytes of its tensors
    extras: list[Path]  # what is copied as it is, such as a tokenizer
    warnings: list[str]

    def write(self, folder: Path, progress: Progress) -> None: ...


def other_entries(folder: Path, is_replaced: Callable[[str], object]) -> list[Path]:
    """What to copy. Other weights stay behind: they could be loaded in place of the new ones."""
    with os_errors(f"read {folder}"):
        entries = sorted(entry for entry in folder.iterdir() if not is_replaced(entry.name))
        others = [
            entry
            for entry in entries
            if not (detection.format_of(entry) if entry.is_dir() else is_a_models(entry.name))
        ]
    links.require_inside(folder, others)
    return others


class SafetensorsResharding:
    """Of a checkpoint in our format."""

    def __init__(self, contents: Contents, degree: int, first_copy: bool) -> None:
        links.require_inside(contents.folder, [contents.folder / manifest.NAME])
        copies.keep_one(contents, SECTIONS, first_copy)
        self.contents, self._degree = contents, degree
        self.warnings = fused.check_new_degree(contents, degree)
        self._reader = Reader(contents)
        for name in contents.files:
            self._reader.check_file(name)
        self._listings: dict[tuple[str, str], list[tuple[str, str, tuple[int, ...]]]] = {}
        for section, stored in contents:
            for file, shard in self._shards(section, stored):
                listing = self._listings.setdefault((section, file), [])
                listing.append((stored.name, stored.dtype, shard.shape))
        self.sizes = {
            file: sum(math.prod(shape) * STORAGE[dtype].itemsize for _, dtype, shape in listing)
            for (_, file), listing in self._listings.items()
        }
        taken = {manifest.NAME, *self.sizes, *(name.partition("/")[0] for name in contents.files)}
        count = sum(file.section == RANK for file in contents.files.values())
        taken |= {f"rank{number:05d}.json" for number in range(count)}
        self.extras = other_entries(contents.folder, lambda n: n in taken or is_shard_folder(n))

    def _shards(self, section: str, stored: Stored) -> list[tuple[str, Shard]]:
        """Only the split that a 1-D layer has stays. Any other is joined."""
        splits = [(stored.layout, stored.over), *((s.layout, s.over) for s in stored.further)]
        kept = [cut for cut, over in splits if cut.axis is not None and over in (TENSOR, _TENSOR_X)]
        layout = kept[0] if kept else Layout(stored.layout.shape)
        if self._degree == 1:
            return [(f"{section}.safetensors", Shard(layout))]
        degree = self._degree if kept else 1
        return [
            (f"{section}-rank{rank:05d}.safetensors", Shard(layout, degree, rank))
            for rank in range(degree)
        ]

    def write(self, folder: Path, progress: Progress) -> None:
        source, mesh = self.contents, {"data": 1, "pipeline": 1, "tensor": self._degree}
        result = Contents(folder, manifest.FORMAT, mesh, optimizer=source.optimizer)
        result.aliases, result.adapters = source.aliases, source.adapters
        result.scaler, result.earlier_sets = source.scaler, []
        held = (sum(map(stored.size_of, stored.pieces)) for _, stored in source)
        buffer = np.empty(max(held, default=0), np.uint8)
        with ExitStack() as stack:
            writers = {
                file: stack.enter_context(Writer(folder / file, section, listing))
                for (section, file), listing in self._listings.items()
            }
            for section, stored in source:
                arrays, pieces = self._read(stored, buffer), []
                for file, shard in self._shards(section, stored):
                    where = writers[file].write(stored.name, chunks(stored, arrays, shard))
                    pieces.append(Piece.of(shard.layout, shard.degree, shard.rank, file, *where))
                    progress(stored.size_of(pieces[-1]))
                result.tensors[section][stored.name] = dataclasses.replace(
                    stored,
                    layout=shard.layout,
                    degree=len(pieces),
                    pieces=tuple(pieces),
                    stages=(0,),
                    over=TENSOR,
                    further=(),
                )
        result.files = {file: writer.record for file, writer in writers.items()}
        if source.job is not None:  # it goes on describing the job that saved
            result.job = source.job | {"ranks": []}
            for number, rank in enumerate(source.job["ranks"]):
                name = f"rank{number:05d}.json"
                shutil.copyfile(source.folder / rank["file"], folder / name)
                result.files[name] = source.files[rank["file"]]
                result.job["ranks"].append(rank | {"file": name})
        manifest.write(result, folder / manifest.NAME)

    def _read(self, stored: Stored, buffer: np.ndarray) -> dict[int, np.ndarray]:
        arrays, start = {}, 0
        for piece in stored.pieces:
            room = buffer[start : start + stored.size_of(piece)]
            self._reader.read_piece(stored, piece, room.data)
            arrays[piece.rank] = room.view(STORAGE[stored.dtype]).reshape(piece.shape)
            start += room.size
        return arrays


def chunks(stored: Stored, arrays: dict[int, np.ndarray], wanted: Shard) -> Iterator[memoryview]:
    """The bytes of a shard, a few rows at a time. `arrays` holds the pieces, by rank."""
    copies = plan(stored, wanted)
    if not copies:
        return
    if not wanted.shape:
        yield raw(arrays[copies[0].piece.rank])
        return
    rows, rest = wanted.shape[0], wanted.shape[1:]
    step = max(1, CHUNK // (math.prod(rest) * stored.itemsize))
    scratch = np.empty((min(step, rows), *rest), STORAGE[stored.dtype])
    blocks = [(arrays[copy.piece.rank][copy.source], copy.target) for copy in copies]
    for first in range(0, rows, step):
        out = scratch[: rows - first]
        for block, (span, *others) in blocks:
            start, stop = max(first, span.start), min(first + step, span.stop)
            part = block[start - span.start : max(start, stop) - span.start]
            if part.shape == out.shape and part.flags.c_contiguous:
                out = part
            elif start < stop:
                place = (slice(start - first, stop - first), *others)
                out[place] = part
        yield raw(out)


def carry_out(resharding: Resharding, destination: Path, progress: Progress) -> None:
    with os_errors(f"write {destination}", "Nothing was changed."), staged(destination) as folder:
        resharding.write(folder, progress)
        copy_into(folder, resharding.extras)
