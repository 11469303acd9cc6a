"""Records the C kernels' calls with their raw arguments, and makes them again.

Paddle's own operators cannot be seen from here. What they make is memory that no recorded call has
written, and what they change no longer holds what such a call left. Both are refused.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from paddle import Tensor

from vendor_layers.backend import Recording, Refusal
from vendor_layers.backends.cpu import memory
from vendor_layers.backends.cpu.functions import address, integers
from vendor_layers.backends.cpu.libraries import SIGNATURES, Kernels, OneDnn
from vendor_layers.backends.cpu.program import Program
from vendor_layers.paddle_internals.storage import memory_span

_REMEDY = "Move it out of the replayed function, or use vendor_layers' layers and operations."
_FOREIGN = Refusal(
    "a tensor comes from one of Paddle's operators or from outside the model", _REMEDY
)
_CHANGED = Refusal("one of Paddle's operators changes a tensor in place", _REMEDY)
_MANY_ROWS = Refusal(
    "a matmul has too many rows for the kernels that are recorded", "Decode fewer."
)
_GROWING = Refusal("only attention without a mask can read a cache, and only whole", _REMEDY)
_KEYS, _STRIDES = 2, {1: 12, 2: 15}  # in `struct geometry`: keys; the strides of key and value
_CAPACITY = 8  # in the geometry of `append`


@dataclass
class _Cache:
    """Its first tokens after the recorded call, and the cells that depend on it."""

    filled: list[int]
    steps: int
    places: list[int] = field(default_factory=list)
    batch_strides: list[int] = field(default_factory=list)
    capacity: int = 0


def _extent(x: Tensor) -> tuple[int, int]:
    x = x if x.is_contiguous() else memory_span(x)
    return x.data_ptr(), math.prod(x.shape) * x.element_size()


class KernelRecording(Recording):
    def __init__(self, kernels: Kernels, onednn: OneDnn, lasting: Sequence[Tensor]) -> None:
        self._kernels, self._onednn = kernels, onednn
        self._lasting = [(x, x.inplace_version) for x in lasting]
        self._extents = sorted(map(_extent, lasting))
        self._made: list[Tensor] = []
        self._admitted = 0
        self._contents: dict[tuple[int, int], bytes] = {}
        self._program = Program(kernels)
        self._caches: dict[int, _Cache] = {}
        self._lengths: list[tuple[int, int, int]] = []  # a cell, its cache's number, what to add
        self._refusal: Refusal | None = None
        self._thread = threading.get_ident()

    @contextmanager
    def watching(self) -> Iterator[None]:
        originals = {name: getattr(self._kernels, name) for name in SIGNATURES}
        gemms = {name: gemm for name, gemm in vars(self._onednn).items() if gemm is not None}
        token = memory.made.set(self._made)
        for name, function in originals.items():
            setattr(self._kernels, name, functools.partial(self._call, name, function))
        for name, gemm in gemms.items():  # else the next kernel would pass for its result's writer
            setattr(self._onednn, name, functools.partial(self._unrecorded, gemm))
        try:
            yield
        finally:
            vars(self._kernels).update(originals)
            vars(self._onednn).update(gemms)
            memory.made.reset(token)

    def _refuse(self, refusal: Refusal) -> None:
        self._refusal = self._refusal or refusal

    def _unrecorded(self, function: Callable[..., int], *arguments: Any) -> int:
        if threading.get_ident() == self._thread:
            self._refuse(_MANY_ROWS)
        return function(*arguments)

    def _extent_at(self, place: int) -> tuple[int, int] | None:
        index = bisect.bisect(self._extents, (place, math.inf))
        found = self._extents[index - 1] if index else (0, 0)
        return found if place < sum(found) else None

    def _require_known(self, place: int) -> None:
        if (extent := self._extent_at(place)) is None:
            self._refuse(_GROWING if place in self._caches else _FOREIGN)
        elif extent in self._contents and self._contents[extent] != ctypes.string_at(*extent):
            self._refuse(_CHANGED)

    def _admit(self, places: Sequence[int]) -> list[tuple[int, int]]:
        """Of the memory that has been made since the last call, that which this one writes."""
        fresh = [_extent(x) for x in self._made[self._admitted :] if x.data_ptr() in places]
        self._admitted = len(self._made)
        for extent in fresh:
            bisect.insort(self._extents, extent)
        return fresh

    def _remember(self, extents: Sequence[tuple[int, int]]) -> None:
        self._contents |= {extent: ctypes.string_at(*extent) for extent in extents}

    def _call(self, name: str, function: Any, *arguments: Any) -> None:
        if threading.get_ident() != self._thread or self._refusal:
            function(*arguments)
            return
        pairs = zip(SIGNATURES[name], arguments, strict=True)
        pointers = [(kind, at) for kind, at in pairs if kind in "op" and isinstance(at, int)]
        places = [at for _, at in pointers]
        written = self._admit([at for kind, at in pointers if kind == "o"])
        cells = self._program.add(function, arguments)
        if name == "append":
            cache = self._caches[places.pop()]
            cache.places.append(cells[1])
            cache.capacity = cells[2] + _CAPACITY
            self._lengths.append((cells[3], len(self._caches) - 1, 0))
        elif name == "attention_forward" and self._follows_caches(arguments, cells):
            del places[1:3]
        for place in places:
            self._require_known(place)
        function(*arguments)
        self._remember(written)

    def _follows_caches(self, arguments: Sequence[Any], cells: list[int]) -> bool:
        """If this attention reads all of two caches, it does so at each replay."""
        if arguments[3] is not None or not set(arguments[1:3]) <= self._caches.keys():
            return False
        number, of_values = map(list(self._caches).index, arguments[1:3])
        if number // 2 != of_values // 2:  # keys and values of two layers could differ in length
            return False
        geometry, caches = memoryview(arguments[6]).cast("q"), {}
        for argument, at in _STRIDES.items():
            caches[argument] = cache = self._caches[arguments[argument]]
            batch, tokens, heads, width = cache.filled
            if (geometry[0], geometry[_KEYS], geometry[at + 1]) != (batch, tokens, heads * width):
                return False
        for argument, cache in caches.items():
            cache.places.append(cells[argument])
            cache.batch_strides.append(cells[6] + _STRIDES[argument])
        self._lengths.append((cells[6] + _KEYS, number, caches[1].steps))
        return True

    def add(self, a: Tensor, b: Tensor) -> Tensor | None:
        rows, row = a.shape[: a.ndim - b.ndim], a.shape[a.ndim - b.ndim :]
        is_plain = row == b.shape and 0 not in a.shape and a.is_contiguous() and b.is_contiguous()
        if not is_plain or memory.refuse_unless_float32(a, b):
            return None
        out = memory.empty(a.shape)
        self._kernels.add(*map(address, (a, b, out)), math.prod(rows), math.prod(row))
        return out

    def append(self, cache: Tensor, x: Tensor, length: int) -> bool:
        refusal = memory.refuse_unless_float32(cache, x)
        if refusal or cache.data_ptr() in self._caches:
            self._refuse(refusal or _GROWING)
            return False
        batch, steps, heads, width = x.shape
        self._caches[cache.data_ptr()] = _Cache([batch, length + steps, heads, width], steps)
        geometry = integers([*x.shape, *x.get_strides(), cache.shape[1]])
        self._kernels.append(x.data_ptr(), cache.data_ptr(), geometry, length)
        return True

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self._require_known(x.data_ptr())
        x = x.detach()
        out = function(x).detach()
        if not out.is_contiguous() or not x.is_contiguous():
            self._refuse(_FOREIGN)
            return out
        extents = [extent for t in (x, out) if (extent := self._extent_at(t.data_ptr()))]
        if self._extent_at(out.data_ptr()) is None:
            bisect.insort(self._extents, _extent(out))
        self._remember([*(e for e in extents if e in self._contents), _extent(out)])
        place, size = _extent(out)

        def again() -> None:
            result = function(x)
            if result.data_ptr() != out.data_ptr():
                ctypes.memmove(place, result.data_ptr(), size)

        self._program.add_python(again)
        return out

    def finish(self, outputs: Sequence[Tensor]) -> Refusal | None:
        for place in [x.data_ptr() for x in outputs] + [start for start, _ in self._contents]:
            self._require_known(place)
        self._contents.clear()
        # An operator that has changed nothing this time, such as a clip, may do so the next.
        watched = [*self._lasting, *((x, 0) for x in self._made)]
        if any(x.inplace_version > version for x, version in watched):
            self._refuse(_CHANGED)
        self._lasting.clear()  # or a model that drops its weights would not free them
        self._program.finish()
        self._length_cells = np.array(self._lengths, np.int64).reshape(-1, 3).T
        return self._refusal

    def move(self, caches: Sequence[Tensor]) -> None:
        cells = self._program.cells
        for cache, block in zip(self._caches.values(), caches, strict=True):
            cells[cache.places], cells[cache.capacity] = block.data_ptr(), block.shape[1]
            cells[cache.batch_strides] = math.prod(block.shape[1:])

    def replay(self, lengths: Sequence[int]) -> None:
        cells, caches, steps = self._length_cells
        self._program.cells[cells] = np.array(lengths, np.int64)[caches] + steps
        self._program.run()
