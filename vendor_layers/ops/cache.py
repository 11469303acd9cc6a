"""The keys and values of earlier tokens, for decoding."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, _C_ops

from vendor_layers.errors import UsageError

_FIRST_CAPACITY = 64


class _Growing:
    """`[batch, sequence, heads, width]` in a block that doubles, so appending copies one step."""

    def __init__(self) -> None:
        self._block: Any = None
        self._capacity = 0
        self._kind: list[Any] = []

    def append(self, x: Tensor, length: int) -> Tensor:
        batch, steps, heads, width = x.shape
        kind, stop = [batch, heads, width, x.dtype], length + steps
        if length and kind != self._kind:
            raise UsageError(
                f"This cache holds {self._kind} (batch, heads, width, dtype), not {kind}. "
                "Use a new cache for each batch and layer."
            )
        if stop > self._capacity or not length:
            earlier = self._first(length) if length else None
            self._kind, self._capacity = kind, max(2 * stop, _FIRST_CAPACITY)
            self._block = paddle.empty([batch, self._capacity, heads, width], x.dtype)
            if earlier is not None:
                self._write(earlier, 0, length)
        self._write(x, length, stop)
        return self._first(stop)

    def _write(self, x: Tensor, start: int, stop: int) -> None:
        _C_ops.set_value_with_tensor_(self._block, x, [start], [stop], [1], [1], [], [])

    def _first(self, steps: int) -> Tensor:
        return _C_ops.slice(self._block, [1], [0], [steps], [1], [])


class KeyValueCache:
    """One attention layer's cache. It records no gradient.

    Attributes:
        length: How many tokens it holds, which is the position of the next one.
    """

    def __init__(self) -> None:
        self.length = 0
        self._keys, self._values = _Growing(), _Growing()

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add `[batch, new tokens, heads, width]`, and return all the keys and values so far."""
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
