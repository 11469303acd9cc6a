"""Tensors whose memory a kernel may take for their gradient."""

from __future__ import annotations

from paddle import Tensor

_MARK = "vendor_is_disposable"


def mark_disposable(x: Tensor) -> None:
    """Promise that nothing reads `x` once the backward of its one use has begun."""
    setattr(x, _MARK, True)


def is_disposable(x: Tensor) -> bool:
    """Whether a kernel that is given `x` may write the gradient of `x` over it."""
    return hasattr(x, _MARK)
