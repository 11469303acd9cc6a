"""The single-device fused operators. Each computes in float32 and rounds once."""

from __future__ import annotations

from typing import Any

import paddle

from ._support import FLOAT_TYPES, HALF_TYPES, custom_op, require, require_one_type, uninitialised

_ROPE_WIDTH_STEP = 64
_HIDDEN_SCORE = -1e30


class _RmsNorm(paddle.autograd.PyLayer):
    """Written out because gamma's gradient is float32 whatever gamma's type."""

    @staticmethod
    def forward(
        ctx: Any, trainable: list[paddle.Tensor], operands: dict[str, paddle.Tensor], epsilon: float
    ) -> paddle.Tensor:
        x, gamma = operands["x"], operands["gamma"]
        ctx.axes = list(range(x.ndim - gamma.ndim, x.ndim))
        ctx.needed = (not x.stop_gradient, not gamma.stop_gradient)
        wide = x.astype("float32")
        rstd = paddle.rsqrt((wide * wide).mean(ctx.axes, keepdim=True) + epsilon)
        ctx.save_for_backward(x, gamma, rstd)
        operands["rstd"] = rstd  # as an output too, it would keep the graph alive for good
        return (wide * rstd * gamma.astype("float32")).astype(gamma.dtype)

    @staticmethod
    def backward(ctx: Any, y_grad: paddle.Tensor) -> tuple[list[paddle.Tensor]]:
        x, gamma, rstd = ctx.saved_tensor()
        with paddle.amp.auto_cast(enable=False):
            y_grad = y_grad.astype("float32")
            unit = x.astype("float32") * rstd
            scaled = y_grad * gamma.astype("float32")
            x_grad = rstd * (scaled - unit * (scaled * unit).mean(ctx.axes, keepdim=True))
            gamma_grad = (y_grad * unit).reshape([-1, *gamma.shape]).sum(0)
        grads = x_grad.astype(x.dtype), gamma_grad
        return ([grad for grad, needed in zip(grads, ctx.needed, strict=True) if needed],)


@custom_op("rms_norm_npu")
def rms_norm_npu(x: paddle.Tensor, gamma: paddle.Tensor, epsilon: float) -> list[paddle.Tensor]:
    """`[y, rstd]`. `y` has gamma's dtype; `rstd` is float32."""
    require_one_type(FLOAT_TYPES, x=x)
    require_one_type(FLOAT_TYPES, gamma=gamma)
    require(
        gamma.ndim > 0 and list(x.shape)[-gamma.ndim :] == list(gamma.shape),
        f"gamma's shape {list(gamma.shape)} must be the end of x's shape {list(x.shape)}.",
    )
    # One list, because `paddle.grad` on only some of a PyLayer's inputs fails.
    trainable = [tensor for tensor in (x, gamma) if not tensor.stop_gradient] or [x]
    operands = {"x": x, "gamma": gamma}
    return [_RmsNorm.apply(trainable, operands, epsilon), operands["rstd"]]


@custom_op("fused_rope")
def fused_rope(query: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor) -> paddle.Tensor:
    """Half rotation of a `[B, S, N, D]` query. The tables get no gradient."""
    require(
        query.ndim == 4 and query.shape[3] % _ROPE_WIDTH_STEP == 0,
        f"query must be [B, S, N, D] with D a multiple of {_ROPE_WIDTH_STEP}, "
        f"not {list(query.shape)}.",
    )
    table = [1, query.shape[1], 1, query.shape[3]]
    require(
        list(cos.shape) == list(sin.shape) == table,
        f"cos and sin must have shape {table}, not {list(cos.shape)} and {list(sin.shape)}.",
    )
    require_one_type(FLOAT_TYPES, query=query, cos=cos, sin=sin)
    wide = query.astype("float32")
    first, second = paddle.split(wide, 2, axis=3)
    rotated = paddle.concat([-second, first], axis=3)
    output = wide * cos.detach().astype("float32") + rotated * sin.detach().astype("float32")
    return output.astype(query.dtype)


@custom_op("flash_attention_npu")
def flash_attention_2024(
    query: paddle.Tensor,
    key: paddle.Tensor,
    value: paddle.Tensor,
    fixed_seed_offset: paddle.Tensor | None,
    attn_mask: paddle.Tensor | None,
    dropout: float,
    causal: bool,
    return_softmax: bool,
    is_test: bool,
    is_triangle_upper_mask: bool,
) -> list[paddle.Tensor]:
    """Attention over `[B, S, N, D]`. Seven outputs, of which only the first is filled in."""
    return _attention(query, key, value, attn_mask, dropout, causal, is_triangle_upper_mask)


@custom_op("flash_attention_npu")
def flash_attention_2025(
    query: paddle.Tensor,
    key: paddle.Tensor,
    value: paddle.Tensor,
    fixed_seed_offset: paddle.Tensor | None,
    attn_mask: paddle.Tensor | None,
    actual_seq_q_len: list[int] | None,
    actual_seq_kv_len: list[int] | None,
    dropout: float,
    causal: bool,
    return_softmax: bool,
    is_test: bool,
    is_triangle_upper_mask: bool,
    is_varlen: bool,
) -> list[paddle.Tensor]:
    """Attention over `[B, S, N, D]`. Seven outputs, of which only the first is filled in."""
    if is_varlen:
        raise NotImplementedError("is_varlen is not emulated. Pad the sequences and pass a mask.")
    return _attention(query, key, value, attn_mask, dropout, causal, is_triangle_upper_mask)


def _attention(
    query: paddle.Tensor,
    key: paddle.Tensor,
    value: paddle.Tensor,
    mask: paddle.Tensor | None,
    dropout: float,
    causal: bool,
    cuts_future: bool,
) -> list[paddle.Tensor]:
    require_one_type(HALF_TYPES, query=query, key=key, value=value)
    shapes = [list(tensor.shape) for tensor in (query, key, value)]
    require(
        query.ndim == key.ndim == 4
        and shapes[1] == shapes[2]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and query.shape[2] % key.shape[2] == 0,
        "query, key and value must be [B, S, N, D] with one B and D, equal key and value shapes, "
        f"and key heads that divide the query's, not {shapes}.",
    )
    require(dropout == 0, "dropout must be 0: the real kernel applies it in backward only.")
    batch, queries, heads, width = query.shape
    keys = key.shape[1]
    if causal:
        require(
            queries == keys,
            f"causal builds a square mask, which does not fit {queries} queries and {keys} keys. "
            "Pass attn_mask instead.",
        )
        mask = None

    # The query heads that share a key head get an axis of their own, over which keys broadcast.
    q, k, v = (
        tensor.astype("float32")
        .transpose([0, 2, 1, 3])
        .reshape([batch, key.shape[2], -1, tensor.shape[1], width])
        for tensor in (query, key, value)
    )
    grouped = paddle.matmul(q, k, transpose_y=True) * width**-0.5
    scores = grouped.reshape([batch, heads, queries, keys])
    if mask is not None:
        require(mask.dtype == paddle.bool, f"attn_mask must be bool (True hides): {mask.dtype}.")
        leading: tuple[list[int], ...] = ([], [1, 1], [batch, 1], [batch, heads])
        allowed = [[*axes, queries, keys] for axes in leading]
        require(list(mask.shape) in allowed, f"attn_mask must be one of {allowed}: {mask.shape}.")
        scores = _hide(scores, mask)
    if causal or cuts_future:
        scores = _hide(scores, paddle.arange(keys) > paddle.arange(queries).unsqueeze(1))
    weights = paddle.nn.functional.softmax(scores).reshape(grouped.shape)
    output = paddle.matmul(weights, v).reshape([batch, heads, queries, width])
    output = output.transpose([0, 2, 1, 3]).astype(query.dtype)
    return [output, *(uninitialised(paddle.float32) for _ in range(6))]


def _hide(scores: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
    return scores + mask.astype("float32") * _HIDDEN_SCORE
