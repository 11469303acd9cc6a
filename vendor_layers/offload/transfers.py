"""Copies between a device and the host that run beside the computation.

Device memory is allocated and freed on the computing stream alone. A copy begins after all that the
computing stream has been given, and holds its tensors until that stream, or the host, has waited.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import paddle
from paddle import Tensor

from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.offloading import page_locked_copy
from vendor_layers.paddle_internals.storage import is_on_host
from vendor_layers.tensors.views import contiguous

_TO_HOST, _TO_DEVICE = "to the host", "to the device"


def size_in_bytes(x: Tensor) -> int:
    return int(x.size) * x.element_size()


@functools.cache
def _stream(device: str, direction: str) -> paddle.device.Stream | None:
    """One for each direction, since the bus carries both at once.

    Paddle's copy between an XPU and ordinary host memory blocks, whatever the stream.
    """
    return None if device.startswith("xpu") else paddle.device.Stream()


class Transfer:
    """Copies that have begun. `on_device` and `on_host` have their two ends, in the same order."""

    def __init__(self, on_device: Sequence[Tensor], on_host: Sequence[Tensor]) -> None:
        self.on_device, self.on_host = list(on_device), list(on_host)
        # A plug-in's device makes the host wait for an event when that is destroyed. So these are
        # kept until the host has waited anyway, and `wait_stream`, which drops its own, is avoided.
        self._may_begin: paddle.device.Event | None = None
        self._done: paddle.device.Event | None = None

    @classmethod
    def to_host(cls, sources: Sequence[Tensor], targets: Sequence[Tensor | None] = ()) -> Transfer:
        """Into new memory where there is no target."""
        transfer = cls(sources, [])
        with transfer._running(_TO_HOST) as blocks:
            for source, target in zip(sources, targets or [None] * len(sources), strict=True):
                transfer.on_host.append(_copy_to_host(source, target, blocks))
        return transfer

    @classmethod
    def to_device(cls, sources: Sequence[Tensor], targets: Sequence[Tensor] = ()) -> Transfer:
        """The sources must have arrived: Ascend's plug-in reads them during this very call."""
        transfer = cls(targets or [operators.empty(x.shape, x.dtype) for x in sources], sources)
        with transfer._running(_TO_DEVICE) as blocks:
            for source, target in zip(sources, transfer.on_device, strict=True):
                target.copy_(source, blocks)
        return transfer

    @contextmanager
    def _running(self, direction: str) -> Iterator[bool]:
        """Gives whether the copies must block."""
        if not self.on_device or (stream := _stream(paddle.get_device(), direction)) is None:
            yield True
            return
        self._may_begin = paddle.device.current_stream().record_event()
        stream.wait_event(self._may_begin)
        with paddle.device.stream_guard(stream):
            yield False
        self._done = stream.record_event()

    def wait_on_device(self) -> list[Tensor]:
        """Hands over the tensors on the device, which the computation may then use or free."""
        if self._done is not None and self.on_device:
            paddle.device.current_stream().wait_event(self._done)
        tensors, self.on_device = self.on_device, []
        return tensors

    def wait_on_host(self) -> None:
        """After this the host may read or free its tensors."""
        if self._done is not None:
            self._done.synchronize()
            self._may_begin = self._done = None


def _copy_to_host(source: Tensor, target: Tensor | None, blocks: bool) -> Tensor:
    # Only page-locked memory lets a GPU's copy overlap. Paddle has none for a plug-in's device.
    if source.place.is_gpu_place() and (target is None or target.place.is_cpu_place()):
        return page_locked_copy(source)
    if target is None:
        target = operators.empty_at(source.shape, source.dtype, paddle.CPUPlace())
    target.copy_(source, blocks)
    return target


def host_copy(x: Tensor) -> Tensor:
    """A new tensor with the same name, wherever `x` is. The host waits for it."""
    copy = operators.empty_at(x.shape, x.dtype, paddle.CPUPlace())
    if 0 not in x.shape:
        copy.copy_(contiguous(x), True)
    copy.name = x.name
    return copy


def device_copy(x: Tensor) -> Tensor:
    """`x` if it is on the device, and otherwise a copy with its name, for which the host waits."""
    if not is_on_host(x):
        return x
    copy = operators.empty(x.shape, x.dtype)
    if 0 not in x.shape:
        copy.copy_(x, True)
    copy.name = x.name
    return copy
