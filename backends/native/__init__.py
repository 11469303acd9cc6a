"""Paddle's own operators and collectives, on any device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionOptions, AttentionResult, Backend, Device, Refusal
from vendor_layers.backends import flash
from vendor_layers.backends.adapters import NO_OVERFLOW, all_or_none_trained, can_rescale, rescaled
from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.tensors import cast, dtype_name

__all__ = ["NativeBackend"]

_ON_FLASH = ("attention", "attention_block", "attention_block_gradients")
_KERNELS = {
    "fused_matmul_bias": ("fused_gemm_epilogue",),
    "accumulate_weight_gradient": ("fused_linear_param_grad_add",),
    "rms_norm": ("fused_rms_norm_ext", "fused_rms_norm_ext_grad"),
    "rotary_mul": ("fused_rotary_position_embedding", "fused_rotary_position_embedding_grad"),
    "swiglu": ("swiglu", "swiglu_grad"),
    **dict.fromkeys(_ON_FLASH, ("flash_attn", "flash_attn_grad")),
}
_FLASH_WIDTHS = range(8, 257, 8)
# The plug-ins' kernels of that name have other layouts, or ignore `causal` or grouped heads.
_WITH_PADDLES_FLASH = ("gpu", "rocm", "xpu")
_OLDEST_FOR_FLASH = (8, 0)
# The GPU's kernel is registered for more dtypes than it computes.
_NORM_DTYPES = {"float32", "bfloat16"}


class NativeBackend(Backend):
    """Uses a fused operator where Paddle has registered its kernels for the device."""

    priority = 0
    # The Paddle kernels behind each operation, forward and backward.
    _kernels: ClassVar[Mapping[str, tuple[str, ...]]] = _KERNELS

    def probe(self, device: Device) -> Refusal | None:
        self.device = device
        self.accumulates_wider = device.type != "xpu"
        self.accumulates_batches = (
            type(self).accumulate_weight_gradient is NativeBackend.accumulate_weight_gradient
        )
        self._dtypes = {
            operation: set.intersection(
                *(operators.kernel_dtypes(name, device.type) for name in names)
            )
            for operation, names in self._kernels.items()
        }
        self._dtypes["rms_norm"] &= _NORM_DTYPES | ({"float16"} if device.type == "xpu" else set())
        if device.type not in _WITH_PADDLES_FLASH:
            self._dtypes |= {operation: set() for operation in _ON_FLASH}
        return None

    def implementation(self, operation: str) -> str | Refusal | None:
        if getattr(type(self), operation, None) is not getattr(NativeBackend, operation, None):
            return self.name  # a subclass's own
        return self._paddles(operation)

    def _paddles(self, operation: str) -> str | Refusal | None:
        if not self._dtypes.get(operation):
            return None
        if operation in _ON_FLASH and self.device.type == "gpu":
            major, minor = paddle.device.cuda.get_device_capability(self.device.index)
            if (major, minor) < _OLDEST_FOR_FLASH:
                return Refusal(f"flash attention needs SM 8.0, and this GPU has {major}.{minor}")
        return f"Paddle's {self._kernels[operation][0]}"

    def _refuse_dtype(self, operation: str, *tensors: Tensor) -> Refusal | None:
        given = sorted({dtype_name(tensor.dtype) for tensor in tensors})
        known = self._dtypes[operation]
        if len(given) == 1 and given[0] in known:
            return None
        return Refusal(
            f"Paddle's {self._kernels[operation][0]} does not take {' with '.join(given)} here",
            f"Use one of {', '.join(sorted(known))} for all its inputs.",
        )

    def fused_matmul_bias(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | Refusal:
        if refusal := self._refuse_dtype("fused_matmul_bias", x, weight):
            return refusal
        return paddle.incubate.nn.functional.fused_matmul_bias(x, weight, bias.astype(x.dtype))

    def accumulate_weight_gradient(
        self, x: Tensor, grad: Tensor, total: Tensor
    ) -> Tensor | Refusal:
        known = self._dtypes["accumulate_weight_gradient"]
        is_usual = (dtype := x.dtype) is grad.dtype and dtype_name(dtype) in known
        if not is_usual and (refusal := self._refuse_dtype("accumulate_weight_gradient", x, grad)):
            return refusal
        if self.device.type == "xpu":  # whose kernel has one dtype. TF32 holds 16 bits exactly.
            x, grad = cast(x, total.dtype), cast(grad, total.dtype)
        result = operators.add_weight_gradient(x, grad, total)
        if result.data_ptr() != total.data_ptr():
            total.copy_(result, False)
        return total

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor | Refusal:
        if refusal := self._refuse_dtype("rms_norm", x, weight):
            return refusal
        rows = x.reshape([-1, x.shape[-1]])
        if self.device.type == "xpu" and not weight.stop_gradient:
            rows, weight = all_or_none_trained(rows, weight)
        with without_autocast():
            return operators.fused_rms_norm(rows, weight, epsilon).reshape(x.shape)

    def rotary_mul(self, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor | Refusal:
        if refusal := self._refuse_dtype("rotary_mul", x):
            return refusal
        batch = cos.shape[0] if self.device.type == "xpu" else 1  # only its kernel broadcasts
        table = [batch, x.shape[1], 1, x.shape[-1]] if x.ndim == 4 else None
        constant = cos.stop_gradient and sin.stop_gradient
        if not constant or not list(cos.shape) == list(sin.shape) == table:
            return Refusal(
                "Paddle's fused rotary takes [B, S, N, D] with constant [1, S, 1, D] tables",
                "Use that layout.",
            )
        # Paddle takes sin before cos, and its "neox" style means adjacent pairs.
        cos, sin = cast(cos, x.dtype), cast(sin, x.dtype)
        with without_autocast():  # which would narrow float32
            return paddle.incubate.nn.functional.fused_rotary_position_embedding(
                x, sin=sin, cos=cos, use_neox_rotary_style=mode == "interleave"
            )[0]

    def swiglu(self, x: Tensor, y: Tensor | None) -> Tensor | Refusal:
        with without_autocast():
            return self._refuse_dtype("swiglu", x) or operators.swiglu(x, y)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        mask: Tensor | None,
        scale: float,
    ) -> Tensor | Refusal:
        if refusal := self._refuse_flash(query, key, value, AttentionOptions(causal, mask, scale)):
            return refusal
        if self.device.type == "xpu":
            query, key, value = all_or_none_trained(query, key, value)
        with without_autocast():
            return operators.flash_attention(rescaled(query, scale), key, value, causal)

    def attention_block(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> AttentionResult | Refusal:
        refusal = self._refuse_flash(query, key, value, options)
        return refusal or flash.block(query, key, value, options)

    def attention_block_gradients(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
        whole: AttentionResult,
        grad: Tensor,
    ) -> Sequence[Tensor] | Refusal:
        refusal = self._refuse_flash(query, key, value, options)
        return refusal or flash.block_gradients(query, key, value, options, whole, grad)

    def _refuse_flash(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Refusal | None:
        if refusal := self._refuse_dtype("attention", query, key, value):
            return refusal
        if options.is_packed:
            return Refusal("Paddle's flash attention takes documents and windows in pieces")
        width = query.shape[3]
        plain = options.mask is None and (not options.causal or query.shape[1] == key.shape[1])
        if not plain or width not in _FLASH_WIDTHS or value.shape[3] != width:
            return Refusal(
                "Paddle's flash attention is used without a mask, for square causal attention, "
                "and for head widths that are multiples of 8 up to 256"
            )
        if not can_rescale(query, options.scale):
            return Refusal(f"Paddle's flash attention needs {NO_OVERFLOW}")
        return None
