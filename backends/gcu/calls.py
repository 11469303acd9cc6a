"""Our arguments, in the forms that Enflame's operators take."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backends.adapters import rescaled, visible_keys, zero_where_blind
from vendor_layers.tensors import cast

Vendors = Callable[..., Any]


def _rows(x: Tensor) -> Tensor:
    return x.reshape([-1, x.shape[-1]])


def rms_norm(norm: Vendors, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return norm(_rows(x), cast(weight, x.dtype), epsilon).reshape(x.shape)


def add_norm(
    norm: Vendors, x1: Tensor, x2: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    both = norm(_rows(x1), _rows(x2), cast(weight, x1.dtype), epsilon)
    y, total = (out.reshape(x1.shape) for out in both)
    return y, (total.astype("float32").square().mean(-1, keepdim=True) + epsilon).rsqrt(), total


def rotary(rope: Vendors, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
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


def attention(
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
    visible = visible_keys(queries, keys, causal, mask).expand(bias.shape)
    lowest = paddle.finfo(bias.dtype).min  # above which a key that is merely padded must stay
    bias = paddle.where(visible, bias.clip(min=0.75 * lowest), paddle.full_like(bias, lowest))
    if (group := heads // key.shape[2]) > 1:
        key, value = (x.unsqueeze(3).tile([1, 1, 1, group, 1]).flatten(2, 3) for x in (key, value))
    out = flash(rescaled(query, scale), key, value, bias, 0.0, False, True)
    return zero_where_blind(out, visible.any(-1, keepdim=True))
