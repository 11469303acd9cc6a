"""A stand-in for the module of fused operators that is installed beside `paddle_xpu`."""

from __future__ import annotations

import paddle
from paddle_xpu import calls


def xpu_rms_norm(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float, /) -> list[paddle.Tensor]:
    """`[y, rstd]`, over the last axis. Public callers use only `y`."""
    if x.dtype != weight.dtype:
        raise ValueError(f"x is {x.dtype} but weight is {weight.dtype}. Cast x first.")
    if x.dtype not in (paddle.float32, paddle.float16, paddle.bfloat16):
        raise ValueError(f"x must be float32, float16 or bfloat16, not {x.dtype}.")
    if x.ndim == 0 or list(weight.shape) != [x.shape[-1]]:
        raise ValueError(f"weight {list(weight.shape)} must match the end of x {list(x.shape)}.")
    calls["xpu_rms_norm"] += 1
    wide = x.astype("float32")
    rstd = paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + epsilon)
    return [(wide * rstd * weight.astype("float32")).astype(x.dtype), rstd.detach()]
