"""Safetensors files by byte offset. The library has no partial reads and no streamed writes."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from zlib_ng.zlib_ng import crc32

from vendor_layers.checkpoint.formats.dtypes import CODES, STORAGE
from vendor_layers.checkpoint.formats.files import os_errors
from vendor_layers.checkpoint.formats.stored import File
from vendor_layers.errors import CheckpointError

_FLUSH_BYTES = 16 << 20


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """A valid file's header, and the offset at which its data begin."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Download or copy it again.")
    with os_errors(f"read {path}"), path.open("rb", buffering=0) as file:
        try:
            with safe_open(path, "numpy"):
                length = int.from_bytes(file.read(8), "little")
                return json.loads(file.read(length)), 8 + length
        except SafetensorError as error:
            raise CheckpointError(
                f"{path} is truncated or is not a safetensors file ({error}). "
                "Download or copy it again."
            ) from error


class Writer:
    """A new file whose tensors, given as (name, dtype, shape), are then written in any order.

    Args:
        headings: By name, the header's `dtype` and `shape` for a tensor that is given as bytes.
    """

    def __init__(
        self,
        path: Path,
        section: str,
        tensors: Iterable[tuple[str, str, tuple[int, ...]]],
        metadata: dict[str, str] | None = None,
        headings: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        header: dict[str, Any] = {"__metadata__": metadata or {"format": "np"}}
        starts, end = {}, 0
        # Widest first, so that every tensor is aligned.
        for name, dtype, shape in sorted(tensors, key=lambda t: -STORAGE[t[1]].itemsize):
            starts[name], end = end, end + math.prod(shape) * STORAGE[dtype].itemsize
            offsets = [starts[name], end]
            header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": offsets}
            header[name] |= (headings or {}).get(name, {})
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self._offsets = {name: len(self._header) + start for name, start in starts.items()}
        self._path = path
        self.record = File(section, len(self._header) + end, len(self._header), crc32(self._header))

    def __enter__(self) -> Writer:
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self._put(memoryview(self._header), 0)
                os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)

    def write(self, name: str, chunks: Iterable[memoryview]) -> tuple[int, int]:
        """Write a tensor's bytes. Returns their offset in the file and their checksum."""
        offset = flushed = position = self._offsets[name]
        checksum = 0
        for chunk in chunks:
            checksum = crc32(chunk, checksum)
            self._put(chunk, position)
            position += len(chunk)
            if position - flushed >= _FLUSH_BYTES:
                self._start_flush(flushed, position)
                flushed = position
        if position - flushed >= _FLUSH_BYTES // 16:
            self._start_flush(flushed, position)
        return offset, checksum

    def _start_flush(self, start: int, stop: int) -> None:
        """Have the disk work while we do, instead of only at the final fsync."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)

    def _put(self, view: memoryview, offset: int) -> None:
        while view:
            count = os.pwrite(self._descriptor, view, offset)
            view, offset = view[count:], offset + count
