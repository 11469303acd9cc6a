"""Reads planned byte ranges, and checks them against their checksums.

A rank that needs only part of a piece cannot check it alone. But CRC-32 is linear: the checksum of
a piece is the XOR of its runs' checksums, each shifted by the number of bytes that follow the run.
So ranks pool those shares, and none has to read a byte that it does not need.
"""

from __future__ import annotations

import functools
import math
import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from vendor_layers.checkpoint.formats.copies import one_for_all
from vendor_layers.checkpoint.formats.dtypes import STORAGE, convert, raw
from vendor_layers.checkpoint.formats.read_plan import Copy, plan
from vendor_layers.checkpoint.formats.stored import Contents, Piece, Stored
from vendor_layers.core.layout import Shard
from vendor_layers.errors import CheckpointError

CHUNK = 1 << 20  # small enough to be checksummed while it is still in the cache
_RESTORE = "Restore it from a copy, or use an earlier checkpoint."
# By piece: where each block that was read starts, its size, and its share of the checksum.
Shares = dict[str, list[tuple[int, int, int]]]


def _key(piece: Piece) -> str:
    return f"{piece.file}@{piece.offset}"


class Reader:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.shares: Shares = defaultdict(list)
        self._partly_read: dict[Piece, Stored] = {}

    @contextmanager
    def _open(self, name: str) -> Iterator[int]:
        path = self.contents.folder / name
        try:
            # Not blocking, in case the name is that of a pipe.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                yield descriptor
            finally:
                os.close(descriptor)
        except FileNotFoundError as error:
            raise CheckpointError(f"{path} is missing. {_RESTORE}") from error
        except EOFError as error:
            raise CheckpointError(f"{path} is truncated. {_RESTORE}") from error
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error

    def check_file(self, name: str) -> memoryview:
        """Check that a file is there, with the size and the header on record. Returns that."""
        expected, path = self.contents.files[name], self.contents.folder / name
        with self._open(name) as descriptor:
            size = os.fstat(descriptor).st_size
            if size != expected.size:
                how = "is truncated" if size < expected.size else "has been altered"
                raise CheckpointError(
                    f"{path} {how}: it has {size} bytes, not {expected.size}. {_RESTORE}"
                )
            header = memoryview(bytearray(expected.header_size))
            _fill(descriptor, header, 0)
        if crc32(header) != expected.header_crc32:
            raise CheckpointError(f"{path} has been altered: its header differs. {_RESTORE}")
        return header

    def check_files(self, *sections: str) -> None:
        for name, file in self.contents.files.items():
            if file.section in sections:
                self.check_file(name)

    def read_piece(self, stored: Stored, piece: Piece, into: memoryview | None = None) -> None:
        """Check a whole piece, and keep its bytes if there is somewhere to put them."""
        if piece.mean_of and into is not None:
            terms = np.empty((len(piece.mean_of), *piece.shape), STORAGE[stored.dtype])
            for number, term in enumerate(piece.mean_of):
                self.read_piece(stored, term, raw(terms[number : number + 1]))
            mean = convert(terms, stored.dtype, "float64").mean(0, keepdims=True)
            into[:] = raw(convert(mean, "float64", stored.dtype))
            return
        if piece.segments:
            for segment in piece.segments:
                size = stored.size_of(segment)
                self.read_piece(stored, segment, None if into is None else into[:size])
                into = None if into is None else into[size:]
            return
        size, checksum = stored.size_of(piece), 0
        scratch = memoryview(bytearray(min(size, CHUNK) if into is None else 0))
        with self._open(piece.file) as descriptor:
            for start in range(0, size, CHUNK):
                chunk = scratch[: size - start] if into is None else into[start : start + CHUNK]
                _fill(descriptor, chunk, piece.offset + start)
                checksum = crc32(chunk, checksum)
        if piece.crc32 not in (None, checksum):
            raise CheckpointError(
                f"{self.contents.folder / piece.file} has been altered: {stored.name} fails its "
                f"checksum. {_RESTORE}"
            )

    def read(self, stored: Stored, wanted: Shard) -> np.ndarray:
        """A shard. It is not checked in full until `settle`."""
        stored = one_for_all(self.contents, stored)
        out = np.empty(wanted.shape, STORAGE[stored.dtype])
        by_piece: dict[Piece, list[Copy]] = defaultdict(list)
        for copy in plan(stored, wanted):
            by_piece[copy.piece].append(copy)
        for piece, copies in by_piece.items():
            needed = sum(math.prod(copy.shape) for copy in copies)
            if needed < math.prod(piece.shape) and not (piece.segments or piece.mean_of):
                for copy in copies:
                    out[copy.target] = self._read_block(stored, copy)
            elif piece.shape == out.shape and all(c.source == c.target for c in copies):
                self.read_piece(stored, piece, raw(out))
            else:
                whole = np.empty(piece.shape, out.dtype)
                self.read_piece(stored, piece, raw(whole))
                for copy in copies:
                    out[copy.target] = whole[copy.source]
        return out

    def _read_block(self, stored: Stored, copy: Copy) -> np.ndarray:
        piece, block = copy.piece, np.empty(copy.shape, STORAGE[stored.dtype])
        starts, length = copy.byte_ranges(stored.itemsize)
        view, share, previous = raw(block), 0, starts[0]
        with self._open(piece.file) as descriptor:
            for index, start in enumerate(starts):
                run = view[index * length : (index + 1) * length]
                _fill(descriptor, run, piece.offset + start)
                share, previous = join_checksums(share, crc32(run), start - previous), start
        if piece.crc32 is not None:
            share = join_checksums(share, 0, stored.size_of(piece) - previous - length)
            self.shares[_key(piece)].append((starts[0], block.nbytes, share))
            self._partly_read[piece] = stored
        return block

    def settle(self, everyones: Iterable[Shares]) -> None:
        """Check the pieces that were read in part, given the `shares` of every rank."""
        pooled: dict[str, set[Sequence[int]]] = defaultdict(set)
        for shares in everyones:
            for key, blocks in shares.items():
                pooled[key].update(map(tuple, blocks))  # replicas count once
        for piece, stored in self._partly_read.items():
            _, sizes, checksums = zip(*pooled[_key(piece)], strict=True)
            total = functools.reduce(operator.xor, checksums)
            if (sum(sizes), total) != (stored.size_of(piece), piece.crc32):
                self.read_piece(stored, piece)  # damaged, or no rank needed the rest of it


def join_checksums(first: int, second: int, distance: int) -> int:
    while distance >= 1 << 31:  # the binding takes a 32-bit length on some platforms
        first, distance = crc32_combine(first, 0, 1 << 30), distance - (1 << 30)
    return crc32_combine(first, second, distance)


def _fill(descriptor: int, view: memoryview, offset: int) -> None:
    while view:
        count = os.preadv(descriptor, [view], offset)
        if not count:
            raise EOFError
        view, offset = view[count:], offset + count
