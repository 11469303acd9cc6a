"""What the operations share: argument checks, the backend's turn, and 16-bit arithmetic."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.comm.base import dtype_name
from vendor_layers.errors import UsageError
from vendor_layers.resolver import resolve
from vendor_layers.tensors.function import Function, Saved

_HALVES = (paddle.float16, paddle.bfloat16)
_FLOATS = (paddle.float32, paddle.bfloat16, paddle.float16, paddle.float64)


def require_floats(operation: str, **tensors: Any) -> None:
    if not paddle.in_dynamic_mode():
        return
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in _FLOATS:
            found = (
                dtype_name(tensor.dtype) if isinstance(tensor, Tensor) else type(tensor).__name__
            )
            raise UsageError(f"{operation} needs a floating-point tensor for {name}, not {found}.")


def attempt(operation: str, first: Tensor, *others: Any) -> Any:
    """The backend's result, or None. Static graphs and empty tensors take the portable form."""
    if not paddle.in_dynamic_mode() or 0 in first.shape:
        return None
    return resolve().attempt(operation, first, *others)


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else x.astype(dtype)


def widened(x: Tensor) -> Tensor:
    """The portable forms compute in at least float32, and round once."""
    return x.astype("float32") if x.dtype in _HALVES else x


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
