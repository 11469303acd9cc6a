"""The keys and values of earlier tokens, for decoding."""

from __future__ import annotations

import paddle
from paddle import Tensor, _C_ops

from vendor_layers.errors import UsageError

_FIRST_CAPACITY = 64


class _Growing:
    """`[sequence, batch, heads, width]` in a block that doubles, so appending copies one step."""

    def __init__(self) -> None:
        self._block: Tensor | None = None

    def append(self, x: Tensor, length: int) -> Tensor:
        batch, steps, *head = x.shape
        stop = length + steps
        block = self._block
        if block is not None and (
            list(block.shape)[1:] != [batch, *head] or block.dtype != x.dtype
        ):
            raise UsageError(
                f"This cache holds {list(block.shape)[1:]} (batch, heads, width) of {block.dtype}, "
                f"not {[batch, *head]} of {x.dtype}. Use a new cache for each batch and layer."
            )
        if block is None or stop > block.shape[0]:
            self._block = paddle.empty([max(2 * stop, _FIRST_CAPACITY), batch, *head], x.dtype)
            if block is not None and length:
                self._block._slice(0, length).copy_(block._slice(0, length), False)
            block = self._block
        if batch == 1 or steps == 1:  # then both orders are the same memory
            rows = _C_ops.reshape(x, [steps, batch, *head])
        else:
            rows = x.transpose([1, 0, 2, 3])
        block._slice(length, stop).copy_(rows.contiguous(), False)
        return _C_ops.transpose(block._slice(0, stop), [1, 0, 2, 3])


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
