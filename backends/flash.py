"""Blocks of attention on Paddle's flash kernels, which give and take the log-sum-exp."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionOptions, AttentionResult
from vendor_layers.backends.adapters import rescaled
from vendor_layers.paddle_internals import operators
from vendor_layers.tensors import contiguous

# A GPU's log-sum-exp has its rows rounded up to a tile. In whole tiles, its layout is plain.
_TILE = 128


def _padded(x: Tensor, tokens: int) -> Tensor:
    """Queries of zeros, with a gradient of zeros, change no other. Nor do later causal keys."""
    if tokens == 0:
        return contiguous(x)
    return paddle.concat([x, paddle.zeros([x.shape[0], tokens, *x.shape[2:]], x.dtype)], 1)


def _inputs(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, bias: Tensor | None
) -> tuple[list[Tensor], int]:
    extra = -query.shape[1] % _TILE if bias is None else 0
    keys = [_padded(x, extra * options.causal) for x in (key, value)]
    return [_padded(rescaled(query, options.scale), extra), *keys], extra


def block(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, bias: Tensor | None = None
) -> AttentionResult:
    """`bias` is for an XPU, and takes the place of the mask."""
    inputs, _ = _inputs(query, key, value, options, bias)
    out, lse = operators.flash_block(inputs, options.causal, bias, options.dropout, options.seed)
    out, peak = (x[:, : query.shape[1]] for x in (out, lse.transpose([0, 2, 1]).unsqueeze(-1)))
    return AttentionResult(out, peak, paddle.ones_like(peak))


def block_gradients(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    whole: AttentionResult,
    grad: Tensor,
    bias: Tensor | None = None,
) -> Sequence[Tensor]:
    inputs, extra = _inputs(query, key, value, options, bias)
    lse = _padded(whole.peak + whole.total.log(), extra).squeeze(-1).transpose([0, 2, 1])
    results = _padded(whole.out, extra), contiguous(lse)
    found = operators.flash_block_gradients(
        inputs, options.causal, bias, options.dropout, options.seed, results, _padded(grad, extra)
    )
    dq, dk, dv = (x[:, : like.shape[1]] for x, like in zip(found, (query, key, value), strict=True))
    return rescaled(dq, options.scale), dk, dv
