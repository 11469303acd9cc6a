"""A tensor's memory."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.framework import convert_to_proto_type

from vendor_layers.errors import UnsupportedError
from vendor_layers.paddle_internals.devices import current_place

_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
# `Tensor.__init__` wraps this in Python, which costs a third of an allocation after a matmul.
_initialize = getattr(paddle, "original_init", Tensor.__init__)
_HOST = paddle.CPUPlace()
# False for a lazy parameter, and for a gradient whose memory was given back.
has_value: Callable[[Tensor], bool] = Tensor._is_initialized
version_of: Callable[[Tensor], int] = Tensor._inplace_version  # without its property's cost
UNVERSIONED_WRITES = "set_value", "copy_"  # the methods that leave `inplace_version` as it is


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
    """The host tensor that a `DLManagedTensor` describes. Paddle calls its deleter at the end."""
    dense = core.from_dlpack(_capsule(address, b"dltensor", None))
    _initialize(x := Tensor.__new__(Tensor), dense, _HOST)
    return x


def note_change(x: Tensor) -> None:
    """After a write through its address, so that a backward that needs the old values raises."""
    x._bump_inplace_version()


def reshaped_alias(x: Tensor, shape: list[int]) -> Tensor:
    """Of a contiguous tensor. `reshape` copies where strided kernels are turned off."""
    other = alias(x)
    other.get_tensor()._set_dims(shape)
    return other


def give_up_memory(x: Tensor) -> None:
    """It keeps its shape and its strides, for `put_over_memory`."""
    x._clear_data()


def put_over_memory(x: Tensor, source: Tensor) -> None:
    """Make `x` a view, with its own shape and strides, that starts where `source` does."""
    retyped(source, x.dtype, 1)._unsafe_share_buffer_to(x)


def retyped(x: Tensor, dtype: Any, size: int) -> Tensor:
    """The current device's memory from the first element of `x` on, as `size` values of `dtype`.

    `Tensor.view` needs a kernel that plug-ins lack where strided kernels are turned off.
    """
    other = Tensor(x.dtype, [size], "", core.VarDesc.VarType.DENSE_TENSOR, False)
    x._unsafe_share_buffer_to(other)
    other.get_tensor()._mutable_data(current_place(), convert_to_proto_type(dtype))
    if other.data_ptr() != x.data_ptr():  # Paddle has allocated other memory
        raise UnsupportedError(f"A tensor on {x.place} cannot be offloaded from {current_place()}.")
    return other


def block_address(x: Tensor) -> int:
    """The same for all views of one block."""
    return x.data_ptr() - x.offset


def is_on_host(x: Tensor) -> bool:
    return x.place.is_cpu_place() or x.place.is_cuda_pinned_place()


def assign(x: Tensor, array: np.ndarray) -> None:
    """As `set_value`, which would also move a tensor from the host to the current device."""
    if has_value(x) and is_on_host(x) and paddle.get_device() != "cpu":
        x.set_value(paddle.to_tensor(array, place=paddle.CPUPlace()))
    else:
        x.set_value(array)
