"""The keys and values of earlier tokens, for decoding."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from vendor_layers import recording
from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.operators import first_steps, kernel_dtypes, write_steps
from vendor_layers.tensors.kinds import dtype_name, require_local

_FIRST_CAPACITY = 256


def _can_write_in_place(x: Tensor) -> bool:
    """Ascend cannot in bfloat16, and Paddle would take the whole block to the CPU and back."""
    if not x.place.is_custom_place():
        return True
    known = kernel_dtypes("set_value_with_tensor", x.place.custom_device_type())
    return dtype_name(x.dtype) in known


class _Growing:
    """`[batch, sequence, heads, width]` in a block that doubles, so appending copies one step."""

    _writes_in_place = True

    def __init__(self) -> None:
        self._block: Any = None
        self._capacity = 0
        self._kind: list[Any] = []

    @property
    def block(self) -> Tensor:
        return self._block

    def room_after(self, length: int) -> int:
        return self._capacity - length

    def append(self, x: Tensor, length: int) -> Tensor:
        batch, steps, heads, width = x.shape
        kind, stop = [batch, heads, width, x.dtype], length + steps
        if length and kind != self._kind:
            raise UsageError(
                f"This cache holds {self._kind} (batch, heads, width, dtype), not {kind}. "
                "Use a new cache for each batch and layer."
            )
        if not length:
            self._kind, self._writes_in_place = kind, _can_write_in_place(x)
        if not self._writes_in_place:
            self._block = paddle.concat([self._block, x] if length else [x], axis=1)
            return self._block
        if stop > self._capacity or not length:
            earlier = first_steps(self._block, length) if length else None
            self._capacity = max(2 * stop, _FIRST_CAPACITY)
            self._block = paddle.empty([batch, self._capacity, heads, width], x.dtype)
            if earlier is not None:
                write_steps(self._block, earlier, 0, length)
        recorder = recording.active.get()
        if recorder is None or not recorder.append(self._block, x, length):
            write_steps(self._block, x, length, stop)
        return first_steps(self._block, stop)


class KeyValueCache:
    """One attention layer's cache. It records no gradient.

    Attributes:
        length: How many tokens it holds, which is the position of the next one.
    """

    def __init__(self) -> None:
        self.length = 0
        self._keys, self._values = _Growing(), _Growing()

    @property
    def room(self) -> int:
        """How many more tokens fit before it moves to larger memory."""
        return self._keys.room_after(self.length) if self.length > 0 else 0

    @property
    def blocks(self) -> tuple[Tensor, Tensor]:
        """The memory of its keys and of its values, with the room that is still unwritten."""
        return self._keys.block, self._values.block

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add `[batch, new tokens, heads, width]`, and return all the keys and values so far."""
        require_local("A cache", key, value)
        if key.ndim != 4 or key.shape[:3] != value.shape[:3] or 0 in key.shape:
            raise UsageError(
                "A cache takes non-empty keys and values of shape [batch, tokens, heads, width], "
                f"not {list(key.shape)} and {list(value.shape)}."
            )
        if paddle.is_grad_enabled() and not (key.stop_gradient and value.stop_gradient):
            raise UsageError("A cache records no gradient. Decode under paddle.no_grad().")
        keys = self._keys.append(key, self.length)
        values = self._values.append(value, self.length)
        self.length += key.shape[1]
        return keys, values
