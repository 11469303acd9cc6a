"""Raw access to CPU tensors."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.backends.cpu.pool import LEAST_VALUES, Pool
from vendor_layers.paddle_internals.devices import present_devices
from vendor_layers.paddle_internals.operators import empty_at
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.tensors import dtype_name

CPU = paddle.CPUPlace()
FLOAT32 = paddle.float32
NO_OTHER_DEVICE = len(present_devices()) == 1
NOT_ON_HOST = Refusal("a tensor is not in host memory", "Move the model and input to the CPU.")
WRITABLE = 0x200
memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


pool: Pool | None = None
made: ContextVar[list[Tensor] | None] = ContextVar("made", default=None)  # kept by a recording


def empty(shape: Sequence[int], dtype: Any = FLOAT32) -> Tensor:
    out = None
    if pool is not None and math.prod(shape) >= LEAST_VALUES:
        out = pool.take(shape, dtype)
    out = empty_at(shape, dtype, CPU) if out is None else out
    if (kept := made.get()) is not None:
        kept.append(out.detach())
    return out


def array_at(address: int, size: int, dtype: Any) -> np.ndarray:
    """`size` bytes as a flat array. The caller keeps their owner alive."""
    return np.frombuffer(memory_at(address, size, WRITABLE), dtype)


def is_on_host(tensor: Tensor) -> bool:
    return NO_OTHER_DEVICE or tensor.place.is_cpu_place()


def refuse_unless_float32(*tensors: Tensor | None) -> Refusal | None:
    """Why our kernels must not touch these tensors' memory, if they must not."""
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.dtype is not FLOAT32 and tensor.dtype != FLOAT32:  # the first is far quicker
            return Refusal(
                f"the tuned CPU kernels take float32, not {dtype_name(tensor.dtype)}",
                "Use float32 tensors for speed.",
            )
        if not has_value(tensor) or not (NO_OTHER_DEVICE or is_on_host(tensor)):
            return NOT_ON_HOST
    return None
