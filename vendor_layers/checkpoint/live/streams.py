"""A checkpoint's random streams and `extra`, on the mesh that loads it.

A value that was alike along an axis serves any size of that axis. One that differed along it
serves only the same size. A stream that cannot go on gets a seed that is made from the saved one,
so that the run does not draw again what it drew at its start.
"""

from __future__ import annotations

import functools
import hashlib
import json
import random as python_random
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vendor_layers.checkpoint.formats import copies
from vendor_layers.checkpoint.formats.copies import Place
from vendor_layers.checkpoint.formats.native import rank_files
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.errors import CheckpointError
from vendor_layers.mesh import random
from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, PIPELINE, TENSOR, current_mesh
from vendor_layers.paddle_internals.random import seeded_state

EXTRA = "extra"
_PYTHON, _NUMPY, _HOST = "Python", "NumPy", "Paddle CPU"
Ranks = Sequence[tuple[Place, Mapping[str, int]]]


def digests(values: Mapping[str, Any]) -> dict[str, int]:
    return {name: zlib.crc32(json.dumps(value).encode()) for name, value in values.items()}


def seeds() -> dict[str, int]:
    """What tells whether the ranks have seeded a stream alike. Only Paddle's keep their seed."""
    found = random.exported_streams()
    return digests({n: s if n in (_PYTHON, _NUMPY) else s["seed"] for n, s in found.items()})


def varying_axes(ranks: Ranks) -> dict[str, list[str]]:
    """From each rank's place and digests: the axes along which each value differs."""
    names = dict.fromkeys(name for _, found in ranks for name in found)
    return {name: _axes_of(name, ranks) for name in names}


def _axes_of(name: str, ranks: Ranks) -> list[str]:
    def differs(axis: str) -> bool:
        lines: dict[tuple[int, ...], int | None] = {}
        for place, found in ranks:
            line = tuple(index for other, index in place.items() if other != axis)
            if lines.setdefault(line, found.get(name)) != found.get(name):
                return True
        return False

    return [axis for axis in (ranks[0][0] if ranks else ()) if differs(axis)]


def _new_stream(name: str, *entropy: Any) -> Any:
    """In the form of `random.exported_streams`."""
    digest = hashlib.sha256(json.dumps([name, *entropy]).encode()).digest()
    seed = int.from_bytes(digest[:4], "little") >> 1
    if name == _PYTHON:
        return python_random.Random(seed).getstate()
    if name == _NUMPY:
        kind = getattr(np.random, np.random.get_state(legacy=False)["bit_generator"])
        return np.random.RandomState(kind(seed)).get_state(legacy=False)
    return seeded_state(seed)


class Resumption:
    """`notes` says what cannot go on exactly."""

    def __init__(self, coordinator: Coordinator, reader: Reader) -> None:
        self._coordinator, self._reader = coordinator, reader
        self._saved = reader.contents.job or {"axes": {}, "varies": {}}
        self._read = functools.cache(functools.partial(rank_files.read, reader))
        self.notes: list[str] = []

    def _resized(self, axes: Sequence[str]) -> str:
        then, now = self._saved["axes"], self._coordinator.axes
        sizes = ((axis, then.get(axis, 1), now.get(axis, 1)) for axis in dict.fromkeys(axes))
        return " and ".join(f"{axis} {old} is now {new}" for axis, old, new in sizes if old != new)

    def _file(self, axes: Sequence[str]) -> dict[str, Any]:
        """Of the first rank that had this one's place along these axes."""
        for rank in self._saved["ranks"]:
            if all(rank["place"].get(a, 0) == self._coordinator.place.get(a, 0) for a in axes):
                return self._read(rank["file"])
        raise CheckpointError(f"{self._reader.contents.folder} lacks the state of this rank.")

    def extra(self, must_be_own: bool) -> Any:
        if self._reader.contents.job is None:
            return None
        axes = self._saved["varies"].get(EXTRA, [])
        if lost := [axis for axis in axes if self._resized([axis])]:
            if must_be_own:
                raise copies.refusal(self._reader.contents.folder, EXTRA, lost, is_tensor=False)
            self.notes.append(f"extra differed between ranks, and {self._resized(axes)}")
        return self._file([axis for axis in axes if axis not in lost])[EXTRA]

    def streams(self, ranks: Ranks, device: str) -> tuple[dict[str, Any], list[str]]:
        """From each rank's place and `seeds`: this rank's streams, and why any is a new one."""
        saved, mine = self._saved["varies"], ranks[self._coordinator.rank][1]
        found, causes = {}, []
        for name in dict.fromkeys(name for name in (*saved, *mine) if name != EXTRA):
            if name not in saved and saved and random.is_named(name):  # it has drawn nothing yet
                continue
            if device == "cpu" and random.is_the_devices(name) and not random.is_named(name):
                continue
            then, now = saved.get(name, []), self._now_apart(name, ranks)
            if not (cause := self._obstacle(name, now, device)):
                if name in (streams := self._file(then)["streams"]):
                    found[name] = streams[name]
                continue
            causes.append(f"the {name} stream: {cause}")
            is_optional = random.is_named(name) and name != random.RANK_STREAM_KEY
            if is_optional and any(name in seeds for _, seeds in ranks):
                if name not in mine:  # the job has given it only to other ranks
                    continue
                then = []
            place = {axis: self._coordinator.place.get(axis, 0) for axis in sorted({*then, *now})}
            found[name] = _new_stream(name, self._progress(name), place)
        return found, causes

    def _obstacle(self, name: str, now: list[str], device: str) -> str:
        """Why the stream cannot go on where it was, if it cannot."""
        if (then := self._saved["varies"].get(name)) is None:
            return "it holds none"
        if resized := self._resized([*then, *now]):
            return resized
        if random.is_the_devices(name) and device != self._saved["device"]:
            return f"it is that of a {self._saved['device']}"
        # Unseeded ranks differ by chance, which is no reason to depart from the saved run.
        is_seeded = current_mesh().seed is not None
        parted = [a for a in (*BATCH_AXES, CONTEXT) if is_seeded and a in now and a not in then]
        return (
            f"it was alike on the {parted[0]} ranks, which are now seeded apart" if parted else ""
        )

    def _now_apart(self, name: str, ranks: Ranks) -> list[str]:
        """The axes along which this job means the stream to differ."""
        axes = _axes_of(name, [rank for rank in ranks if name in rank[1]])
        if name in (_PYTHON, _NUMPY):  # they differ everywhere until they are seeded
            return [axis for axis in axes if self._saved["axes"].get(axis, 1) == 1]
        return axes + [TENSOR, PIPELINE] * (name == random.RANK_STREAM_KEY)

    def _progress(self, name: str) -> Any:
        """Something that is alike on all ranks, and changes as a run goes on."""
        contents = self._reader.contents
        if name in self._saved["varies"]:
            return self._file([])["streams"].get(name)
        return [piece.crc32 for _, stored in contents for piece in stored.pieces[:1]]
