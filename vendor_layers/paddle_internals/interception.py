"""Standing in for one of Paddle's functions, for the length of a block and in one thread."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from paddle import Tensor, _C_ops
from paddle.base import core

_ABSENT = object()


@contextmanager
def intercepted(owner: Any, name: str, instead: Callable[..., Any]) -> Iterator[None]:
    """`instead` gets the original, and then the call's arguments."""
    own, original, thread = (
        vars(owner).get(name, _ABSENT),
        getattr(owner, name),
        threading.get_ident(),
    )
    is_over = False

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if is_over or threading.get_ident() != thread:
            return original(*args, **kwargs)
        return instead(original, *args, **kwargs)

    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        is_over = True
        if vars(owner).get(name) is stand_in:  # else another has wrapped it since
            delattr(owner, name) if own is _ABSENT else setattr(owner, name, own)


def around_backward(instead: Callable[..., Any]) -> AbstractContextManager[None]:
    """Every `backward` goes through this."""
    return intercepted(core.eager, "run_backward", instead)


class AdamWCall(NamedTuple):
    """The arguments with which Paddle's AdamW calls its kernel for one parameter."""

    parameter: Tensor
    grad: Tensor
    rate: Tensor
    moment1: Tensor
    moment2: Tensor
    moment2_max: Tensor | None
    beta1_power: Tensor
    beta2_power: Tensor
    master: Tensor | None
    skip: Tensor | None
    beta1: float
    beta2: float
    epsilon: float
    rate_ratio: float
    decay: float
    has_decay: bool
    is_lazy: bool
    threading_threshold: int
    has_master: bool
    has_global_powers: bool
    is_amsgrad: bool


def around_adamw(take_over: Callable[[AdamWCall], bool]) -> AbstractContextManager[None]:
    """Paddle's kernel runs wherever `take_over` returns False."""

    def kernel(original: Callable[..., Any], *arguments: Any) -> Any:
        return (None,) * 7 if take_over(AdamWCall(*arguments)) else original(*arguments)

    return intercepted(_C_ops, "adamw_", kernel)
