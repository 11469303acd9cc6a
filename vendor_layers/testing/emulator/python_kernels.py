"""Kernels written in NumPy, for those of a vendor that Paddle's CPU build lacks.

A signature has a letter for each argument of Paddle's kernel, in its order:

    T  a tensor               f  a float        l  an int64
    H  a tensor on the host   b  a bool         s  a string
    t  a tensor or None       i  an int32       c  a whole number, as a Scalar
    O  an output, or None if the caller has no use for it
"""

from __future__ import annotations

import ctypes
import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vendor_layers.testing.emulator.build import LIBRARY

Body = Callable[..., None]
KERNELS: dict[str, tuple[str, Body]] = {}


@functools.cache
def plugin() -> Any:
    library = ctypes.CDLL(LIBRARY)
    pointer, text = ctypes.c_void_p, ctypes.c_char_p
    library.emulator_allocate.argtypes = [pointer, text, pointer, ctypes.c_int]
    library.emulator_allocate.restype = pointer
    library.emulator_all_reduce.argtypes = [ctypes.c_int, pointer, ctypes.c_size_t, ctypes.c_bool]
    library.emulator_all_reduce.restype = text
    library.emulator_end_batch.restype = text
    return library


def memory(address: int, dtype: str, shape: Sequence[int]) -> np.ndarray:
    """The values at `address`, which are not copied. Those of bfloat16 come as their bits."""
    stored = np.dtype("uint16" if dtype == "bfloat16" else dtype)
    if not (count := math.prod(shape)):
        return np.empty(shape, stored)
    block = (ctypes.c_char * (count * stored.itemsize)).from_address(address)
    return np.frombuffer(memoryview(block), stored).reshape(shape)


def with_mantissa(values: np.ndarray, bits: int) -> np.ndarray:
    """As float32, rounded to the nearest value whose mantissa has so many bits."""
    values = np.asarray(values, "float32")
    raw, dropped = values.view("uint32"), 23 - bits
    nearest = (raw + ((1 << dropped - 1) - 1) + (raw >> dropped & 1)) >> dropped << dropped
    return np.where(np.isnan(values), np.float32("nan"), nearest.astype("uint32").view("float32"))


@dataclass(frozen=True)
class Input:
    address: int
    dtype: str
    shape: list[int]

    def read(self) -> np.ndarray:
        """A copy. Floats come as float32."""
        values = memory(self.address, self.dtype, self.shape)
        if self.dtype == "bfloat16":
            return (values.astype("uint32") << 16).view("float32")
        return values.astype("float32" if "float" in self.dtype else self.dtype)

    def overwrite(self, values: np.ndarray) -> None:
        if self.dtype == "bfloat16":
            values = with_mantissa(values, 7).view("uint32") >> 16
        memory(self.address, self.dtype, self.shape)[...] = values


@dataclass(frozen=True)
class Output:
    """Its dtype and shape are those that Paddle has inferred, if it has."""

    handle: int
    dtype: str
    shape: list[int]

    def write(self, values: np.ndarray, dtype: str) -> None:
        shape = np.array(values.shape, "int64")
        allocate = plugin().emulator_allocate
        address = allocate(self.handle, dtype.encode(), shape.ctypes.data, len(shape))
        Input(address, dtype, list(values.shape)).overwrite(values)


def all_reduce(values: np.ndarray, is_max: bool) -> np.ndarray:
    """Over the group that Paddle has chosen for the running kernel."""
    import paddle  # which is in mid-import when this module loads

    total, device = np.array(values, "float32", order="C"), int(paddle.get_device().split(":")[1])
    if failure := plugin().emulator_all_reduce(device, total.ctypes.data, total.size, is_max):
        raise RuntimeError(f"Emulated device: a kernel's all-reduce failed: {failure.decode()}")
    return total


def kernel(signature: str) -> Callable[[Body], Body]:
    """Makes a function the body of the kernel that has its name."""

    def register(body: Body) -> Body:
        KERNELS[body.__name__] = signature, body
        return body

    return register


class LimitError(ValueError):
    """A call that the vendor's kernel raises on."""


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise LimitError(rule)


def _argument(letter: str, text: str) -> Any:
    if letter in "THtO":
        fields = json.loads(text)
        return None if fields is None else (Output if letter == "O" else Input)(*fields)
    return {"f": float, "b": "1".__eq__, "s": str}.get(letter, int)(text)  # type: ignore[operator]


def run(name: str, *texts: str) -> None:
    signature, body = KERNELS[name]
    arguments = [_argument(*each) for each in zip(signature, texts, strict=True)]
    try:
        with np.errstate(all="ignore"):
            body(*arguments)
    except LimitError as error:
        raise ValueError(f"Emulated device: {name} needs {error}.") from None
