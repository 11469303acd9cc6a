"""What a backend does so that a step can be replayed, as a device's graphs do. No Paddle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle import Tensor

    from vendor_layers.backend.refusal import Refusal


class Recording:
    """One call, which really runs while it is watched, whether or not it can be replayed."""

    def watching(self, arguments: Sequence[Tensor]) -> AbstractContextManager[None]:
        """The block within which the backend records this thread's kernel calls.

        `arguments` are the call's tensors. A replay gets others, of the same shapes and strides.
        """
        raise NotImplementedError

    def add(self, a: Tensor, b: Tensor) -> Tensor | None:
        """`a + b` on record, or None to leave it to Paddle."""
        return None

    def copy(self, source: Tensor, result: Tensor) -> None:
        """Paddle has just copied the view `source` to `result`. Record that, if it can be."""

    def append(self, cache: Tensor, x: Tensor, length: int) -> bool:
        """`cache[:, length:] = x` on record. Attention then reads as far as a replay has written.

        Returns whether it was done.
        """
        raise NotImplementedError

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`function(x)`, a collective, to be called again at each replay."""
        raise NotImplementedError

    def finish(self, outputs: Sequence[Tensor]) -> Refusal | None:
        """Why a replay might not give what a call would, if so."""
        raise NotImplementedError

    def move(self, caches: Sequence[Tensor]) -> None:
        """From now on, use these in place of the caches that `append` was given, in that order.

        They are contiguous, and differ from those in nothing but their place and capacity.
        """
        raise NotImplementedError

    def replay(self, arguments: Sequence[Tensor], lengths: Sequence[int]) -> None:
        """With a new `length` for each `append`. The results go where the recorded ones went."""
        raise NotImplementedError


active: ContextVar[Recording | None] = ContextVar("recording", default=None)
