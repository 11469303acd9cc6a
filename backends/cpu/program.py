"""A list of kernel calls that kernels/replay.c makes in one go."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vendor_layers.backends.cpu.libraries import Kernels

_WORDS = 12
_CALL = struct.Struct(f"{1 + _WORDS}qd")  # `struct call`


class Program:
    """Calls and their structs are 8-byte cells, which may be changed between runs.

    Attributes:
        cells: After `finish`, all of them.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._run_calls = kernels.run_calls
        self._calls, self._structs = bytearray(), bytearray()
        self._pointers: list[int] = []  # the cells that point to a struct
        self._breaks: list[tuple[int, Callable[[], object] | None]] = []
        self._steps: list[Callable[[], object]] = []

    def add(self, function: Any, arguments: Sequence[Any]) -> list[int]:
        """Returns the cell of each argument. For a struct, that is the cell of its first field."""
        number = 0.0
        if function.argtypes[-1] is ctypes.c_float:
            *arguments, number = arguments
        words, cells = [], []
        for cell, value in enumerate(arguments, len(self._calls) // 8 + 1):
            is_struct = isinstance(value, bytes)
            if is_struct:  # they follow the calls, and are counted from the end
                self._pointers.append(cell)
                self._structs[:0] = value
            cells.append(-len(self._structs) // 8 if is_struct else cell)
            words.append(cells[-1] if is_struct else value or 0)
        start = ctypes.cast(function, ctypes.c_void_p).value
        self._calls += _CALL.pack(start, *words, *[0] * (_WORDS - len(words)), number)
        return cells

    def add_python(self, function: Callable[[], object]) -> None:
        self._breaks.append((len(self._calls), function))

    def finish(self) -> None:
        self.cells = np.frombuffer(self._calls + self._structs, np.int64)
        start, done = self.cells.ctypes.data, 0
        self.cells[self._pointers] = start + 8 * (len(self.cells) + self.cells[self._pointers])
        for stop, function in [*self._breaks, (len(self._calls), None)]:
            count = (stop - done) // _CALL.size
            self._steps.append(functools.partial(self._run_calls, start + done, count))
            self._steps += filter(None, [function])
            done = stop

    def run(self) -> None:
        for step in self._steps:
            step()
