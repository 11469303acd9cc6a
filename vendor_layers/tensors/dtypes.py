"""Dtypes, and the kinds of tensor whose memory we can use."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.operators import kernel_dtypes

HALVES = (paddle.float16, paddle.bfloat16)
# By identity, since printing, hashing or comparing a dtype takes several times as long.
_NAMES = {id(getattr(paddle, name)): name for name in ("float32", "float16", "bfloat16")}


def dtype_name(dtype: Any) -> str:
    """Such as "float32"."""
    return _NAMES.get(id(dtype)) or str(dtype).removeprefix("paddle.")


@functools.cache
def lacks_dtype(dtype: str, device: str) -> bool:
    """Whether an accelerator cannot compute in this 16-bit dtype. On the CPU, we widen it."""
    is_half = dtype in map(dtype_name, HALVES)
    return is_half and device != "cpu" and dtype not in kernel_dtypes("matmul", device)


def cast(x: Any, dtype: Any) -> Any:
    """`x` in `dtype`, with no copy if it has that already. None stays None."""
    # The identity test is far quicker than the comparison.
    return x if x is None or x.dtype is dtype or x.dtype == dtype else x.astype(dtype)


def widened(x: Tensor) -> Tensor:
    """`x` in float32 if it is a 16-bit float."""
    return x.astype("float32") if x.dtype in HALVES else x


def require_local(taker: str, *tensors: object) -> None:
    """Refuse sparse and distributed tensors, whose memory is not what their shape says."""
    for x in tensors:
        if isinstance(x, Tensor) and not x.is_dense():
            if x.is_dist():
                raise UsageError(
                    f"{taker} takes this rank's own values, not a distributed tensor of "
                    "shard_tensor. Pass a plain tensor, or use Paddle's auto-parallel layers."
                )
            raise UsageError(f"{taker} does not take a sparse tensor. Call to_dense() on it first.")
