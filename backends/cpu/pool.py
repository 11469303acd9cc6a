"""Large tensors, from memory that is used again. See kernels/pool.c."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.paddle_internals.storage import from_dlpack_address

LEAST_VALUES = 1 << 15  # the C library reuses smaller blocks by itself
_TYPES = {paddle.float32: (2, 32), paddle.bfloat16: (4, 16)}  # as DLPack describes them


class Pool:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._take, self._release = library.pool_take, library.pool_release
        self._take.argtypes = [ctypes.c_char_p, *[ctypes.c_int64] * 3]
        self._take.restype, self._release.restype = ctypes.c_void_p, None

    def take(self, shape: Sequence[int], dtype: Any) -> Tensor | None:
        if dtype not in _TYPES:
            return None
        address = self._take(struct.pack(f"{len(shape)}q", *shape), len(shape), *_TYPES[dtype])
        return address and from_dlpack_address(address)

    def release(self) -> None:
        """Give the system back all the memory that holds no tensor."""
        self._release()
