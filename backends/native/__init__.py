"""Paddle's own operators and collectives, on any device."""

from __future__ import annotations

import paddle
from paddle import Tensor

from vendor_layers.backend import Backend, Device, Refusal
from vendor_layers.paddle_internals import operators
from vendor_layers.tensors import dtype_name

__all__ = ["NativeBackend"]

# The Paddle kernels behind each operation, forward and backward.
_KERNELS = {
    "fused_matmul_bias": ("fused_gemm_epilogue",),
    "accumulate_weight_gradient": ("fused_linear_param_grad_add",),
    "rms_norm": ("fused_rms_norm_ext", "fused_rms_norm_ext_grad"),
    "rotary_mul": ("fused_rotary_position_embedding", "fused_rotary_position_embedding_grad"),
    "swiglu": ("swiglu", "swiglu_grad"),
    "attention": ("flash_attn", "flash_attn_grad"),
}
_FLASH_WIDTHS = range(8, 257, 8)


class NativeBackend(Backend):
    """Uses a fused operator where Paddle has registered its kernels for the device."""

    priority = 0

    def probe(self, device: Device) -> Refusal | None:
        self.device = device
        self._dtypes = {
            operation: set.intersection(
                *(operators.kernel_dtypes(name, device.type) for name in names)
            )
            for operation, names in _KERNELS.items()
        }
        return None

    def implementation(self, operation: str) -> str | Refusal | None:
        if getattr(type(self), operation, None) is not getattr(NativeBackend, operation, None):
            return self.name  # a subclass's own
        return f"Paddle's {_KERNELS[operation][0]}" if self._dtypes.get(operation) else None

    def _refuse_dtype(self, operation: str, *tensors: Tensor) -> Refusal | None:
        given = sorted({dtype_name(tensor.dtype) for tensor in tensors})
        known = self._dtypes[operation]
        if len(given) == 1 and given[0] in known:
            return None
        return Refusal(
            f"Paddle's {_KERNELS[operation][0]} does not take {' with '.join(given)} here",
            f"Use one of {', '.join(sorted(known))} for all its inputs.",
        )

    def fused_matmul_bias(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | Refusal:
        if refusal := self._refuse_dtype("fused_matmul_bias", x, weight):
            return refusal
        return paddle.incubate.nn.functional.fused_matmul_bias(x, weight, bias.astype(x.dtype))

    def accumulate_weight_gradient(
        self, x: Tensor, grad: Tensor, total: Tensor
    ) -> Tensor | Refusal:
        if refusal := self._refuse_dtype("accumulate_weight_gradient", x, grad):
            return refusal
        result = operators.add_weight_gradient(x, grad, total)
        if result.data_ptr() != total.data_ptr():
            total.copy_(result, False)
        return total

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor | Refusal:
        if refusal := self._refuse_dtype("rms_norm", x, weight):
            return refusal
        rows = x.reshape([-1, x.shape[-1]])
        return operators.fused_rms_norm(rows, weight, epsilon).reshape(x.shape)

    def rotary_mul(self, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor | Refusal:
        if refusal := self._refuse_dtype("rotary_mul", x, cos, sin):
            return refusal
        table = [1, x.shape[1], 1, x.shape[-1]] if x.ndim == 4 else None
        constant = cos.stop_gradient and sin.stop_gradient
        if not constant or not list(cos.shape) == list(sin.shape) == table:
            return Refusal(
                "Paddle's fused rotary takes [B, S, N, D] with constant [1, S, 1, D] tables",
                "Use that layout.",
            )
        # Paddle takes sin before cos, and its "neox" style means adjacent pairs.
        return paddle.incubate.nn.functional.fused_rotary_position_embedding(
            x, sin=sin, cos=cos, use_neox_rotary_style=mode == "interleave"
        )[0]

    def swiglu(self, x: Tensor, y: Tensor | None) -> Tensor | Refusal:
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
        if refusal := self._refuse_dtype("attention", query, key, value):
            return refusal
        width = query.shape[3]
        plain = mask is None and (not causal or query.shape[1] == key.shape[1])
        if not plain or width not in _FLASH_WIDTHS or value.shape[3] != width:
            return Refusal(
                "Paddle's flash attention is used without a mask, for square causal attention, "
                "and for head widths that are multiples of 8 up to 256"
            )
        if scale != width**-0.5:
            query = query * (scale * width**0.5)
        flash = paddle.nn.functional.flash_attention.flash_attention
        return flash(query, key, value, causal=causal)[0]
