"""Records the C kernels' calls with their raw arguments, and makes them again.

Paddle's own operators cannot be seen from here. What they make is memory that no recorded call has
written, and what they change no longer holds what such a call left. Both are refused.
"""

from __future__ import annotations

import bisect
import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from paddle import Tensor

from vendor_layers.backend import Recording, Refusal
from vendor_layers.backends.cpu import memory
from vendor_layers.backends.cpu.functions import address, integers
from vendor_layers.backends.cpu.libraries import SIGNATURES, Kernels, listener
from vendor_layers.backends.cpu.program import Program

_REMEDY = "Move it out of the replayed function, or use vendor_layers' layers and operations."
_FOREIGN = Refusal(
    "a tensor comes from one of Paddle's operators or from outside the model", _REMEDY
)
_CHANGED = Refusal("one of Paddle's operators changes a tensor in place", _REMEDY)
_MANY_ROWS = Refusal(
    "a matmul has too many rows for the kernels that are recorded", "Decode fewer."
)
_GROWING = Refusal("only attention without a mask can read a cache, and only whole", _REMEDY)
_OVERLAP = Refusal("an argument shares memory with another, or with a weight", "Pass a clone.")
_USES_ARGUMENT = Refusal("the function all-reduces an argument, or returns a view of one", _REMEDY)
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
    """The lowest address of its elements, and the bytes from there to the end of the highest."""
    reaches = [(size - 1) * stride for size, stride in zip(x.shape, x.get_strides(), strict=True)]
    before = sum(reach for reach in reaches if reach < 0)
    return x.data_ptr() + before * x.element_size(), (sum(map(abs, reaches)) + 1) * x.element_size()


class KernelRecording(Recording):
    def __init__(self, kernels: Kernels, lasting: Sequence[Tensor]) -> None:
        self._kernels = kernels
        self._lasting = [(x, x.inplace_version) for x in lasting]
        self._extents = sorted(map(_extent, lasting))
        self._arguments: dict[tuple[int, int], tuple[int, int]] = {}  # by extent: number, address
        self._offsets: list[tuple[int, int, int]] = []  # a cell, its argument's number, what to add
        self._made: list[Tensor] = []
        self._admitted = 0
        self._contents: dict[tuple[int, int], bytes] = {}
        self._program = Program(kernels)
        self._caches: dict[int, _Cache] = {}
        self._lengths: list[tuple[int, int, int]] = []  # a cell, its cache's number, what to add
        self._refusal: Refusal | None = None

    @contextmanager
    def watching(self, arguments: Sequence[Tensor]) -> Iterator[None]:
        self._lasting += [(x, x.inplace_version) for x in arguments]
        for number, x in enumerate(arguments):
            if 0 not in x.shape:
                start, size = extent = _extent(x)
                if any(start < sum(other) and other[0] < start + size for other in self._extents):
                    self._refuse(_OVERLAP)  # an address would not tell which of them is read
                bisect.insort(self._extents, extent)
                self._arguments[extent] = number, x.data_ptr()
        made, listening = memory.made.set(self._made), listener.set(self._note_call)
        try:
            yield
        finally:
            listener.reset(listening)
            memory.made.reset(made)

    def _refuse(self, refusal: Refusal) -> None:
        self._refusal = self._refusal or refusal

    def _extent_at(self, place: int) -> tuple[int, int] | None:
        index = bisect.bisect(self._extents, (place, math.inf))
        found = self._extents[index - 1] if index else (0, 0)
        return found if place < sum(found) else None

    def _argument_at(self, place: int) -> tuple[int, int] | None:
        return self._arguments.get(self._extent_at(place) or (0, 0))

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

    def _note_call(self, name: str, function: Any, arguments: Sequence[Any]) -> None:
        if name not in SIGNATURES:  # or the next kernel would pass for the writer of its result
            self._refuse(_MANY_ROWS)
        if self._refusal:
            return
        pairs = zip(SIGNATURES[name], arguments, strict=True)
        pointers = [(kind, at) for kind, at in pairs if kind in "op" and isinstance(at, int)]
        places = [at for _, at in pointers]
        written = self._admit([at for kind, at in pointers if kind == "o"])
        cells = self._program.add(function, arguments)
        for kind, at, cell in zip(SIGNATURES[name], arguments, cells, strict=False):
            if kind == "p" and isinstance(at, int) and (argument := self._argument_at(at)):
                self._offsets.append((cell, argument[0], at - argument[1]))
        if name == "append" and not written:  # a copy uses this kernel too
            cache = self._caches[places.pop()]
            cache.places.append(cells[1])
            cache.capacity = cells[2] + _CAPACITY
            self._lengths.append((cells[3], len(self._caches) - 1, 0))
        elif name == "attend_forward" and self._follows_caches(arguments, cells):
            del places[1:3]
        for place in places:
            self._require_known(place)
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

    def copy(self, source: Tensor, result: Tensor) -> None:
        axes = [
            pair for pair in zip(source.shape, source.get_strides(), strict=True) if pair[0] > 1
        ]
        is_new = result.is_contiguous() and self._extent_at(result.data_ptr()) is None
        if is_new and len(axes) <= 4 and not memory.refuse_unless_float32(source, result):
            sizes, strides = zip(*[(1, 0)] * (4 - len(axes)), *axes, strict=True)
            self._made.append(result.detach())
            geometry = integers([*sizes, *strides, sizes[1]])
            self._kernels.append(source.data_ptr(), result.data_ptr(), geometry, 0)

    def append(self, cache: Tensor, x: Tensor, length: int) -> bool:
        if refusal := memory.refuse_unless_float32(cache, x):
            self._refuse(refusal)
        elif cache.data_ptr() in self._caches:
            self._refuse(_GROWING)
        elif self._argument_at(cache.data_ptr()):
            self._refuse(_OVERLAP)
        if self._refusal:
            return False
        batch, steps, heads, width = x.shape
        self._caches[cache.data_ptr()] = _Cache([batch, length + steps, heads, width], steps)
        geometry = integers([*x.shape, *x.get_strides(), cache.shape[1]])
        self._kernels.append(x.data_ptr(), cache.data_ptr(), geometry, length)
        return True

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self._require_known(x.data_ptr())
        if self._argument_at(x.data_ptr()):
            self._refuse(_USES_ARGUMENT)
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
        if any(self._argument_at(x.data_ptr()) for x in outputs):
            self._refuse(_USES_ARGUMENT)
        self._contents.clear()
        # An operator that has changed nothing this time, such as a clip, may do so the next.
        watched = [*self._lasting, *((x, 0) for x in self._made)]
        if any(x.inplace_version > version for x, version in watched):
            self._refuse(_CHANGED)
        self._lasting.clear()  # or a model that drops its weights would not free them
        self._program.finish()
        self._length_cells = np.array(self._lengths, np.int64).reshape(-1, 3).T
        self._argument_cells = np.array(self._offsets, np.int64).reshape(-1, 3).T
        return self._refusal

    def move(self, caches: Sequence[Tensor]) -> None:
        cells = self._program.cells
        for cache, block in zip(self._caches.values(), caches, strict=True):
            cells[cache.places], cells[cache.capacity] = block.data_ptr(), block.shape[1]
            cells[cache.batch_strides] = math.prod(block.shape[1:])

    def replay(self, arguments: Sequence[Tensor], lengths: Sequence[int]) -> None:
        cells, numbers, offsets = self._argument_cells
        places = [0 if 0 in x.shape else x.data_ptr() for x in arguments]
        self._program.cells[cells] = np.array(places, np.int64)[numbers] + offsets
        cells, caches, steps = self._length_cells
        self._program.cells[cells] = np.array(lengths, np.int64)[caches] + steps
        self._program.run()
