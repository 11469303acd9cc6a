"""The pickles of `paddle.save`, read without Paddle and without running anything that they name."""

from __future__ import annotations

import mmap
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from vendor_layers.checkpoint.formats.dtypes import STORAGE, of_paddle_array
from vendor_layers.checkpoint.formats.files import os_errors
from vendor_layers.errors import CheckpointError

NAME_TABLE = "StructuredToParameterName@@"
_SLICED = "UnpackBigParamInfor@@"  # protocols 2 and 3 cut arrays of over 1 GB into slices


class _Refused(Exception):
    pass


class _Dtype:
    """Stands in for `numpy.dtype`, whose own state could turn numbers into object pointers."""

    def __init__(self, code: object, *_: object) -> None:
        self.dtype = np.dtype(code if isinstance(code, str) else object)
        if self.dtype.kind not in "biufc":
            raise _Refused(f"an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] == ">":
            raise _Refused("a big-endian array")


class _Array:
    """Stands in for `numpy.ndarray`, so that NumPy sees only a shape, a number type and bytes."""

    def __init__(self, *_: object) -> None:
        self.array: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.array = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    if not isinstance(dtype, _Dtype) or not isinstance(data, bytes | bytearray | memoryview):
        raise _Refused("an array that is not of numbers")
    return np.frombuffer(data, dtype.dtype.str).reshape(shape, order=order)


def _wrapped(*arguments: Any) -> _Array:
    found = _Array()
    found.array = _from_buffer(*arguments)
    return found


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return _from_buffer(data, dtype, (), "C").item()


_ADMITTED: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _wrapped,
    ("collections", "OrderedDict"): dict,
    ("builtins", "tuple"): tuple,
    ("__builtin__", "tuple"): tuple,
    ("_codecs", "encode"): lambda text, _: str.encode(text, "latin1"),  # bytes, in protocol 2
}


class _Unpickler(pickle._Unpickler):
    """The Python implementation, so that large arrays can stay views of the mapped file."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: mmap.mmap) -> None:
        super().__init__(file)
        self._mapped = file

    def _load_bytes(self: Any, width: int) -> None:
        size = int.from_bytes(self.read(width), "little")
        if self._unframer.current_frame is not None:
            self.append(self.read(size))
        else:
            start = self._mapped.tell()
            self._mapped.seek(start + size)
            self.append(memoryview(self._mapped)[start : start + size])

    dispatch[pickle.BINBYTES[0]] = lambda self: self._load_bytes(4)
    dispatch[pickle.BINBYTES8[0]] = lambda self: self._load_bytes(8)

    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _ADMITTED:
            raise _Refused(f"{module}.{name}")
        admitted = _ADMITTED[key]
        return lambda *arguments: admitted(*arguments)  # a pickle can set what it is handed


def _plain(value: Any) -> Any:
    if isinstance(value, _Array) and isinstance(value.array, np.ndarray):
        if of_paddle_array(value.array) not in STORAGE:
            raise _Refused(f"an array of {value.array.dtype}")
        return value.array
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, memoryview):
        return bytes(value)
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    raise _Refused(f"a {type(value).__name__}")


def load(path: Path) -> dict[str, Any]:
    with os_errors(f"read {path}"), path.open("rb") as file:
        try:
            found = _plain(_Unpickler(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).load())
            if not isinstance(found, dict) or not all(isinstance(key, str) for key in found):
                raise _Refused("something other than a state dict")
            for key, record in found.pop(_SLICED, {}).items():
                slices = [found.pop(name) for name in record["slices"]]
                found[key] = np.concatenate(slices).reshape(record["OriginShape"])
        except _Refused as error:
            raise CheckpointError(
                f"{path} holds {error}. Only arrays and plain data are admitted, because a pickle "
                "can run code. Save a plain state dict."
            ) from error
        except OSError:
            raise
        except Exception as error:  # pickle documents no list of what damaged data can raise
            raise CheckpointError(
                f"{path} is truncated or is not a file of paddle.save ({error!r}). "
                "Restore it from a copy."
            ) from error
    return found


@dataclass
class LazyArray:
    """Pickles as an array, and makes its bytes only then.

    NumPy 2's own form names a module that PaddleNLP's NumPy 1 may lack. This one suits both.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    data: Callable[[], bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray, ((0,),), (1, self.shape, self.dtype, False, self.data())


def dump(state: dict[str, Any], path: Path) -> None:
    with path.open("xb") as file:
        pickler = pickle.Pickler(file, protocol=4)
        pickler.fast = True  # its memo would keep every array alive
        pickler.dump(state)
