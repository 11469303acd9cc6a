"""Tensors that lie in memory in each way that Paddle allows."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.testing.kit.arrays import stored

DENSE, BROADCAST = "", "broadcast"
VIEWS = ("transposed", "permuted", "sliced", "stepped", "offset", "reversed")
_MARGIN = 3  # odd, so that a view starts at no vector's boundary


def has_views() -> bool:
    return all(paddle.get_flags("FLAGS_use_stride_kernel").values())


def _geometry(values: np.ndarray, view: str) -> tuple[list[int], int, int]:
    """The strides, the first element's place and the length of the memory, in elements."""
    order, room = list(range(values.ndim)), list(values.shape)
    if view == "transposed":
        order.reverse()
    elif view == "permuted":  # as heads are after a transpose: only the rows are dense
        order[:-1] = reversed(order[:-1])
    elif view == "sliced":  # as a part of a fused projection or of a cache is
        room = [size + (axis in (1, values.ndim - 1)) * _MARGIN for axis, size in enumerate(room)]
    strides, length = [0] * values.ndim, 2 if view == "stepped" else 1
    for axis in reversed(order):
        if view != BROADCAST or not (values == values.take([0], axis)).all():
            strides[axis], length = length, length * room[axis]
    start = _MARGIN if view in ("sliced", "offset") else 0
    return strides, start, length + 2 * start


class Placed:
    """A tensor, and what its memory must go on holding. Gaps in a floating one hold NaN.

    A broadcast view has a stride of 0 along each axis on which its values repeat.
    """

    def __init__(self, values: np.ndarray, dtype: str, view: str = DENSE) -> None:
        self.dtype = dtype
        self._held = stored(values, dtype)
        if view == DENSE or values.ndim == 0 or values.size == 0 or not has_views():
            self.tensor: Tensor = paddle.to_tensor(self._held)
            self._memory = self.tensor
            return
        strides, start, length = _geometry(values, view)
        held, item = self._held, self._held.itemsize
        self._held = stored(np.full(length, np.nan if "float" in dtype else 1), dtype)
        window = np.lib.stride_tricks.as_strided(
            self._held[start:], held.shape, [stride * item for stride in strides]
        )
        window[...] = held[::-1] if view == "reversed" else held
        self._memory = paddle.to_tensor(self._held)
        self.tensor = self._memory.as_strided(list(held.shape), strides, start * item)
        if view == "reversed":
            self.tensor = self.tensor[::-1]

    def is_intact(self) -> bool:
        return self._memory.detach().numpy().tobytes() == self._held.tobytes()

    def write(self, values: np.ndarray) -> None:
        """Give a dense tensor new values at the same address, as an optimizer does."""
        self._held = stored(values, self.dtype)
        overwrite(self.tensor, self._held)


def overwrite(x: Tensor, held: np.ndarray) -> None:
    with paddle.no_grad():
        x.copy_(paddle.to_tensor(held), True)
