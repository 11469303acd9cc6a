"""manifest.json: our format's one record of what a checkpoint holds. See docs/checkpoints.md."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32

from vendor_layers.checkpoint.formats import limits
from vendor_layers.checkpoint.formats.dtypes import STORAGE
from vendor_layers.checkpoint.formats.files import inside, read_json
from vendor_layers.checkpoint.formats.stored import (
    RANK,
    SECTIONS,
    TENSOR,
    Contents,
    File,
    Piece,
    Split,
    Stored,
)
from vendor_layers.errors import CheckpointError
from vendor_layers.layout import Layout, whole_number

NAME = "manifest.json"
FORMAT = "vendor_layers"
VERSION = 2
_OLDEST_VERSION = 1  # which is version 2 without the keys that have defaults
_SCALER_KEYS = (
    *("scale", "incr_count", "decr_count", "incr_ratio", "decr_ratio"),
    *("incr_every_n_steps", "decr_every_n_nan_or_inf", "use_dynamic_loss_scaling"),
)
_SPARE_SHARDS = 1_000_000  # empty ones need no entry, and yet each takes time


def checksum(data: dict[str, Any]) -> int:
    """Of the content and not of the text, so that reformatting does no harm."""
    content = {key: value for key, value in data.items() if key != "crc32"}
    return crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def describe(stored: Stored) -> dict[str, Any]:
    further = [
        {"layout": split.layout.to_dict(), "degree": split.degree, "over": split.over}
        for split in stored.further
    ]
    over = stored.over != TENSOR and stored.over
    optional = {"over": over, "further": further, "encoding": stored.encoding}
    flags = {"linear": stored.is_linear, "known_parts": stored.has_known_parts}
    return {
        "dtype": stored.dtype,
        "layout": stored.layout.to_dict(),
        "degree": stored.degree,
        "stages": list(stored.stages),
        **{key: value for key, value in optional.items() if value},
        **{key: value for key, value in flags.items() if value is not None},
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
        "scaler": contents.scaler,
        "adapters": contents.adapters,
        "job": contents.job,
    }
    text = json.dumps(data | {"crc32": checksum(data)}, separators=(",", ":")) + "\n"
    limits.require("the size of the new manifest in bytes", len(text), limits.MANIFEST_BYTES)
    limits.require_few_values("the new manifest", text.encode())
    with path.open("x", encoding="utf-8") as file:
        file.write(text)


def read(folder: Path) -> Contents:
    path = folder / NAME
    data = read_json(path, limits.MANIFEST_BYTES)
    if data.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a vendor_layers checkpoint.")
    if data.get("version") not in range(_OLDEST_VERSION, VERSION + 1):
        raise CheckpointError(
            f"{path} has format version {data.get('version')!r}, and this release reads versions "
            f"{_OLDEST_VERSION} to {VERSION}. Upgrade vendor_layers to open a newer format."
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
    contents = Contents(folder, FORMAT, aliases=dict(data["aliases"]), version=data["version"])
    contents.mesh = {axis: whole_number(axis, data["mesh"][axis]) for axis in contents.mesh}
    for name, entry in data["files"].items():
        size, header_size = (whole_number(key, entry[key]) for key in ("size", "header_size"))
        limits.require(f"the header of {folder / name} in bytes", header_size, limits.HEADER_BYTES)
        if header_size > size:
            raise ValueError(f"the header of {name} is longer than the file")
        contents.files[name] = File(entry["section"], size, header_size, entry["header_crc32"])
    _require_bounded(folder / NAME, [e for s in SECTIONS for e in data["tensors"][s].values()])
    for section in SECTIONS:
        for name, entry in data["tensors"][section].items():
            contents.tensors[section][name] = _parse_tensor(contents, name, entry)
    _require_room(contents)
    if data.get("scaler"):
        contents.scaler = {key: _number(key, data["scaler"][key]) for key in _SCALER_KEYS}
    contents.adapters = {name: dict(found) for name, found in data.get("adapters", {}).items()}
    for name, adapter in contents.adapters.items():
        _require_tensors(contents, f"the adapter {name}", adapter["tensors"])
    for _, stored in contents:
        if stored.encoding is not None:
            _require_tensors(contents, stored.name, stored.encoding["tensors"].values())
    if data.get("job"):
        contents.job = _parse_job(contents, data["job"])
    if data["optimizer"] is not None:
        keys = ("class", "scheduler", "learning_rate")
        contents.optimizer = {key: data["optimizer"][key] for key in keys}
    return contents


def _number(name: str, value: Any) -> float:
    if not isinstance(value, int | float):
        raise ValueError(f"{name} is {value!r}, not a number")
    return value


def _require_bounded(path: Path, entries: Sequence[dict[str, Any]]) -> None:
    """Before any shard is worked out."""
    blocks = 0
    for entry in entries:
        degree = parts = 1
        for split in (entry, *entry.get("further", ())):
            degree *= whole_number("degree", split["degree"])
            parts *= len(split["layout"].get("parts", ())) or 1
            limits.require(f"a degree in {path}", degree, limits.DEGREE)
            limits.require(f"a number of fused parts in {path}", parts, limits.FUSED_PARTS)
            limits.require(
                f"a number of axes in {path}", len(split["layout"]["shape"]), limits.AXES
            )
        blocks += max(0, degree * parts - 8 * len(entry["pieces"]))
    limits.require(f"the number of empty shards in {path}", blocks, _SPARE_SHARDS)


def _require_room(contents: Contents) -> None:
    """Pieces that share their bytes would make a small file a large read."""
    used: Counter[str] = Counter()
    for _, stored in contents:
        for run in (run for piece in stored.pieces for run in piece.runs):
            used[run.file] += (size := stored.size_of(run))
            if max(run.offset + size, used[run.file]) > contents.files[run.file].size:
                raise ValueError(f"{stored.name} does not fit in {run.file}")


def _require_tensors(contents: Contents, owner: str, names: Iterable[str]) -> None:
    for name in names:
        if name not in contents.tensors["model"]:
            raise ValueError(f"{owner} needs {name}, which is not among its tensors")


def _parse_job(contents: Contents, job: dict[str, Any]) -> dict[str, Any]:
    axes = {str(axis): whole_number(axis, size) for axis, size in job["axes"].items()}
    ranks = []
    for rank in job["ranks"]:
        if contents.files[rank["file"]].section != RANK:
            raise ValueError(f"{rank['file']} is not the file of a rank")
        place = {axis: whole_number(axis, rank["place"][axis], 0) for axis in axes}
        ranks.append({"file": rank["file"], "place": place})
    if len(ranks) != math.prod(axes.values()):
        raise ValueError("its job lacks some of its ranks")
    varies = {name: [str(axis) for axis in along] for name, along in job["varies"].items()}
    return {"axes": axes, "device": str(job["device"]), "ranks": ranks, "varies": varies}


def _parse_split(entry: dict[str, Any]) -> Split:
    degree = whole_number("degree", entry["degree"])
    return Split(Layout.from_dict(entry["layout"]), degree, str(entry.get("over", TENSOR)))


def _parse_tensor(contents: Contents, name: str, entry: dict[str, Any]) -> Stored:
    if entry["dtype"] not in STORAGE:
        raise ValueError(f"{name} has the unknown dtype {entry['dtype']!r}")
    first, further = _parse_split(entry), tuple(map(_parse_split, entry.get("further", ())))
    axes = {split.layout.axis for split in (first, *further)} - {None}
    if further and (
        len(axes) <= len(further) or any(s.layout.shape != first.layout.shape for s in further)
    ):
        raise ValueError(f"the splits of {name} are not of different axes of one shape")
    for piece in entry["pieces"]:
        if piece["file"] not in contents.files:
            inside(contents.folder / NAME, piece["file"])
            raise ValueError(f"{name} is in {piece['file']}, which is not among its files")
    pieces = pieces_of(name, first.layout, first.degree, entry["pieces"], further)
    encoding = entry.get("encoding") and dict(
        entry["encoding"], kind=str(entry["encoding"]["kind"])
    )
    described = first.layout, first.degree, pieces, tuple(entry["stages"]), first.over, further
    flags = entry.get("linear"), entry.get("known_parts")
    return Stored(name, entry["dtype"], *described, encoding or None, *flags)


def pieces_of(
    name: str,
    layout: Layout,
    degree: int,
    entries: list[dict[str, Any]],
    further: Sequence[Split] = (),
) -> tuple[Piece, ...]:
    """From the manifest's entries, which must hold every element of every shard once."""
    runs: dict[int, list[Piece]] = defaultdict(list)
    count = degree * math.prod(split.degree for split in further)
    for entry in entries:
        numbers = (whole_number(key, entry[key], 0) for key in ("rank", "offset", "crc32"))
        rank, offset, crc = numbers
        if rank >= count:
            raise ValueError(f"{name} has a shard {rank} of {count}")
        run = Piece.of(layout, degree, rank, entry["file"], offset, crc, further)
        if "elements" in entry:
            run = dataclasses.replace(run, shape=(whole_number("elements", entry["elements"]),))
        runs[rank].append(run)
    pieces = []
    for rank in range(count):
        shape, mine = Piece.of(layout, degree, rank, "", further=further).shape, runs[rank]
        if sum(math.prod(run.shape) for run in mine) != math.prod(shape):
            raise ValueError(f"{name} lacks the shard of rank {rank}, or part of it")
        if mine:
            segments = tuple(mine) if len(mine) > 1 else ()
            pieces.append(dataclasses.replace(mine[0], shape=shape, segments=segments))
    return tuple(pieces)
