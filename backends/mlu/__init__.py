"""Cambricon MLUs, through the `paddle-custom-mlu` plug-in. Tested on the emulator only."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

from paddle import Tensor

from vendor_layers.backends.adapters import HALF_ROTATION
from vendor_layers.backends.table import Operator, TableBackend
from vendor_layers.paddle_internals.operators import plugin_operators
from vendor_layers.tensors import cast

__all__ = ["MluBackend"]

_DTYPES = ("float32", "float16")  # those that the vendor tests


def _rms_norm(norm: Callable[..., Any], x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return norm(x, cast(weight, x.dtype), epsilon)[0]


def _rotary(rope: Callable[..., Any], x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    # It reshapes the tensors that it is given to [S, D], so it must not get the caller's.
    return rope(x, *(cast(table, x.dtype).flatten(0, 2) for table in (cos, sin)))[0]


class MluBackend(TableBackend):
    """The backend `mlu`: Cambricon's RMS norm and rotary embedding."""

    devices = ("mlu",)
    priority = 10
    package = "the MLU plug-in"
    install = "Install the paddle_custom_mlu wheel that was built for this paddlepaddle."
    operators: ClassVar = {
        "rms_norm": Operator("rms_norm_mlu", _rms_norm, _DTYPES, gradients=2),
        "rotary_mul": Operator("fused_rope", _rotary, _DTYPES, gradients=1, limits=HALF_ROTATION),
    }

    def load(self) -> SimpleNamespace:
        return SimpleNamespace(**plugin_operators())  # the vendor ships no Python for them
