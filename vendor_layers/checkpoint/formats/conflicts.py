"""A folder may hold several sets of weights. Nobody may get the earlier one unawares.

Copying a folder changes its files' times, so a time alone never chooses between two safetensors
sets. A pickle is the exception: published folders hold the same weights in that form too, so it
counts only if it is newer.
"""

from __future__ import annotations

import os
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32

from vendor_layers.checkpoint.formats import links, pickles
from vendor_layers.checkpoint.formats.dtypes import FLOATS, convert, of_paddle_array, raw
from vendor_layers.checkpoint.formats.files import inside, os_errors, read_json, sync
from vendor_layers.checkpoint.formats.huggingface import folder as huggingface
from vendor_layers.checkpoint.formats.naming import is_computed
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.formats.reader import CHUNK, Reader
from vendor_layers.checkpoint.formats.stored import Contents, Stored
from vendor_layers.checkpoint.formats.weight_sets import SUPERSEDED
from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import CheckpointError

_TORCH = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_PADDLE = ("model_state.pdparams", "model_state.pdparams.index.json", "model_state.tp00.pdparams")
_PICKLES = (*_TORCH, *_PADDLE)


def sets_in(folder: Path, own: Collection[str] = ()) -> dict[str, list[str]]:
    """The files of each set that is not made of `own`, by the file that a loader looks for."""
    entries = [huggingface.SINGLE, huggingface.INDEX, *_PICKLES]
    with suppress(CheckpointError):  # there is no configuration, or it names no file
        named = read_json(folder / huggingface.CONFIG).get(huggingface.NAMED_WEIGHTS)
        entries.append(inside(folder / huggingface.CONFIG, named, links_may_leave=True))
    found = {entry: _files_of(folder, entry) for entry in entries if (folder / entry).is_file()}
    return {entry: files for entry, files in found.items() if not set(files) <= set(own)}


def _files_of(folder: Path, entry: str) -> list[str]:
    """None for an index whose shards have gone, which transformers leaves when it saves again."""
    if not entry.endswith(huggingface.INDEX_ENDING):
        return [entry]
    try:
        _, shards = huggingface.read_index(folder / entry)
    except CheckpointError:
        return [entry]
    return [name for name in shards if (folder / name).exists()]


def clash(contents: Contents) -> str | None:
    """Why the set that `contents` describes may not be the folder's latest."""
    folder, chosen = contents.folder, contents.entry
    if chosen is None:
        return None
    own = {chosen, *contents.files, *(p.file for s in _model(contents) for p in s.pieces)}
    with os_errors(f"read {folder}"):
        for entry, files in sets_in(folder, own).items():
            if _may_be_later(contents, chosen, entry) and not _is_same(contents, entry, files):
                return (
                    f"{folder} holds two sets of weights, that of {chosen} and that of {entry}, "
                    "and they are not known to be equal. Move the one that is out of date to "
                    "another folder."
                )
    return None


def require_one_set(contents: Contents) -> None:
    if message := clash(contents):
        raise CheckpointError(message)


def _may_be_later(contents: Contents, chosen: str, entry: str) -> bool:
    ours, theirs = contents.folder / chosen, contents.folder / entry
    if links.is_cached(ours) and links.is_cached(theirs):  # both belong to one commit
        return False
    if contents.earlier_sets is not None and (
        entry not in contents.earlier_sets or os.path.lexists(f"{theirs}{SUPERSEDED}")
    ):
        return True
    if chosen in (huggingface.SINGLE, huggingface.INDEX) and entry not in _PICKLES:
        return True
    return theirs.stat().st_mtime_ns > ours.stat().st_mtime_ns


def _model(contents: Contents) -> list[Stored]:
    return [s for s in contents.tensors["model"].values() if not is_computed(s.name)]


def _arrays(contents: Contents) -> Iterator[tuple[str, str, np.ndarray]]:
    if contents.entry in _PADDLE:
        yield from _pickled(contents.folder, [contents.entry])
        return
    for stored in _model(contents):
        whole = Reader(contents).read(stored, Shard(Layout(stored.layout.shape)))
        yield stored.name, stored.dtype, whole


def _pickled(folder: Path, files: Iterable[str]) -> Iterator[tuple[str, str, np.ndarray]]:
    for file in files:
        for name, value in pickles.load(folder / file).items():
            if (array := pickles.array_of(value)) is not None and not is_computed(name):
                yield name, of_paddle_array(array), array


def _is_same(contents: Contents, entry: str, files: list[str]) -> bool:
    """Pickles name their tensors otherwise, and may hold a tied one twice."""
    folder = contents.folder
    try:
        if entry in _TORCH:  # a zip archive, which lists the checksum of each tensor's bytes
            listed: Counter[int] = Counter()
            for file in files:
                with zipfile.ZipFile(folder / file) as archive:
                    listed.update(member.CRC for member in archive.infolist())
            return Counter(crc32(raw(array)) for *_, array in _arrays(contents)) <= listed
        if entry in _PADDLE:
            sets = _arrays(contents), _pickled(folder, files)
            ours, theirs = (Counter(_unordered_sums(*t[1:]) for t in found) for found in sets)
            return bool(theirs) and (ours <= theirs or theirs <= ours)
        sets = _arrays(contents), _arrays(huggingface.read(folder / entry))
        first, second = ({name: crc32(raw(array)) for name, _, array in found} for found in sets)
        return first == second
    except (CheckpointError, zipfile.BadZipFile):  # so nothing shows that they are equal
        return False


def _unordered_sums(dtype: str, array: np.ndarray) -> tuple[int, ...]:
    """A checksum that transposing and widening leave as it is, since PaddleNLP does both."""
    flat, sums = array.ravel("K"), np.zeros(2, np.uint64)
    for start in range(0, flat.size, CHUNK):
        part = flat[start : start + CHUNK]
        values = convert(part, dtype, "float32") if dtype in FLOATS else part.astype(np.float32)
        bits = values.view(np.uint32).astype(np.uint64)
        sums += np.array([bits.sum(), (bits * bits).sum()])
    return flat.size, *sums.tolist()


def set_aside(folder: Path, sets: dict[str, list[str]]) -> list[str]:
    """Rename the sets that transformers would load in place of a later save, and return them."""
    entries = [entry for entry in sets if entry not in _PADDLE]
    for name in dict.fromkeys([*entries, *(file for entry in entries for file in sets[entry])]):
        target = folder / (name + SUPERSEDED)
        while os.path.lexists(target):
            target = target.with_name(target.name + SUPERSEDED)
        if name != manifest.NAME:
            (folder / name).rename(target)
    if entries:
        sync(folder)
    return entries
