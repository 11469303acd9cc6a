"""A tensor's memory."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.base import core

_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
# False for a lazy parameter, and for a gradient whose memory was given back.
has_value: Callable[[Tensor], bool] = Tensor._is_initialized


def memory_span(x: Tensor) -> Tensor:
    """A flat view from the first element of a strided tensor to its last, with the gaps."""
    strides = x.get_strides()
    if min(strides) < 0:
        return x
    last = sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
    return x.as_strided([last + 1], [1], x.offset)


def shared_run(flat: Tensor, start: int, stop: int) -> Tensor:
    """`flat[start:stop]` in the same memory, on any device."""
    return flat._slice(start, stop)


def set_value_wrapper(set_value: Callable[[Tensor, Any], None]) -> Callable[[Tensor, Any], None]:
    """Mends two faults of Paddle's copy between places.

    It copies a view's strides and only the start of its memory. And it only starts a copy from a
    device to the host, so the host may read the tensor before the values have arrived.
    """

    @functools.wraps(set_value)
    def set_whole_value(self: Tensor, value: Any) -> None:
        is_dense = isinstance(value, Tensor) and value.is_dense() and has_value(value)
        if is_dense and not (has_value(self) and value.place._equals(self.place)):
            if not value.is_contiguous():
                value = value.detach().clone().contiguous()
            if has_value(self) and self.place.is_cpu_place():
                value = value.detach().cpu()
        set_value(self, value)

    return set_whole_value


def host_array(x: Tensor, dtype: np.dtype, writable: bool = False) -> np.ndarray:
    """A contiguous tensor's values, without a copy if it is on the host. `dtype` has its size."""
    if not x.place.is_cpu_place():
        return x.numpy()
    interface = {
        "data": (x.data_ptr(), not writable),
        "shape": tuple(x.shape),
        "typestr": dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=x))


def local_piece(x: Tensor) -> Tensor:
    """What this rank holds of a distributed tensor."""
    return x._local_value()


def take_over_memory(x: Tensor, source: Tensor) -> None:
    """Make `x`, for all who hold it, the values and shape of `source`."""
    x.get_tensor()._share_data_with(source.get_tensor())


def alias(x: Tensor) -> Tensor:
    """Another tensor on its memory. Unlike `x.detach()`, it keeps that if `x` gives it up."""
    take_over_memory(other := Tensor(), x)
    return other


def from_dlpack_address(address: int) -> Tensor:
    """The tensor that a `DLManagedTensor` describes. Paddle calls its deleter when it is done."""
    dense = core.from_dlpack(_capsule(address, b"dltensor", None))
    return Tensor(dense, place=dense._place())


def note_change(x: Tensor) -> None:
    """After a write through its address, so that a backward that needs the old values raises."""
    x._bump_inplace_version()
