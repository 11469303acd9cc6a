"""What the operations share: a check of their arguments, and their result for empty ones."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.tensors.dtypes import dtype_name
from vendor_layers.tensors.function import Function, Saved

_FLOATS = (paddle.float32, paddle.bfloat16, paddle.float16, paddle.float64)


def require_floats(operation: str, **tensors: Any) -> None:
    if not paddle.in_dynamic_mode():
        return
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.dtype not in _FLOATS:
            found = dtype_name(x.dtype) if isinstance(x, Tensor) else type(x).__name__
            raise UsageError(f"{operation} needs a floating-point tensor for {name}, not {found}.")


def zeros_from(shape: list[int], *inputs: Tensor | None) -> Tensor:
    """The result when some input is empty. It stays in the graph, so that backward still runs."""
    return _Zeros(shape)(*[x for x in inputs if x is not None])


class _Zeros(Function):
    twice = True

    def __init__(self, shape: list[int]) -> None:
        self._shape = shape

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        self._like = [(x.shape, x.dtype) for x in inputs]
        return paddle.zeros(self._shape, inputs[0].dtype), ()

    def backward(self, saved: Any, *grads: Tensor) -> list[Tensor]:
        return [paddle.zeros(*like) for like in self._like]
