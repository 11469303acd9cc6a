"""Attention on Paddle's operators, with the scores held whole."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from vendor_layers.ops.attention import masks
from vendor_layers.tensors import substitutes
from vendor_layers.tensors.dtypes import cast, widened


def attend(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> Tensor:
    return written_out(query, key, value, causal, mask, scale)[0]


def written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    mask: Tensor | None,
    scale: float,
    dropout: float = 0.0,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    batch, queries, heads, _ = query.shape
    keys, key_heads = key.shape[1:3]
    q, k, v = (widened(x).transpose([0, 2, 1, 3]) for x in (query, key, value))
    # The queries of all the heads that share a key head become the rows of one product.
    grouped = (q * scale).reshape([0, key_heads, -1, q.shape[3]])
    scores = paddle.matmul(grouped, k, transpose_y=True).reshape([batch, heads, queries, keys])
    scores = widened(scores)  # under auto_cast
    bias = None if mask is None else masks.as_bias(mask, scores.dtype)
    if causal:
        future = masks.as_bias(masks.causal_visibility(queries, keys), scores.dtype)
        bias = future if bias is None else bias + future
    # Written out: Paddle's CPU softmax swallows NaN, and gives hidden keys a weight of e^-64.
    scores = scores if bias is None else scores + bias
    peak = scores.detach().max(-1, keepdim=True)
    blind = peak == -math.inf
    weights = (scores - paddle.where(blind, paddle.zeros_like(peak), peak)).exp()
    total = weights.sum(-1, keepdim=True) + blind.astype(weights.dtype)
    weights = weights / total
    if dropout:
        weights = paddle.nn.functional.dropout(weights, dropout)
    out = paddle.matmul(weights.reshape([batch, key_heads, -1, keys]), v)
    out = out.reshape([batch, heads, queries, v.shape[3]]).transpose([0, 2, 1, 3])
    return cast(out, query.dtype), (substitutes.log(total) + peak).squeeze(
        -1
    ) if return_lse else None
