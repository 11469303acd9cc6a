"""Carries each dtype that a vendor's collective library lacks as one that it has, exactly."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.groups import Library
from vendor_layers.tensors.dtypes import dtype_name

_EVERYWHERE = ("float32", "float16", "int32", "int64", "uint8")
# From each plug-in's runtime, and from Paddle's binding of BKCL. Other libraries are given any.
_DTYPES = {
    "npu": (*_EVERYWHERE, "float64", "bfloat16", "int8", "bool"),
    "xpu": (*_EVERYWHERE, "float64", "bfloat16", "bool"),
    "mlu": (*_EVERYWHERE, "int8", "int16"),
    "sdaa": (*_EVERYWHERE, "float64", "bfloat16", "int8"),
    "gcu": (*_EVERYWHERE, "float64", "bfloat16", "int8"),
}
_ALL_REDUCED_IN_32_BITS = {"gcu": ("float64", "int64")}
_WIDER = {"bool": "int32", "int8": "int32", "int16": "int32", "bfloat16": "float32"}
_ON_THE_HOST = {"sum": np.add, "max": np.maximum, "min": np.minimum}
Wait = Callable[[], object]


class CarryingLibrary(Library):
    """A dtype that no wider one holds, such as float64, goes by way of the host, as bytes."""

    def __init__(self, process_group: Any, size: int, rank: int) -> None:
        super().__init__(process_group)
        device = "cpu" if self.is_gloo else paddle.get_device().partition(":")[0]
        self._size, self._rank = size, rank
        self._dtypes = _DTYPES.get(device)
        self._narrowed = _ALL_REDUCED_IN_32_BITS.get(device, ())

    def _takes(self, x: Tensor) -> bool:
        return self._dtypes is None or dtype_name(x.dtype) in self._dtypes

    def _reduces(self, x: Tensor) -> bool:
        # A library that takes bools adds them as bytes, and 2 is no bool.
        name = dtype_name(x.dtype)
        return (self._dtypes is None or name in self._dtypes) and (self.is_gloo or name != "bool")

    def _all_reduces(self, x: Tensor) -> bool:
        return self._reduces(x) and not (self._narrowed and dtype_name(x.dtype) in self._narrowed)

    def _move(self, call: Callable[..., None], out: Tensor, *sent: Tensor) -> None:
        if self._takes(out):
            call(out, *sent)
            return
        room = _room_for(out)
        call(room, *map(_packed, sent))
        _unpack(room, out)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._move(super().all_gather, out, x)

    def all_to_all(
        self, out: Tensor, x: Tensor, received: Sequence[int], sent: Sequence[int]
    ) -> None:
        self._move(lambda *pair: Library.all_to_all(self, pair[0], pair[1], received, sent), out, x)

    def send(self, x: Tensor, destination: int) -> None:
        super().send(x if self._takes(x) else _packed(x), destination)

    def receive(self, out: Tensor, source: int) -> None:
        self._move(lambda room: Library.receive(self, room, source), out)

    def broadcast(self, x: Tensor, source: int) -> None:
        if self._takes(x):
            super().broadcast(x, source)
            return
        packed = _packed(x) if source == self._rank else _room_for(x)
        super().broadcast(packed, source)
        _unpack(packed, x)

    def all_reduce(self, x: Tensor, op: str) -> None:
        if self._all_reduces(x):
            super().all_reduce(x, op)
        elif dtype_name(x.dtype) in _WIDER:
            super().all_reduce(wide := _packed(x), op)
            _unpack(wide, x)
        else:
            _write(self._reduced_on_the_host(x, op), x)

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        if self._reduces(x):
            super().reduce_scatter(out, x)
        elif dtype_name(x.dtype) in _WIDER:
            super().reduce_scatter(room := _room_for(out), _packed(x))
            _unpack(room, out)
        else:
            _write(np.split(self._reduced_on_the_host(x, "sum"), self._size)[self._rank], out)

    def start_all_reduce(self, x: Tensor) -> Wait:
        if self._all_reduces(x):
            return _Holding(super().start_all_reduce(x), x)
        self.all_reduce(x, "sum")
        return lambda: None

    def start_reduce_scatter(self, out: Tensor, x: Tensor) -> Wait:
        if self._reduces(x):
            return _Holding(super().start_reduce_scatter(out, x), out, x)
        self.reduce_scatter(out, x)
        return lambda: None

    def _start_move(self, start: Callable[..., Wait], out: Tensor, *sent: Tensor) -> Wait:
        if self._takes(out):
            return _Holding(start(out, *sent), out, *sent)
        room, packed = _room_for(out), [_packed(x) for x in sent]
        wait = _Holding(start(room, *packed), room, *packed)

        def finish() -> None:
            wait()
            _unpack(room, out)

        return finish

    def start_all_gather(self, out: Tensor, x: Tensor) -> Wait:
        return self._start_move(super().start_all_gather, out, x)

    def start_all_to_all(
        self, out: Tensor, x: Tensor, received: Sequence[int], sent: Sequence[int]
    ) -> Wait:
        start = functools.partial(super().start_all_to_all, received=received, sent=sent)
        return self._start_move(start, out, x)

    def start_send(self, x: Tensor, destination: int) -> Wait:
        x = x if self._takes(x) else _packed(x)
        return _Holding(super().start_send(x, destination), x)

    def start_receive(self, out: Tensor, source: int) -> Wait:
        return self._start_move(functools.partial(super().start_receive, source=source), out)

    def _reduced_on_the_host(self, x: Tensor, op: str) -> np.ndarray:
        mine = _packed(x)
        everyone = operators.empty([self._size * mine.shape[0], mine.shape[1]], mine.dtype)
        super().all_gather(everyone, mine)
        terms = everyone.numpy().view(dtype_name(x.dtype)).reshape(self._size, *x.shape)
        return _ON_THE_HOST[op].reduce(terms)


class _Holding:
    """A wait that keeps these tensors' memory from being reused while another stream has it.

    If its caller drops it, as a backward that is cut short does, it waits then.
    """

    def __init__(self, wait: Wait, *tensors: Tensor) -> None:
        self._wait, self._tensors = wait, tensors

    def __call__(self) -> None:
        self._wait()
        self._tensors = ()

    def __del__(self, is_ending: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._tensors and not is_ending():
            self._wait()


def _bytes_shape(x: Tensor) -> list[int]:
    """It keeps the rows, by which an all-to-all counts."""
    rows = x.shape[0] if x.ndim else 1
    return [rows, int(np.prod(x.shape[1:])) * x.element_size()]


def _room_for(x: Tensor) -> Tensor:
    if wider := _WIDER.get(dtype_name(x.dtype)):
        return paddle.empty(x.shape, wider)
    return paddle.empty(_bytes_shape(x), "uint8")


def _packed(x: Tensor) -> Tensor:
    if wider := _WIDER.get(dtype_name(x.dtype)):
        return x.detach().astype(wider)
    # Not by `Tensor.view`, which is gone when FLAGS_use_stride_kernel is off.
    return paddle.to_tensor(x.numpy().reshape(-1).view(np.uint8).reshape(_bytes_shape(x)))


def _unpack(packed: Tensor, out: Tensor) -> None:
    if dtype_name(out.dtype) in _WIDER:
        out.detach().copy_(packed.astype(out.dtype), False)
    else:
        _write(packed.numpy().view(dtype_name(out.dtype)), out)


def _write(values: np.ndarray, out: Tensor) -> None:
    out.detach().copy_(paddle.to_tensor(np.reshape(values, out.shape)), False)
