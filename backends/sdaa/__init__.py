"""Tecorigin SDAAs, through the `paddle-sdaa` plug-in. Tested on the emulator only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import paddle
from paddle import Tensor

from vendor_layers.backends.adapters import HALF_ROTATION
from vendor_layers.backends.table import Operator, TableBackend
from vendor_layers.tensors import cast

__all__ = ["SdaaBackend"]

_DTYPES = ("float32",)


def _rms_norm(norm: Callable[..., Any], x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    rows = x.reshape([-1, x.shape[-1]])  # it takes at most four axes
    return norm(rows, cast(weight, x.dtype), epsilon)[0].reshape(x.shape)


def _rotary(rope: Callable[..., Any], x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    # It rotates a query and a key of one shape, and backward needs a gradient for both.
    heads, tables = x.shape[2], (cast(cos, x.dtype), cast(sin, x.dtype))
    halves = paddle.split(paddle.concat([x, x[:, :, :1]], axis=2) if heads % 2 else x, 2, axis=2)
    out = paddle.concat(rope(*halves, *tables), axis=2)
    return out[:, :, :heads] if heads % 2 else out


def _swiglu(swiglu: Callable[..., Any], x: Tensor, y: Tensor | None) -> Tensor:
    joined = x if y is None else paddle.concat([x, y], axis=-1)
    *leading, width = joined.shape
    return swiglu(joined.reshape([1, -1, width])).reshape([*leading, width // 2])


class SdaaBackend(TableBackend):
    """The backend `sdaa`: Tecorigin's RMS norm, rotary embedding and SwiGLU."""

    devices = ("sdaa",)
    priority = 10
    package = "paddle_sdaa"
    install = "Install Tecorigin's paddle-sdaa wheel for this version of paddlepaddle."
    operators: ClassVar = {
        "rms_norm": Operator("custom_fused_rms_norm", _rms_norm, _DTYPES, gradients=2),
        "rotary_mul": Operator(
            "custom_fused_rotary_position_embedding",
            _rotary,
            _DTYPES,
            gradients=1,
            limits=HALF_ROTATION | {"a head width of 128": lambda x, *_: x.shape[-1] == 128},
        ),
        "swiglu": Operator("custom_swiglu", _swiglu, _DTYPES, gradients=2),
    }
