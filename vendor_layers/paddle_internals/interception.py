"""The places at which Paddle's backward, layers and AdamW kernel can be watched or taken over."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from paddle import Tensor, _C_ops
from paddle.base import core
from paddle.optimizer import adamw

BACKWARD = core.eager, "run_backward"  # every `backward` goes through this
LAYER_TABLES = (
    "_parameters",
    "_buffers",
    "_sub_layers",
    "_forward_pre_hooks",
    "_forward_post_hooks",
)
VALUE_READERS = ("numpy", "_getitem_from_offset")  # a tensor's values reach Python through these
_UPDATE_ONE = "_append_optimize_op"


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


def can_reroute_adamw(optimizer: Any) -> bool:
    """Whether this optimizer calls its kernel from Paddle's own, unwrapped method."""
    method = getattr(optimizer, _UPDATE_ONE)
    is_paddles = getattr(method, "__globals__", None) is vars(adamw)
    return is_paddles and _UPDATE_ONE not in vars(optimizer)


@contextmanager
def rerouted_adamw(optimizer: Any, take_over: Callable[[AdamWCall], bool]) -> Iterator[None]:
    """Paddle's kernel runs wherever `take_over` returns False.

    This one optimizer gets a copy of its method that sees another kernel. Paddle stays as it is.
    """

    def kernel(*arguments: Any) -> Any:
        return (None,) * 7 if take_over(AdamWCall(*arguments)) else _C_ops.adamw_(*arguments)

    names = vars(adamw) | {"_C_ops": SimpleNamespace(adamw_=kernel)}
    method = FunctionType(getattr(optimizer, _UPDATE_ONE).__code__, names)
    setattr(optimizer, _UPDATE_ONE, MethodType(method, optimizer))
    try:
        yield
    finally:
        delattr(optimizer, _UPDATE_ONE)
