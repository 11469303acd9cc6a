"""Attention on the flash kernels of Paddle's XPU build, within what their source promises."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionOptions, AttentionResult, Refusal
from vendor_layers.backends import adapters, flash
from vendor_layers.paddle_internals import operators
from vendor_layers.tensors import cast

# The kernels' own library is closed, so we keep to the widths that flash attention has elsewhere.
_WIDTHS = range(8, 257, 8)
# Finite, as in PaddleNLP's masks for an XPU: a block of keys that is all -inf may give NaN.
_HIDDEN = -1.7e38


def refusal(query: Tensor, value: Tensor, mask: Tensor | None) -> Refusal | None:
    if query.shape[3] not in _WIDTHS or value.shape[3] not in _WIDTHS:
        return Refusal("an XPU's flash attention is used for widths of 8, 16 and so on up to 256")
    if mask is not None and not mask.stop_gradient and paddle.is_grad_enabled():
        return Refusal("flash attention gives its mask no gradient", "Detach it.")
    return None


def plain(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> Tensor:
    (batch, queries, heads, _), keys, dtype = query.shape, key.shape[1], query.dtype
    is_square = queries == keys  # or the source does not say how causal queries are aligned
    if not adapters.can_rescale(query, scale):
        wide = (cast(x, paddle.float32) for x in (query, key, value))
        return cast(plain(*wide, causal, mask, scale), dtype)  # type: ignore[call-arg]
    if mask is None and (is_square or not causal):
        return _flash(query, key, value, causal, None, scale)
    # The kernel adds a mask of the queries' dtype, and float16 cannot hide a large score.
    is_bool = mask is None or mask.dtype == paddle.bool
    keeps = dtype == paddle.bfloat16 and (mask is None or is_bool or mask.dtype == dtype)
    work = dtype if keeps else paddle.float32
    bias = paddle.zeros([1], work)
    if mask is not None and not is_bool:
        bias = cast(mask.detach(), work)
        bias, mask = bias.clip(min=_HIDDEN / 2), bias != -math.inf
    visible = adapters.visible_keys(queries, keys, causal, mask)
    shape = [batch, heads if visible.shape[1] > 1 else 1, queries, keys]  # it broadcasts no more
    visible = visible.expand(shape)
    bias = paddle.where(visible, bias.expand(shape), paddle.full(shape, _HIDDEN, work))
    inputs = (cast(x, work) for x in (query, key, value))
    out = _flash(*inputs, causal and is_square, bias, scale)  # type: ignore[call-arg]
    return cast(adapters.zero_where_blind(out, visible.any(3, keepdim=True)), dtype)


def _flash(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, bias: Tensor | None, scale: float
) -> Tensor:
    inputs = adapters.all_or_none_trained(adapters.rescaled(query, scale), key, value)
    return operators.flash_attention(*inputs, causal, bias)  # type: ignore[call-arg]


def block_refusal(query: Tensor, value: Tensor, options: AttentionOptions) -> Refusal | None:
    if options.is_packed:
        return Refusal("an XPU's flash attention takes a block's documents and window in pieces")
    if options.mask is not None and options.mask.dtype != paddle.bool:
        return Refusal(
            "an XPU's log-sum-exp is one number, which a large bias would make inexact",
            "Pass a mask of bools.",
        )
    return refusal(query, value, None)


def _for_a_block(query: Tensor, key: Tensor, options: AttentionOptions) -> tuple[Any, Any, Any]:
    """The dtype to compute in, the kernel's bias or None, and which queries then see a key."""
    is_narrow = query.dtype == paddle.float16 and options.mask is not None
    work = (
        paddle.float32
        if is_narrow or not adapters.can_rescale(query, options.scale)
        else query.dtype
    )
    if options.mask is None:
        return work, None, None
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    visible = adapters.visible_keys(queries, keys, options.causal, options.mask)
    shape = [batch, heads if visible.shape[1] > 1 else 1, queries, keys]
    visible = visible.expand(shape)
    bias = paddle.where(visible, paddle.zeros(shape, work), paddle.full(shape, _HIDDEN, work))
    return work, bias, visible.any(3, keepdim=True)


def block(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> AttentionResult:
    work, bias, sees_any = _for_a_block(query, key, options)
    found = flash.block(cast(query, work), cast(key, work), cast(value, work), options, bias)
    found = found._replace(out=cast(found.out, query.dtype))
    return found if sees_any is None else adapters.nothing_where_blind(found, sees_any)


def block_gradients(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    whole: AttentionResult,
    grad: Tensor,
) -> Sequence[Tensor]:
    work, bias, _ = _for_a_block(query, key, options)
    q, k, v, out, grad = (cast(x, work) for x in (query, key, value, whole.out, grad))
    found = flash.block_gradients(q, k, v, options, whole._replace(out=out), grad, bias)
    return [cast(x, query.dtype) for x in found]


def documents(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """The offsets stay on the host, where the kernel reads them."""
    packed = options.documents
    assert packed is not None
    if (scale := options.scale) <= 0:  # it would take 0 for the default
        query, scale = query * scale, 1.0
    rows = adapters.all_or_none_trained(*(x.flatten(0, 1) for x in (query, key, value)))
    offsets = paddle.to_tensor(packed.offsets, "int32", paddle.CPUPlace())
    out = operators.packed_flash_attention(rows, offsets, packed.longest, scale, options.causal)
    return out.reshape([*query.shape[:3], value.shape[3]])


def window(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Each key is hidden from the query at which its window or its document ends."""
    (batch, length), packed = query.shape[:2], options.documents
    assert options.window is not None
    ends = np.minimum(np.arange(length) + options.window, length)[None].repeat(batch, 0)
    if packed is not None:
        own = np.repeat(packed.offsets[1:], packed.lengths).reshape(batch, length)
        ends = np.minimum(ends, own - length * np.arange(batch)[:, None])
    ends = operators.sent_to_device(ends.reshape(batch, 1, length, 1), "int32")
    inputs = adapters.all_or_none_trained(adapters.rescaled(query, options.scale), key, value)
    return operators.causal_flashmask_attention(inputs, ends)
