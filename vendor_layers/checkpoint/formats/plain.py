"""Folders of whole tensors in safetensors files, as Hugging Face publishes them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vendor_layers.checkpoint.formats import limits
from vendor_layers.checkpoint.formats.dtypes import CODES
from vendor_layers.checkpoint.formats.files import inside, read_json
from vendor_layers.checkpoint.formats.safetensors import read_header
from vendor_layers.checkpoint.formats.stored import Contents, Piece, Stored
from vendor_layers.errors import CheckpointError
from vendor_layers.layout import Layout

FORMAT = "safetensors"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# The layers that a fused layer's parts come from, in order.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_DTYPES = {code: name for name, code in CODES.items()}


def read(path: Path) -> Contents:
    """A folder, or one safetensors file."""
    folder = path if path.is_dir() else path.parent
    listed: Any = {}
    files = [SINGLE if path.is_dir() else path.name]
    if (path / INDEX).is_file():
        listed = read_json(path / INDEX).get("weight_map")
        if not isinstance(listed, dict) or not listed:
            raise CheckpointError(f"{path / INDEX} has no weight_map. Download or copy it again.")
        # The Hub's cache keeps every file as a link to a store of blobs.
        files = sorted({inside(path / INDEX, f, links_may_leave=True) for f in listed.values()})
    contents = Contents(folder, FORMAT)
    tensors, origins = contents.tensors["model"], set()
    for file in files:
        header, start = read_header(folder / file)
        origins.add((header.pop("__metadata__", None) or {}).get("format"))
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise CheckpointError(
                    f"{name} in {folder / file} has dtype {entry['dtype']}, which Paddle lacks."
                )
            if listed.get(name, file) == file:
                limits.require(f"the number of axes of {name}", len(entry["shape"]), limits.AXES)
                layout = Layout(tuple(entry["shape"]))
                piece = Piece.of(layout, 1, 0, file, start + entry["data_offsets"][0])
                tensors[name] = Stored(name, _DTYPES[entry["dtype"]], layout, 1, (piece,))
    for name, file in listed.items():
        if name not in tensors:
            raise CheckpointError(f"{path / INDEX} places {name} in {file}, which lacks it.")
    contents.from_torch = _from_torch(folder, origins)
    return contents


def _from_torch(folder: Path, origins: set[str | None]) -> bool | None:
    if origins == {"pt"}:
        return True
    if origins <= {"np", "pd", "paddle"}:
        return False
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if {"paddlenlp_version", "paddleformers_version"} & set(config):
        return False
    return True if origins <= {"pt", None} and "transformers_version" in config else None


def parts_of(name: str) -> list[str]:
    """The separate tensors that a fused one is made of, if its name is a known one."""
    *path, layer, leaf = ["", *name.split(".")]
    return [".".join([*path[1:], part, leaf]) for part in _FUSED.get(layer, ())]


def fuse(name: str, parts: Sequence[Stored], axis: int) -> Stored:
    """Whole tensors, seen as the pieces of one that joins them along `axis`."""
    shapes = [part.layout.shape for part in parts]
    rests = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(rests) > 1 or len({part.dtype for part in parts}) > 1 or axis >= len(shapes[0]):
        found = ", ".join(f"{p.name} is {p.dtype} {list(p.layout.shape)}" for p in parts)
        raise CheckpointError(f"The parts of {name} do not fit together: {found}.")
    sizes = tuple(shape[axis] for shape in shapes)
    spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
    pieces = tuple(
        Piece(0, part.layout.shape, (span,), part.pieces[0].file, part.pieces[0].offset)
        for part, span in zip(parts, spans, strict=True)
    )
    layout = Layout((*shapes[0][:axis], sum(sizes), *shapes[0][axis + 1 :]), axis, sizes)
    return Stored(name, parts[0].dtype, layout, 1, pieces)
