"""Folders of whole tensors in safetensors files, as Hugging Face publishes them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vendor_layers.checkpoint.formats import limits
from vendor_layers.checkpoint.formats.dtypes import CODES
from vendor_layers.checkpoint.formats.files import inside, read_json
from vendor_layers.checkpoint.formats.safetensors import read_header
from vendor_layers.checkpoint.formats.stored import Contents, Piece, Stored
from vendor_layers.core.layout import Layout
from vendor_layers.errors import CheckpointError

FORMAT = "safetensors"
SINGLE = "model.safetensors"
INDEX_ENDING = ".index.json"
INDEX = SINGLE + INDEX_ENDING
CONFIG = "config.json"
NAMED_WEIGHTS = "transformers_weights"  # the key by which a configuration chooses its files
# The layers that a fused layer's parts come from, in order.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_DTYPES = {code: name for name, code in CODES.items()}


def read(path: Path) -> Contents:
    """A folder, one safetensors file or an index. In a folder it chooses as transformers does."""
    folder = path if path.is_dir() else path.parent
    contents = Contents(folder, FORMAT)
    if (folder / CONFIG).is_file():
        contents.config = read_json(folder / CONFIG)
    first = _chosen(folder, contents.config) if path.is_dir() else path.name
    listed: dict[str, str] = {}
    files = [first]
    if first.endswith(INDEX_ENDING):
        listed, files = read_index(folder / first)
        contents.index = first
    tensors, origins = contents.tensors["model"], set()
    for file in files:
        header, start = read_header(folder / file)
        origins.add((header.pop("__metadata__", None) or {}).get("format"))
        for name, entry in header.items():
            if listed.get(name, file) == file:
                tensors[name] = _stored(name, entry, file, start)
    for name, file in listed.items():
        if name not in tensors:
            raise CheckpointError(f"{folder / first} places {name} in {file}, which lacks it.")
    contents.from_torch = _from_torch(contents.config, origins)
    contents.entry = first if path.is_dir() else None
    return contents


def read_index(path: Path) -> tuple[dict[str, str], list[str]]:
    """The file of each tensor, and those files."""
    listed = read_json(path).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise CheckpointError(f"{path} has no weight_map. Download or copy it again.")
    # The Hub's cache keeps every file as a link to a store of blobs.
    return listed, sorted({inside(path, file, links_may_leave=True) for file in listed.values()})


def _chosen(folder: Path, config: dict[str, Any]) -> str:
    if named := config.get(NAMED_WEIGHTS):
        return inside(folder / CONFIG, named, links_may_leave=True)
    return INDEX if (folder / INDEX).is_file() and not os.path.lexists(folder / SINGLE) else SINGLE


def _stored(name: str, entry: dict[str, Any], file: str, start: int) -> Stored:
    limits.require(f"the number of axes of {name}", len(entry["shape"]), limits.AXES)
    first, end = entry["data_offsets"]
    dtype, layout, encoding = _DTYPES.get(entry["dtype"]), Layout(tuple(entry["shape"])), None
    if dtype is None:  # one that Paddle lacks: its bytes, which only a model that needs it minds
        encoding = {"kind": entry["dtype"], "shape": entry["shape"], "tensors": {}}
        dtype, layout = "uint8", Layout((end - first,))
    piece = Piece.of(layout, 1, 0, file, start + first)
    return Stored(name, dtype, layout, 1, (piece,), encoding=encoding)


def _from_torch(config: dict[str, Any], origins: set[str | None]) -> bool | None:
    if origins == {"pt"}:
        return True
    if origins <= {"np", "pd", "paddle"}:
        return False
    if "paddlenlp_version" in config and "paddleformers_version" not in config:
        return False
    is_torchs = {"transformers_version", "paddleformers_version"} & set(config)
    return True if origins <= {"pt", None} and is_torchs else None


def parts_of(name: str) -> list[str]:
    """The separate tensors that a fused one is made of, if its name is a known one."""
    *path, layer, leaf = ["", *name.split(".")]
    return [".".join([*path[1:], part, leaf]) for part in FUSED.get(layer, ())]


def misfit(what: str, parts: Sequence[Stored]) -> CheckpointError:
    found = ", ".join(f"{p.name} is {p.dtype} {list(p.layout.shape)}" for p in parts)
    return CheckpointError(f"{what} do not fit together: {found}.")


def fuse(name: str, parts: Sequence[Stored], axis: int) -> Stored:
    """Whole tensors, seen as the pieces of one that joins them along `axis`."""
    shapes = [part.layout.shape for part in parts]
    rests = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(rests) > 1 or len({part.dtype for part in parts}) > 1 or axis >= len(shapes[0]):
        raise misfit(f"The parts of {name}", parts)
    sizes = tuple(shape[axis] for shape in shapes)
    spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
    pieces = tuple(
        Piece(0, part.layout.shape, (span,), part.pieces[0].file, part.pieces[0].offset)
        for part, span in zip(parts, spans, strict=True)
    )
    layout = Layout((*shapes[0][:axis], sum(sizes), *shapes[0][axis + 1 :]), axis, sizes)
    return Stored(name, parts[0].dtype, layout, 1, pieces)
