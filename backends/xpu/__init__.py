"""Kunlunxin XPUs: the fused kernels of Paddle's XPU build, and `paddle_xpu` if it is installed.

It has run only on the emulator. The five layer names here are the vendor's classes, or dummies
where those are absent.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import paddle
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.backend import AttentionOptions, AttentionResult, Device, Refusal
from vendor_layers.backends import adapters
from vendor_layers.backends.native import NativeBackend
from vendor_layers.backends.xpu import attention, experts, extension
from vendor_layers.comm import Communicator
from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.tensors import cast, dtype_name
from vendor_layers.toolkit import PORTABLE_LAYERS, dummy, guarded, showing_the_cause, tensor_degree

__all__ = ["XpuBackend"]

_FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16)
_VENDORS = {"parallel_matmul": "parallel_matmul", "rms_norm": "xpu_rms_norm"}
_PADDLES = {
    "packed_attention": ("flash_attn_unpadded", "flash_attn_unpadded_grad"),
    "window": ("flashmask_attention", "flashmask_attention_grad"),
    "parallel_cross_entropy": ("c_softmax_with_cross_entropy", "c_softmax_with_cross_entropy_grad"),
    "moe_token_unpermute": ("moe_combine",),
}
_DEGREE_KEYWORDS = ("tensor_parallel_degree", "tensor_model_parallel_size")


class XpuBackend(NativeBackend):
    """The backend `xpu`. A kernel that the chip's list lacks is left to the portable path."""

    devices = ("xpu",)
    priority = 10
    _kernels: ClassVar[Mapping[str, tuple[str, ...]]] = {**NativeBackend._kernels, **_PADDLES}  # noqa: SLF001

    def probe(self, device: Device) -> Refusal | None:
        if device.type != "xpu":
            return Refusal(f"it serves xpu, and the device is {device.type}", extension.INSTALL)
        self._symbols = {}
        if extension.is_installed():
            self._symbols = {name: extension.find(name) for name in extension.SYMBOLS}
        return super().probe(device)

    def implementation(self, operation: str) -> str | Refusal | None:
        if operation not in (*_VENDORS, *self._kernels):
            return super().implementation(operation)
        symbol = self._symbols.get(_VENDORS.get(operation, ""))
        if symbol is None or isinstance(symbol, Refusal):
            return self._paddles(operation) or symbol
        return f"paddle_xpu's {_VENDORS[operation]}"

    def notes(self) -> list[str]:
        notes = [
            "An XPU rounds the factors of float32 products, to TF32 on a P800. For exact float32, "
            "set XPU_PADDLE_FC_FLOAT=1 and XPU_PADDLE_FA_TGEMM_FLOAT=1.",
            "BKCL runs on the compute stream, so no collective overlaps with computation.",
        ]
        absent = (
            "paddle_xpu is not installed, so the linear layers and the head are the portable ones."
        )
        if isinstance(norm := self._symbols.get("xpu_rms_norm"), Refusal):
            notes.append(f"paddle_xpu's norm is not used: {norm.reason}.")
        return notes if self._symbols else [*notes, absent]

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

    def parallel_cross_entropy(
        self, logits: Tensor, target: Tensor, ignore_index: int, comm: Communicator
    ) -> Tensor | Refusal:
        if refusal := self._refuse_dtype("parallel_cross_entropy", logits):
            return refusal
        target = target.unsqueeze(1)
        with without_autocast():
            # The source does not say that the gradient of an ignored row of NaN is 0.
            logits = paddle.where(target != ignore_index, logits, paddle.zeros([], logits.dtype))
            return operators.parallel_cross_entropy(logits, target, ignore_index, comm.group)[:, 0]

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor | Refusal:
        if x.dtype not in _FLOATS or weight.dtype not in _FLOATS:
            return Refusal(f"an XPU's norm does not take {dtype_name(x.dtype)}", "Use float32.")
        dtype = x.dtype if x.dtype == weight.dtype else paddle.float32
        inputs, norm = (cast(x, dtype), cast(weight, dtype)), self._symbols.get("xpu_rms_norm")
        y = norm(*inputs, epsilon)[0] if callable(norm) else super().rms_norm(*inputs, epsilon)
        return y if isinstance(y, Refusal) else cast(y, x.dtype)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        mask: Tensor | None,
        scale: float,
    ) -> Tensor | Refusal:
        refusal = self._refuse_dtype("attention", query) or attention.refusal(query, value, mask)
        with without_autocast():
            return refusal or attention.plain(query, key, value, causal, mask, scale)

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor | Refusal:
        has_window = options.window is not None
        kernel = "window" if has_window else "packed_attention"
        fits = options.mask is None and query.shape[1] == key.shape[1]
        fits &= not has_window or adapters.can_rescale(query, options.scale)
        if not fits or self._refuse_dtype(kernel, query) or attention.refusal(query, value, None):
            # In pieces on the plain kernel, which gives the reason if it cannot take them either.
            return ops.declarations()["packed_attention"].portable(query, key, value, options)
        with without_autocast():
            run = attention.window if has_window else attention.documents
            return run(query, key, value, options)

    def attention_block(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> AttentionResult | Refusal:
        refusal = self._refuse_dtype("attention", query)
        refusal = refusal or attention.block_refusal(query, value, options)
        return refusal or attention.block(query, key, value, options)

    def attention_block_gradients(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
        whole: AttentionResult,
        grad: Tensor,
    ) -> Sequence[Tensor] | Refusal:
        refusal = self._refuse_dtype("attention", query)
        refusal = refusal or attention.block_refusal(query, value, options)
        return refusal or attention.block_gradients(query, key, value, options, whole, grad)

    def moe_token_unpermute(
        self, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
    ) -> Tensor | Refusal:
        if refusal := self._refuse_dtype("moe_token_unpermute", permuted_tokens):
            return refusal
        if probs is None:
            probs = paddle.ones(sorted_indices.shape, permuted_tokens.dtype)
        return experts.Combine(sorted_indices)(permuted_tokens, probs)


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
