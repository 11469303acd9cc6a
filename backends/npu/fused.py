"""The plug-in's single-device operators, inside their documented limits."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.tensors import Mapping, cast, dtype_name, view
from vendor_layers.toolkit import causal_visibility

Operator = Callable[..., Any]
_HALVES = (paddle.float16, paddle.bfloat16)
_FLOATS = (*_HALVES, paddle.float32)
_ROPE_WIDTH_STEP = 64
_ARGUMENTS_UNTIL_2024, _ARGUMENTS_SINCE_2025 = 10, 13


def _refuse_dtype(name: str, allowed: tuple[Any, ...], *tensors: Tensor) -> Refusal | None:
    for tensor in tensors:
        if tensor.dtype not in allowed:
            known = ", ".join(map(dtype_name, allowed))
            return Refusal(f"{name} does not take {dtype_name(tensor.dtype)}", f"Use {known}.")
    return None


def rms_norm(operator: Operator, x: Tensor, weight: Tensor, epsilon: float) -> Tensor | Refusal:
    if refusal := _refuse_dtype("rms_norm_npu", _FLOATS, x, weight):
        return refusal
    # The kernel gives y the dtype of gamma, and gives gamma a float32 gradient whatever it is.
    narrow, own = x.dtype, weight.dtype  # and not the tensors, which the mapping would keep
    gamma = Mapping(lambda w: view(cast(w, narrow)), lambda grad: view(cast(grad, own)))(weight)
    return operator(x, gamma, epsilon)[0]


def rotary_mul(
    operator: Operator, x: Tensor, cos: Tensor, sin: Tensor, mode: str
) -> Tensor | Refusal:
    if refusal := _refuse_dtype("fused_rope", _FLOATS, x):
        return refusal
    if mode != "half" or x.shape[-1] % _ROPE_WIDTH_STEP:
        return Refusal("fused_rope does only half rotation, at widths that are multiples of 64")
    if x.ndim != 4 or not list(cos.shape) == list(sin.shape) == [1, x.shape[1], 1, x.shape[3]]:
        return Refusal("fused_rope takes [B, S, N, D] with [1, S, 1, D] tables", "Use that layout.")
    if paddle.is_grad_enabled() and not (cos.stop_gradient and sin.stop_gradient):
        return Refusal("fused_rope gives the tables no gradient", "Detach the tables.")
    return operator(x, cast(cos, x.dtype), cast(sin, x.dtype))


def _argument_count(operator: Operator) -> int:
    return len(inspect.signature(operator).parameters)


def refuse_signature(operator: Operator) -> Refusal | None:
    count = _argument_count(operator)
    if count in (_ARGUMENTS_UNTIL_2024, _ARGUMENTS_SINCE_2025):
        return None
    return Refusal(
        f"flash_attention_npu takes {count} arguments, and the known forms take 10 or 13",
        "Install a plug-in from 3.0 to 3.3.",
    )


def attention(
    operator: Operator,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    mask: Tensor | None,
    scale: float,
) -> Tensor | Refusal:
    if refusal := _refuse_dtype("flash_attention_npu", _HALVES, query):
        return refusal
    batch, queries, heads, width = query.shape
    keys = key.shape[1]
    if value.shape[3] != width:
        return Refusal("flash_attention_npu needs values as wide as the keys")
    if mask is not None and mask.dtype != paddle.bool:
        return Refusal("flash_attention_npu takes only a boolean mask", "Pass one.")
    if not math.isclose(scale, width**-0.5):  # the kernel's scale is fixed
        query = cast(query.astype("float32") * (scale * width**0.5), query.dtype)
    # The kernel's own causal mode discards the mask, and is square.
    own_causal = causal and mask is None and queries == keys
    if causal and not own_causal:
        visible = causal_visibility(queries, keys).unsqueeze([0, 1])
        mask = visible if mask is None else mask & visible
    hidden = sees_any = None
    if mask is not None:
        leading = [batch, heads] if mask.shape[1] > 1 else [mask.shape[0], 1]
        mask = mask.expand([*leading, queries, keys])
        sees_any = mask.any(-1, keepdim=True)
        # There True hides. What it makes of a query that sees nothing is undocumented.
        hidden = ~mask & sees_any
    # dropout, causal, return_softmax, is_test, is_triangle_upper_mask
    flags = 0.0, own_causal, False, False, False
    if _argument_count(operator) == _ARGUMENTS_SINCE_2025:
        out = operator(query, key, value, None, hidden, [], [], *flags, False)[0]
    else:
        out = operator(query, key, value, None, hidden, *flags)[0]
    if sees_any is None:
        return out
    return cast(
        out.astype("float32") * sees_any.transpose([0, 2, 1, 3]).astype("float32"), out.dtype
    )
