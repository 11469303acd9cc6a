"""The precision of matmuls over float32 tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vendor_layers.errors import UsageError

_PRECISIONS = ("float32", "bfloat16")
_current: ContextVar[str] = ContextVar("matmul_precision", default="float32")
current_precision = _current.get
"""Returns what `matmul_precision` has set: "float32" or "bfloat16"."""


@contextmanager
def at_precision(precision: str) -> Iterator[None]:
    """Sets it for a block. Users call `training.precision.matmul_precision`, which does more."""
    if precision not in _PRECISIONS:
        raise UsageError(f"Unknown matmul precision {precision!r}. Use one of {_PRECISIONS}.")
    token = _current.set(precision)
    try:
        yield
    finally:
        _current.reset(token)
