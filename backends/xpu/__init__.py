"""Kunlunxin XPUs, through the `paddle_xpu` extension. Tested against a stand-in only.

The five layer names here are the vendor's classes, or dummies where those are absent.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backend import Device, Refusal
from vendor_layers.backends.native import NativeBackend
from vendor_layers.backends.xpu import extension
from vendor_layers.tensors import cast, dtype_name
from vendor_layers.toolkit import PORTABLE_LAYERS, dummy, guarded, showing_the_cause, tensor_degree

__all__ = ["XpuBackend"]

_FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16)
_OPERATIONS = {"parallel_matmul": "parallel_matmul", "rms_norm": "xpu_rms_norm"}
_DEGREE_KEYWORDS = ("tensor_parallel_degree", "tensor_model_parallel_size")


class XpuBackend(NativeBackend):
    """The backend `xpu`: Kunlunxin's linear layers, output head and RMS norm."""

    devices = ("xpu",)
    priority = 10

    def probe(self, device: Device) -> Refusal | None:
        # Only the extension matters here: the resolver has checked the device, unless forced.
        self._symbols = {name: extension.find(name) for name in extension.SYMBOLS}
        if all(isinstance(symbol, Refusal) for symbol in self._symbols.values()):
            return self._symbols["Linear"]
        return super().probe(device)

    def implementation(self, operation: str) -> str | Refusal | None:
        if operation not in _OPERATIONS:
            return super().implementation(operation)
        symbol = self._symbols[_OPERATIONS[operation]]
        if isinstance(symbol, Refusal):
            return self._paddles(operation) or symbol
        return f"paddle_xpu's {_OPERATIONS[operation]}"

    def layer(self, name: str, portable: type) -> type | Refusal:
        symbol = self._symbols.get(name)
        if symbol is None:
            return portable
        return symbol if isinstance(symbol, Refusal) else guarded(symbol, portable, __name__)

    def parallel_matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, transpose: bool, gather: bool
    ) -> Tensor | Refusal:
        matmul = self._symbols["parallel_matmul"]()
        accepted = inspect.signature(getattr(matmul, "forward", matmul)).parameters
        degree = tensor_degree()
        return matmul(
            x,
            weight,
            bias=bias,
            transpose_y=transpose,
            tensor_parallel_output=not gather,
            training=paddle.is_grad_enabled(),
            **{keyword: degree for keyword in _DEGREE_KEYWORDS if keyword in accepted},
        )

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor | Refusal:
        if isinstance(self._symbols["xpu_rms_norm"], Refusal):
            return super().rms_norm(x, weight, epsilon)
        if x.dtype not in _FLOATS or weight.dtype not in _FLOATS:
            return Refusal(f"xpu_rms_norm does not take {dtype_name(x.dtype)}", "Use float32.")
        dtype = x.dtype if x.dtype == weight.dtype else paddle.float32
        y = self._symbols["xpu_rms_norm"](cast(x, dtype), cast(weight, dtype), epsilon)[0]
        return cast(y, x.dtype)


@functools.cache
def _exported(name: str) -> type:
    symbol, portable = extension.find(name), PORTABLE_LAYERS[name]
    if isinstance(symbol, Refusal):
        return dummy(name, __name__, portable, symbol)
    return guarded(symbol, portable, __name__)


def __getattr__(name: str) -> Any:
    # The vendor spells the sequence-parallel classes with and without a prefix.
    plain = name.removeprefix("XPU")
    if plain in extension.LAYERS:
        with showing_the_cause(f"{__name__}.{name}"):
            return _exported(plain)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
