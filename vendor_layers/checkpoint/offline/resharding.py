"""Offline resharding: one tensor at a time, into a folder that is renamed into place when whole."""

from __future__ import annotations

import dataclasses
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from vendor_layers.checkpoint.formats import detection, manifest
from vendor_layers.checkpoint.formats.dtypes import STORAGE, raw
from vendor_layers.checkpoint.formats.files import os_errors, sync
from vendor_layers.checkpoint.formats.folder import is_shard_folder, locked
from vendor_layers.checkpoint.formats.plan import plan
from vendor_layers.checkpoint.formats.reader import CHUNK, Reader
from vendor_layers.checkpoint.formats.safetensors import Writer
from vendor_layers.checkpoint.formats.stored import RANK, TENSOR, Contents, Piece, Stored
from vendor_layers.errors import CheckpointError, UsageError
from vendor_layers.layout import Layout, Shard

Progress = Callable[[int], object]


class Resharding(Protocol):
    """A plan. Making one checks everything that can be checked without writing."""

    contents: Contents
    sizes: dict[str, int]  # the files to write, each with the bytes of its tensors
    extras: list[Path]  # what is copied as it is, such as a tokenizer

    def write(self, folder: Path, progress: Progress) -> None: ...


def other_entries(folder: Path, is_replaced: Callable[[str], object]) -> list[Path]:
    """What to copy. Checkpoints in subfolders stay behind: they would keep the old degree."""
    with os_errors(f"read {folder}"):
        entries = sorted(entry for entry in folder.iterdir() if not is_replaced(entry.name))
        return [entry for entry in entries if not (entry.is_dir() and detection.format_of(entry))]


class SafetensorsResharding:
    """Of a checkpoint in our format."""

    def __init__(self, contents: Contents, degree: int) -> None:
        self.contents, self._degree = contents, degree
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
        """Only the split over the tensor axis stays. Any other is joined."""
        kept = [split.layout for split in stored.splits if split.over == TENSOR]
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
        result.scaler = source.scaler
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
            ranks = [self._copy_rank(r, n, result) for n, r in enumerate(source.job["ranks"])]
            result.job = source.job | {"ranks": ranks}
        manifest.write(result, folder / manifest.NAME)

    def _copy_rank(self, rank: dict[str, Any], number: int, result: Contents) -> dict[str, Any]:
        name = f"rank{number:05d}.json"
        shutil.copyfile(self.contents.folder / rank["file"], result.folder / name)
        result.files[name] = self.contents.files[rank["file"]]
        return rank | {"file": name}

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


def check_destination(source: Path, destination: Path, force: bool) -> Path:
    """The destination's real path, if it may be written."""
    real, origin = Path(os.path.realpath(destination)), Path(os.path.realpath(source))
    if real.is_relative_to(origin) or origin.is_relative_to(real):
        raise UsageError(
            f"{destination} overlaps the source, {source}, which is never changed. Choose a "
            "folder that is neither inside it nor around it."
        )
    with os_errors(f"read {destination}"):
        if real.exists() and not real.is_dir():
            raise UsageError(f"{destination} is a file. Give the name of a new folder.")
        if os.path.ismount(real):
            raise UsageError(f"{destination} is a mount point. Name a new folder inside it.")
        if not real.exists() or not any(real.iterdir()):
            return real
        if detection.format_of(real) is None:
            raise UsageError(
                f"{destination} is not empty, and is not a checkpoint, so not even --force "
                "replaces it. Give the name of a new folder."
            )
    if not force:
        raise UsageError(
            f"{destination} already holds a checkpoint. Add --force to replace it, which deletes "
            "everything else in that folder too."
        )
    return real


def carry_out(resharding: Resharding, destination: Path, progress: Progress) -> None:
    with os_errors(f"write {destination}", "Nothing was changed."), _staged(destination) as folder:
        resharding.write(folder, progress)
        for entry in resharding.extras:
            if entry.is_dir():
                shutil.copytree(entry, folder / entry.name, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(entry, folder / entry.name)


@contextmanager
def _staged(destination: Path) -> Iterator[Path]:
    destination.parent.mkdir(parents=True, exist_ok=True)
    token = secrets.token_hex(4)
    folder = destination.with_name(f"{destination.name}.partial-{token}")
    replaced = destination.with_name(f"{destination.name}.replaced-{token}")
    replacing = destination.exists() and any(destination.iterdir())
    folder.mkdir()
    try:
        yield folder
        for path in (*folder.rglob("*"), folder):
            sync(path)
        if replacing:
            with locked(destination):
                destination.rename(replaced)
        folder.rename(destination)  # fails if something has filled the destination meanwhile
    except BaseException:
        if replaced.exists() and not destination.exists():
            replaced.rename(destination)
        shutil.rmtree(folder, ignore_errors=True)
        raise
    try:
        sync(destination.parent)
        if replacing:
            shutil.rmtree(replaced)
    except OSError as error:
        raise CheckpointError(f"Wrote {destination}, but could not tidy up: {error}.") from error
