"""manifest.json, which says what a checkpoint holds. See docs/reference/checkpoint-format.md."""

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
    Copies,
    File,
    Piece,
    Stored,
)
from vendor_layers.core.layout import Layout, Shard, whole_number
from vendor_layers.errors import CheckpointError

NAME = "manifest.json"
FORMAT = "vendor_layers"
VERSION = 3
_VERSION_WITHOUT_COPIES = 2  # written wherever it will do, so that earlier releases can read it
_OLDEST_VERSION = 1  # which is version 2 without the keys that have defaults
_SCALER_KEYS = (
    *("scale", "incr_count", "decr_count", "incr_ratio", "decr_ratio"),
    *("incr_every_n_steps", "decr_every_n_nan_or_inf", "use_dynamic_loss_scaling"),
)
SETTINGS = ("optimizer", "scaler")  # which a rank has of its own, if the ranks' differ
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
    if (copies := stored.copies) is not None:
        ranks: dict[int, list[int]] = defaultdict(list)
        for rank, copy in sorted(copies.by_rank.items()):
            ranks[id(copy)].append(rank)
        return {
            "copies": [_entry(copy) | {"ranks": ranks[id(copy)]} for copy in stored.every_copy],
            "along": copies.along,
            "uses": {str(stage): uses for stage, uses in copies.uses.items()},
            "trained": copies.trained,
        }
    pieces = []
    for piece in stored.pieces:
        for run in piece.runs:
            where = {"rank": run.rank, "file": run.file, "offset": run.offset, "crc32": run.crc32}
            pieces.append(where | ({"elements": run.shape[0]} if piece.segments else {}))
    return describe(stored) | {"pieces": pieces}


def write(contents: Contents, path: Path) -> None:
    ranks = contents.job["ranks"] if contents.job else ()
    has_settings = any(key in rank for rank in ranks for key in SETTINGS)
    has_copies = has_settings or any(stored.copies for _, stored in contents)
    data = {
        "format": FORMAT,
        "version": VERSION if has_copies else _VERSION_WITHOUT_COPIES,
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
        "earlier_sets": contents.earlier_sets,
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
    contents.entry = NAME
    if data.get("earlier_sets") is not None:
        contents.earlier_sets = list(map(str, data["earlier_sets"]))
    contents.mesh = {axis: whole_number(axis, data["mesh"][axis]) for axis in contents.mesh}
    for name, entry in data["files"].items():
        size, header_size = (whole_number(key, entry[key]) for key in ("size", "header_size"))
        limits.require(f"the header of {folder / name} in bytes", header_size, limits.HEADER_BYTES)
        if header_size > size:
            raise ValueError(f"the header of {name} is longer than the file")
        contents.files[name] = File(entry["section"], size, header_size, entry["header_crc32"])
    entries = [entry for section in SECTIONS for entry in data["tensors"][section].values()]
    _require_bounded(folder / NAME, [copy for e in entries for copy in e.get("copies", [e])])
    if data.get("job"):
        contents.job = _parse_job(contents, data["job"])
    for section in SECTIONS:
        for name, entry in data["tensors"][section].items():
            parse = _parse_copies if "copies" in entry else _parse_tensor
            contents.tensors[section][name] = parse(contents, name, entry)
    _require_room(contents)
    contents.scaler = _parse_setting("scaler", data.get("scaler"))
    contents.adapters = {name: dict(found) for name, found in data.get("adapters", {}).items()}
    for name, adapter in contents.adapters.items():
        _require_tensors(contents, f"the adapter {name}", adapter["tensors"])
    for _, stored in contents:
        if stored.encoding is not None:
            _require_tensors(contents, stored.name, stored.encoding["tensors"].values())
    contents.optimizer = _parse_setting("optimizer", data["optimizer"])
    return contents


def _parse_setting(kind: str, entry: dict[str, Any] | None) -> dict[str, Any] | None:
    if kind == "scaler":
        return {key: _number(key, entry[key]) for key in _SCALER_KEYS} if entry else None
    keys = ("class", "scheduler", "learning_rate")
    return None if entry is None else {key: entry[key] for key in keys}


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
    for stored, run in contents.runs():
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
        own = {key: _parse_setting(key, rank[key]) for key in SETTINGS if key in rank}
        ranks.append({"file": rank["file"], "place": place} | own)
    if len(ranks) != math.prod(axes.values()):
        raise ValueError("its job lacks some of its ranks")
    varies = {name: [str(axis) for axis in along] for name, along in job["varies"].items()}
    return {"axes": axes, "device": str(job["device"]), "ranks": ranks, "varies": varies}


def _parse_split(entry: dict[str, Any]) -> Shard:
    degree = whole_number("degree", entry["degree"])
    return Shard(Layout.from_dict(entry["layout"]), degree, 0, str(entry.get("over", TENSOR)))


def _parse_copies(contents: Contents, name: str, entry: dict[str, Any]) -> Stored:
    job = contents.job or {"ranks": (), "axes": ()}
    by_rank: dict[int, Stored] = {}
    for copy in entry["copies"]:
        by_rank |= dict.fromkeys(copy["ranks"], _parse_tensor(contents, name, copy))
    has_axes = {*entry["along"], "pipeline", TENSOR} <= set(job["axes"])
    if not (by_rank and has_axes and all(rank in range(len(job["ranks"])) for rank in by_rank)):
        raise ValueError(f"the copies of {name} are not those of its job")
    uses = {int(stage): list(map(int, found)) for stage, found in entry["uses"].items()}
    return Copies(by_rank, tuple(entry["along"]), uses, tuple(entry["trained"])).as_tensor()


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
    if encoding := entry.get("encoding"):
        encoding = dict(encoding, kind=str(encoding["kind"]))
    described = first.layout, first.degree, pieces, tuple(entry["stages"]), first.over, further
    flags = entry.get("linear"), entry.get("known_parts")
    return Stored(name, entry["dtype"], *described, encoding or None, *flags)


def pieces_of(
    name: str,
    layout: Layout,
    degree: int,
    entries: list[dict[str, Any]],
    further: Sequence[Shard] = (),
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
