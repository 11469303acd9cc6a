"""The pickles of `paddle.save`, read without Paddle and without running anything that they name."""

from __future__ import annotations

import mmap
import pickle
from collections.abc import Callable, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from vendor_layers.checkpoint.formats import limits
from vendor_layers.checkpoint.formats.dtypes import STORAGE, of_paddle_array
from vendor_layers.checkpoint.formats.files import os_errors
from vendor_layers.errors import CheckpointError

NAME_TABLE = "StructuredToParameterName@@"
_SHORT_TEXT = 256  # such as a name, which a pickle repeats by reference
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


_SETS = (pickle.EMPTY_SET[0], pickle.FROZENSET[0], pickle.ADDITEMS[0])
# Where on the stack each step that fills a dict has its keys.
_KEYS = {pickle.SETITEM[0]: slice(-2, -1), pickle.SETITEMS[0]: slice(0, None, 2)}
_KEYS[pickle.DICT[0]] = _KEYS[pickle.SETITEMS[0]]


def _bounded(code: int, step: Callable[[Any], None]) -> Callable[[Any], None]:
    """Hashing a tuple walks all of it, however often it repeats itself, so none may be a key."""
    keys = _KEYS.get(code)

    def run(unpickler: Any) -> None:
        unpickler.note_step()
        if code in _SETS:
            raise _Refused("a set")
        if keys and any(isinstance(key, tuple) for key in unpickler.stack[keys]):
            raise _Refused("a tuple as a key")
        step(unpickler)

    return run


class _Unpickler(pickle._Unpickler):
    """The Python implementation, so that large arrays can stay views of the mapped file."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: mmap.mmap, path: Path) -> None:
        super().__init__(file)
        self._mapped, self._path, self._steps, self._bytes_made = file, path, 0, 0

    def note_step(self) -> None:
        self._steps += 1
        if self._steps > limits.PICKLE_STEPS:
            limits.require(f"the number of steps in {self._path}", self._steps, limits.PICKLE_STEPS)

    def note_bytes(self, count: int) -> None:
        self._bytes_made += count
        most = limits.PICKLE_GROWTH * len(self._mapped)
        limits.require(f"what {self._path} unfolds to, in bytes,", self._bytes_made, most)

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
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]
    dispatch[pickle.READONLY_BUFFER[0]] = lambda self: None
    dispatch = {code: _bounded(code, step) for code, step in dispatch.items()}

    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _ADMITTED:
            raise _Refused(f"{module}.{name}")
        admitted = _ADMITTED[key]

        def call(*arguments: Any) -> Any:  # and not the thing itself, whose fields a pickle can set
            if admitted is dict and arguments:
                raise _Refused("an OrderedDict with arguments")
            self.note_bytes(sum(len(a) for a in arguments if isinstance(a, Sized)))
            return admitted(*arguments)

        return call


def _plain(value: Any, note_bytes: Callable[[int], None]) -> Any:
    if isinstance(value, str | bytes | memoryview):
        note_bytes(len(value) if len(value) > _SHORT_TEXT else 0)
    if isinstance(value, _Array) and isinstance(value.array, np.ndarray):
        if of_paddle_array(value.array) not in STORAGE:
            raise _Refused(f"an array of {value.array.dtype}")
        note_bytes(value.array.nbytes)
        return value.array
    if isinstance(value, dict):
        return {_plain(k, note_bytes): _plain(item, note_bytes) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_plain(item, note_bytes) for item in value)
    if isinstance(value, memoryview):
        return bytes(value)
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    raise _Refused(f"a {type(value).__name__}")


def array_of(value: Any) -> np.ndarray | None:
    """`paddle.save` writes a tensor as an array, or as a pair of its generated name and one."""
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
        value = value[1]
    return value if isinstance(value, np.ndarray) else None


def load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing or is not a file. Restore it from a copy.")
    with os_errors(f"read {path}"), path.open("rb") as file:
        try:
            unpickler = _Unpickler(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), path)
            found = unpickler.load()
            limits.require_modest(path, found, limits.PICKLE_VALUES)
            found = _plain(found, unpickler.note_bytes)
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
        except (OSError, CheckpointError):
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
