"""Enflame GCUs, through the `paddle-custom-gcu` plug-in. Tested on the emulator only.

It serves inference: its operators have no gradients, and the plug-in's gradient kernels raise.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.backends import adapters
from vendor_layers.backends.table import Operator, TableBackend
from vendor_layers.paddle_internals.operators import kernel_dtypes
from vendor_layers.tensors import cast

__all__ = ["GcuBackend"]

Vendors = Callable[..., Any]
_FLOATS = ("float32", "float16")  # those that the vendor tests
_ONE_DTYPE = {"addends of one dtype": lambda x1, x2, *_: x1.dtype == x2.dtype}
_ONE_MASK = {
    "one mask for all heads, in bool or float16": lambda query, key, value, causal, mask, scale: (
        mask is None or (mask.shape[1] == 1 and mask.dtype in (paddle.bool, paddle.float16))
    ),
}


def _rows(x: Tensor) -> Tensor:
    return x.reshape([-1, x.shape[-1]])


def _rms_norm(norm: Vendors, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return norm(_rows(x), cast(weight, x.dtype), epsilon).reshape(x.shape)


def _add_norm(
    norm: Vendors, x1: Tensor, x2: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    both = norm(_rows(x1), _rows(x2), cast(weight, x1.dtype), epsilon)
    y, total = (out.reshape(x1.shape) for out in both)
    return y, (total.astype("float32").square().mean(-1, keepdim=True) + epsilon).rsqrt(), total


def _rotary(rope: Vendors, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """It works in place, and has one angle for both values of a pair, where our tables have two.

    So a copy of `x` is turned by the tables' first halves, and another by their second.
    """
    batch, length, _, width = x.shape
    halves = zip(*(_rows(cast(t, x.dtype)).split(2, axis=1) for t in (cos, sin)), strict=True)
    table = paddle.concat([paddle.concat(pair, axis=1) for pair in halves])
    positions = paddle.arange(2 * length).unsqueeze(0).tile([batch, 1])
    no_key = paddle.zeros([batch, 2 * length, 1, width], x.dtype)
    both = rope(paddle.concat([x, x], axis=1), no_key, table, positions, True, width)[0]
    return paddle.concat([both[:, :length, :, : width // 2], both[:, length:, :, width // 2 :]], -1)


def _attention(
    flash: Vendors,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    mask: Tensor | None,
    scale: float,
) -> Tensor:
    """It ignores `causal`, needs a float mask, and is tested without grouped heads."""
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    bias = paddle.zeros([batch, 1, queries, keys], query.dtype)
    if mask is not None and mask.dtype != paddle.bool:
        bias, mask = bias + mask, mask != -math.inf
    visible = adapters.visible_keys(queries, keys, causal, mask).expand(bias.shape)
    lowest = paddle.finfo(bias.dtype).min  # above which a key that is merely padded must stay
    bias = paddle.where(visible, bias.clip(min=0.75 * lowest), paddle.full_like(bias, lowest))
    if (group := heads // key.shape[2]) > 1:
        key, value = (x.unsqueeze(3).tile([1, 1, 1, group, 1]).flatten(2, 3) for x in (key, value))
    out = flash(adapters.rescaled(query, scale), key, value, bias, 0.0, False, True)
    return adapters.zero_where_blind(out, visible.any(-1, keepdim=True))


class GcuBackend(TableBackend):
    """The backend `gcu`. Its operators have no gradients, so they serve inference only."""

    devices = ("gcu",)
    priority = 10
    package = "paddle_custom_device.gcu.ops"
    install = "Install the paddle_custom_gcu wheel that was built for this paddlepaddle."
    operators: ClassVar = {
        "rms_norm": Operator("rms_norm_gcu", _rms_norm, _FLOATS, 0),
        "add_rms_norm": Operator("fused_add_rms_norm_op", _add_norm, _FLOATS, 0, _ONE_DTYPE),
        "rotary_mul": Operator(
            "fused_rotary_embedding_gcu", _rotary, ("float32",), 0, adapters.HALF_ROTATION
        ),
        "attention": Operator(
            "fused_sdp_flash_attention_gcu",
            _attention,
            ("float16",),
            0,
            adapters.EQUAL_WIDTHS | adapters.SAFE_SCALE | _ONE_MASK,
        ),
    }

    def training_refusal(self) -> Refusal | None:
        if kernel_dtypes("matmul_grad", self.device.type):  # a later plug-in, which can
            return None
        return Refusal(
            "its plug-in has no matmul_grad or adamw, and nearly all of its other gradient kernels "
            'raise "AOT kernel is unimplemented"',
            "Train on another device, or set VENDOR_LAYERS_DEVICE=cpu. Decoding works here.",
        )
