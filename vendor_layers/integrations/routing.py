"""Repairs the routing of PaddleNLP's mixtures of experts, which fails even in one process."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.integrations.common import Function
from vendor_layers.patching.wrappers import around


class _EarlierPaddle:
    """`paddle` for code that was written for an older one, where two results had other forms."""

    def __getattr__(self, name: str) -> Any:
        return getattr(paddle, name)

    @staticmethod
    def where(condition: Tensor, *args: Any, **kwargs: Any) -> Any:
        """With a condition alone, its indices are columns."""
        found = paddle.where(condition, *args, **kwargs)
        return tuple(x.reshape([-1, 1]) for x in found) if isinstance(found, tuple) else found

    @staticmethod
    def cumsum(x: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
        """It does not widen int32."""
        return paddle.cumsum(x, axis, dtype).astype(dtype or x.dtype)


def paddle_wrapper(module: Any) -> Any:
    return _EarlierPaddle()


@around
def gate_wrapper(init: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """DeepSeek's default method is misspelt, and its gate knows only the right spelling."""
    init(self, *args, **kwargs)
    if self.topk_method == "gready":
        self.topk_method = "greedy"


@around
def dispatch_wrapper(gating: Function, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Paddle passes gradients through a cast to bool, so the router would learn from its mask."""
    capacity, weights, dispatch_mask, *rest = gating(*args, **kwargs)
    return capacity, weights, dispatch_mask.detach(), *rest
