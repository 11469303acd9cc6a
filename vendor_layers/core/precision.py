"""The precision of matmuls over float32 tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vendor_layers.errors import UsageError

_PRECISIONS = ("float32", "bfloat16")
_current: ContextVar[str] = ContextVar("matmul_precision", default="float32")
current_precision = _current.get


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Run our layers' float32 matmuls on "bfloat16" operands, or on "float32" ones again.

    Inputs, parameters, outputs and gradients stay float32. A backward pass uses the precision of
    its forward pass, wherever it is called. Use this on CPU, where `paddle.amp.auto_cast` does
    nothing. There it also covers attention's products, and the activations that backward keeps.
    """
    if precision not in _PRECISIONS:
        raise UsageError(f"Unknown matmul precision {precision!r}. Use one of {_PRECISIONS}.")
    token = _current.set(precision)
    try:
        yield
    finally:
        _current.reset(token)
