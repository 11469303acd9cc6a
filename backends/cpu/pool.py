"""Large tensors, from memory that is used again. See kernels/pool.c and weights.c."""

from __future__ import annotations

import ctypes
import itertools
import math
import mmap
import struct
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.paddle_internals.storage import from_dlpack_address

LEAST_VALUES = 1 << 15  # the C library reuses smaller blocks by itself
_TYPES = {paddle.float32: (2, 32), paddle.bfloat16: (4, 16)}  # as DLPack describes them
_WEIGHT_TYPES = _TYPES | {paddle.int8: (0, 8), paddle.uint8: (1, 8)}
_LEAST_WEIGHT_BYTES = 8 * mmap.PAGESIZE  # each takes whole pages


class Pool:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._take, self._release = library.pool_take, library.pool_release
        self._take.argtypes = [ctypes.c_char_p, *[ctypes.c_int64] * 3]
        self._take.restype, self._release.restype = ctypes.c_void_p, None
        self._reserve, self._take_weight = library.weights_reserve, library.weights_take
        self._reserve.argtypes = [ctypes.c_int64]
        self._take_weight.argtypes = [ctypes.c_void_p, *self._take.argtypes]
        self._reserve.restype = self._take_weight.restype = ctypes.c_void_p

    def take(self, shape: Sequence[int], dtype: Any) -> Tensor | None:
        if dtype not in _TYPES:
            return None
        address = self._take(struct.pack(f"{len(shape)}q", *shape), len(shape), *_TYPES[dtype])
        return address and from_dlpack_address(address)

    def take_weights(self, like: Sequence[Tensor]) -> list[Tensor | None]:
        """Not from the pool, which would keep their memory after them. None for a small one."""
        bits = [_WEIGHT_TYPES.get(x.dtype, (0, 0))[1] for x in like]
        sizes = [math.prod(x.shape) * n // 8 for x, n in zip(like, bits, strict=True)]
        sizes = [(size + -size % mmap.PAGESIZE) * (size >= _LEAST_WEIGHT_BYTES) for size in sizes]
        start = self._reserve(sum(sizes)) if any(sizes) else None
        found: list[Tensor | None] = []
        for x, size, end in zip(like, sizes, itertools.accumulate(sizes), strict=True):
            address = None
            if start and size:
                shape = struct.pack(f"{x.ndim}q", *x.shape), x.ndim
                address = self._take_weight(start + end - size, *shape, *_WEIGHT_TYPES[x.dtype])
            found.append(address and from_dlpack_address(address))
        return found

    def release(self) -> None:
        """Give the system back all the memory that holds no tensor."""
        self._release()
