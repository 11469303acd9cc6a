"""The keys and values of earlier tokens, for decoding."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backend import recording
from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.operators import first_steps, kernel_dtypes, write_steps
from vendor_layers.tensors.dtypes import dtype_name, require_local

_FIRST_CAPACITY = 256
Kind = list[Any]  # batch, heads, width, dtype
Kinds = tuple[Kind, Kind]  # of keys and of values
# `Replay` is told the cache, the number of new tokens and the results, which it may replace.
on_append: ContextVar[Callable[..., Any] | None] = ContextVar("on_append", default=None)


def _can_write_in_place(x: Tensor) -> bool:
    """Ascend cannot in bfloat16, and Paddle would take the whole block to the CPU and back."""
    if not x.place.is_custom_place():
        return True
    known = kernel_dtypes("set_value_with_tensor", x.place.custom_device_type())
    return dtype_name(x.dtype) in known


def _kind_of(x: Tensor) -> Kind:
    batch, _, heads, width = x.shape
    return [batch, heads, width, x.dtype]


class _Growing:
    """`[batch, sequence, heads, width]` in a block that doubles, so appending copies one step.

    No token is ever overwritten, since earlier results and copies may share the block. One that is
    given a block has a capacity of 0, and so moves at its next append.
    """

    def __init__(self, block: Any = None) -> None:
        self._block, self.capacity = block, 0
        self.kind: Kind = [] if block is None else _kind_of(block)

    def first(self, length: int) -> Any:
        if not length:
            return None
        return self._block if length == self._block.shape[1] else first_steps(self._block, length)

    def reserve(self, kind: Kind, length: int, steps: int) -> Tensor:
        """The block, with its first `length` tokens and room for `steps` more."""
        if length + steps > self.capacity or not length:
            batch, heads, width, dtype = kind
            capacity = max(2 * (length + steps), _FIRST_CAPACITY)
            block = paddle.empty([batch, capacity, heads, width], dtype)
            if length:
                write_steps(block, self.first(length), 0, length)
            self._block, self.capacity, self.kind = block, capacity, kind
        return self._block

    def append(self, x: Tensor, length: int) -> Tensor:
        stop = length + x.shape[1]
        if _can_write_in_place(x):
            block, recorder = self.reserve(_kind_of(x), length, x.shape[1]), recording.active.get()
            if recorder is None or not recorder.append(block, x, length):
                write_steps(block, x, length, stop)
            return first_steps(block, stop)
        self._block = paddle.concat([self.first(length), x] if length else [x], axis=1)
        self.capacity, self.kind = 0, _kind_of(x)
        return self._block.detach()


class Tokens:
    """What a cache holds. `Replay` reserves room here, and has its kernels write the tokens."""

    def __init__(self, keys: Tensor | None = None, values: Tensor | None = None) -> None:
        self.length = 0 if keys is None else keys.shape[1]
        self.keys, self.values = _Growing(keys), _Growing(values)

    @property
    def kinds(self) -> Kinds:
        return self.keys.kind, self.values.kind

    def takes(self, kinds: Kinds) -> bool:
        return not self.length or kinds == self.kinds

    def first(self, length: int) -> tuple[Any, Any]:
        return self.keys.first(length), self.values.first(length)

    def reserve(self, kinds: Kinds, steps: int) -> tuple[Tensor, Tensor]:
        keys = self.keys.reserve(kinds[0], self.length, steps)
        return keys, self.values.reserve(kinds[1], self.length, steps)

    def _copies(self) -> list[Tensor]:
        """Without the room after the tokens, which holds whatever was in that memory before."""
        return [x.clone().contiguous() for x in self.first(self.length) if x is not None]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tokens:
        return Tokens(*self._copies())

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_arrays, tuple(x.numpy() for x in self._copies())


def _from_arrays(*arrays: Any) -> Tokens:
    """On the current device. Paddle takes uint16 for the bfloat16 that it gave as such."""
    return Tokens(*map(paddle.to_tensor, arrays))


class KeyValueCache:
    """One attention layer's cache. It records no gradient.

    A copy, shallow or deep, goes on independently. Neither an append nor a cut changes the keys and
    values that an earlier append has returned. Do not write to those: they may be the cache's own.
    """

    def __init__(self) -> None:
        self._tokens = Tokens()

    @property
    def length(self) -> int:
        """How many tokens it holds. Set it to fewer to forget the later ones."""
        return self._tokens.length

    @length.setter
    def length(self, length: int) -> None:
        try:
            wanted = -1 if isinstance(length, bool) else operator.index(length)
        except TypeError:
            wanted = -1
        if not 0 <= wanted <= self.length:
            raise UsageError(
                f"This cache holds {self.length} tokens, so its length can be set to a whole "
                f"number from 0 to {self.length}, and not to {length!r}. Only append adds tokens."
            )
        if wanted < self.length:
            self._tokens = Tokens(*self._tokens.first(wanted))

    @property
    def room(self) -> int:
        """How many more tokens fit before it moves to other memory."""
        return max(0, self._tokens.keys.capacity - self.length)

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add `[batch, new tokens, heads, width]`, and return all the keys and values so far."""
        require_local("A cache", key, value)
        k, v = key.shape, value.shape
        if len(k) != 4 or len(v) != 4 or k[:3] != v[:3] or 0 in k or 0 in v:
            raise UsageError(
                "A cache takes non-empty keys and values of shape [batch, tokens, heads, width], "
                f"not {list(k)} and {list(v)}."
            )
        if paddle.is_grad_enabled() and not (key.stop_gradient and value.stop_gradient):
            raise UsageError("A cache records no gradient. Decode under paddle.no_grad().")
        tokens, kinds = self._tokens, (_kind_of(key), _kind_of(value))
        if not tokens.takes(kinds):
            raise UsageError(
                f"This cache holds keys and values of {tokens.kinds} (batch, heads, width, dtype), "
                f"not {kinds}. Use a new cache for each batch and layer."
            )
        so_far = tokens.keys.append(key, tokens.length), tokens.values.append(value, tokens.length)
        tokens.length += k[1]
        return so_far if (watcher := on_append.get()) is None else watcher(self, k[1], so_far)

    def __copy__(self) -> KeyValueCache:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _tokens=Tokens(*self._tokens.first(self.length)))
        return twin


def tokens_of(cache: KeyValueCache) -> Tokens:
    return vars(cache)["_tokens"]
