"""manifest.json: our format's one record of what a checkpoint holds. See docs/checkpoints.md."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32

from vendor_layers.checkpoint.formats.dtypes import STORAGE
from vendor_layers.checkpoint.formats.files import inside, read_json
from vendor_layers.checkpoint.formats.stored import SECTIONS, Contents, File, Piece, Stored
from vendor_layers.errors import CheckpointError
from vendor_layers.layout import Layout, whole_number

NAME = "manifest.json"
FORMAT = "vendor_layers"
VERSION = 1


def checksum(data: dict[str, Any]) -> int:
    """Of the content and not of the text, so that reformatting does no harm."""
    content = {key: value for key, value in data.items() if key != "crc32"}
    return crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def describe(stored: Stored) -> dict[str, Any]:
    return {
        "dtype": stored.dtype,
        "layout": stored.layout.to_dict(),
        "degree": stored.degree,
        "stages": list(stored.stages),
    }


def _entry(stored: Stored) -> dict[str, Any]:
    pieces = []
    for piece in stored.pieces:
        for run in piece.runs:
            where = {"rank": run.rank, "file": run.file, "offset": run.offset, "crc32": run.crc32}
            pieces.append(where | ({"elements": run.shape[0]} if piece.segments else {}))
    return describe(stored) | {"pieces": pieces}


def write(contents: Contents, path: Path) -> None:
    data = {
        "format": FORMAT,
        "version": VERSION,
        "mesh": contents.mesh,
        "files": {name: dataclasses.asdict(file) for name, file in contents.files.items()},
        "tensors": {
            section: {name: _entry(stored) for name, stored in tensors.items()}
            for section, tensors in contents.tensors.items()
        },
        "aliases": contents.aliases,
        "optimizer": contents.optimizer,
    }
    with path.open("x", encoding="utf-8") as file:
        json.dump(data | {"crc32": checksum(data)}, file, indent=1)
        file.write("\n")


def read(folder: Path) -> Contents:
    path = folder / NAME
    data = read_json(path)
    if data.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a vendor_layers checkpoint.")
    if data.get("version") != VERSION:
        raise CheckpointError(
            f"{path} has format version {data.get('version')!r}, and this release reads version "
            f"{VERSION}. Upgrade vendor_layers to open a newer format."
        )
    try:
        for name in data["files"]:
            inside(path, name)
        if data["crc32"] != checksum(data):
            raise CheckpointError(
                f"{path} has been altered: it fails its checksum. Restore it from a copy."
            )
        return _parse(folder, data)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise CheckpointError(f"{path} is malformed: {detail}. Restore it from a copy.") from error


def _parse(folder: Path, data: dict[str, Any]) -> Contents:
    contents = Contents(folder, FORMAT, aliases=dict(data["aliases"]))
    contents.mesh = {axis: whole_number(axis, data["mesh"][axis]) for axis in contents.mesh}
    for name, entry in data["files"].items():
        size, header_size = (whole_number(key, entry[key]) for key in ("size", "header_size"))
        if header_size > size:
            raise ValueError(f"the header of {name} is longer than the file")
        contents.files[name] = File(entry["section"], size, header_size, entry["header_crc32"])
    for section in SECTIONS:
        for name, entry in data["tensors"][section].items():
            contents.tensors[section][name] = _parse_tensor(contents, name, entry)
    if data["optimizer"] is not None:
        keys = ("class", "scheduler", "learning_rate")
        contents.optimizer = {key: data["optimizer"][key] for key in keys}
    return contents


def _parse_tensor(contents: Contents, name: str, entry: dict[str, Any]) -> Stored:
    if entry["dtype"] not in STORAGE:
        raise ValueError(f"{name} has the unknown dtype {entry['dtype']!r}")
    layout, degree = Layout.from_dict(entry["layout"]), whole_number("degree", entry["degree"])
    for piece in entry["pieces"]:
        if piece["file"] not in contents.files:
            inside(contents.folder / NAME, piece["file"])
            raise ValueError(f"{name} is in {piece['file']}, which is not among its files")
    pieces = pieces_of(name, layout, degree, entry["pieces"])
    stored = Stored(name, entry["dtype"], layout, degree, pieces, tuple(entry["stages"]))
    for run in (run for piece in pieces for run in piece.runs):
        if run.offset + stored.size_of(run) > contents.files[run.file].size:
            raise ValueError(f"{name} does not fit in {run.file}")
    return stored


def pieces_of(
    name: str, layout: Layout, degree: int, entries: list[dict[str, Any]]
) -> tuple[Piece, ...]:
    """From the manifest's entries, which must hold every element of every shard once."""
    runs: dict[int, list[Piece]] = defaultdict(list)
    for entry in entries:
        numbers = (whole_number(key, entry[key], 0) for key in ("rank", "offset", "crc32"))
        rank, offset, crc = numbers
        if rank >= degree:
            raise ValueError(f"{name} has a shard {rank} of {degree}")
        run = Piece.of(layout, degree, rank, entry["file"], offset, crc)
        if "elements" in entry:
            run = dataclasses.replace(run, shape=(whole_number("elements", entry["elements"]),))
        runs[rank].append(run)
    pieces = []
    for rank in range(degree):
        shape, mine = layout.local_shape(degree, rank), runs[rank]
        if sum(math.prod(run.shape) for run in mine) != math.prod(shape):
            raise ValueError(f"{name} lacks the shard of rank {rank}, or part of it")
        if mine:
            segments = tuple(mine) if len(mine) > 1 else ()
            pieces.append(dataclasses.replace(mine[0], shape=shape, segments=segments))
    return tuple(pieces)
