"""Which of a checkpoint's random streams and `extra` have a meaning on the mesh that loads it.

A value that was alike along an axis serves any size of that axis. One that differed along it
serves only the same size.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from vendor_layers.checkpoint.formats import rank_files
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.live.job import Job
from vendor_layers.errors import CheckpointError
from vendor_layers.mesh import random
from vendor_layers.mesh.axes import PIPELINE, TENSOR

EXTRA = "extra"
Place = Mapping[str, int]


def digests(values: Mapping[str, Any]) -> dict[str, int]:
    return {name: zlib.crc32(json.dumps(value).encode()) for name, value in values.items()}


def varying_axes(ranks: Sequence[tuple[Place, Mapping[str, int]]]) -> dict[str, list[str]]:
    """From each rank's place and digests: the axes along which each value differs."""

    def differs(name: str, axis: str) -> bool:
        lines: dict[tuple[int, ...], int | None] = {}
        for place, found in ranks:
            line = tuple(index for other, index in place.items() if other != axis)
            if lines.setdefault(line, found.get(name)) != found.get(name):
                return True
        return False

    names = dict.fromkeys(name for _, found in ranks for name in found)
    return {name: [axis for axis in ranks[0][0] if differs(name, axis)] for name in names}


class Resumption:
    """`notes` says what could not be carried over."""

    def __init__(self, job: Job, reader: Reader, saved: dict[str, Any]) -> None:
        self._job, self._reader, self._saved = job, reader, saved
        self._files: dict[str, dict[str, Any]] = {}
        self.notes: list[str] = []

    def _resized(self, axes: Sequence[str]) -> str:
        then, now = self._saved["axes"], self._job.axes
        sizes = ((axis, then.get(axis, 1), now.get(axis, 1)) for axis in dict.fromkeys(axes))
        return " and ".join(f"{axis} {old} is now {new}" for axis, old, new in sizes if old != new)

    def _file(self, axes: Sequence[str]) -> dict[str, Any]:
        """Of the first rank that had this one's place along these axes."""
        for rank in self._saved["ranks"]:
            if all(rank["place"].get(axis, 0) == self._job.place.get(axis, 0) for axis in axes):
                if rank["file"] not in self._files:
                    self._files[rank["file"]] = rank_files.read(self._reader, rank["file"])
                return self._files[rank["file"]]
        raise CheckpointError(f"{self._reader.contents.folder} lacks the state of this rank.")

    def extra(self) -> Any:
        axes = self._saved["varies"].get(EXTRA, [])
        if resized := self._resized(axes):
            self.notes.append(f"extra differed between ranks, and {resized}: all get the first's")
        return self._file([] if resized else axes)[EXTRA]

    def streams(self, varies_now: Mapping[str, Sequence[str]], device: str) -> dict[str, Any]:
        found = {}
        for name, axes in self._saved["varies"].items():
            if name == EXTRA:
                continue
            # An axis of one rank could not show that a stream is meant to differ along it.
            meant = [a for a in varies_now.get(name, ()) if a != TENSOR or random.is_named(name)]
            meant += [TENSOR, PIPELINE] if name == random.RANK_STREAM_KEY else []
            unseen = [axis for axis in meant if self._saved["axes"].get(axis, 1) == 1]
            if resized := self._resized([*axes, *unseen]):
                self.notes.append(f"the {name} stream, which differs between ranks: {resized}")
            elif random.is_the_devices(name) and device != self._saved["device"]:
                self.notes.append(f"the {name} stream: it is that of a {self._saved['device']}")
            elif name in (streams := self._file(axes)["streams"]):
                found[name] = streams[name]
        return found
