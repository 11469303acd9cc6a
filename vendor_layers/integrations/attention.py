"""PaddleNLP's Llama and Qwen2 attention, on `ops.attention`."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.backend import Refusal
from vendor_layers.integrations.common import (
    Function,
    attention_layer,
    fall_back,
    in_dynamic_mode,
    only_the_library_fuses,
    remembered,
)
from vendor_layers.ops.attention.masks import causal_visibility
from vendor_layers.paddle_internals.amp import autocast_dtype, without_autocast
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import cast, widened

Masking = tuple[bool, Tensor | None]  # `causal` and `mask`, as ops.attention takes them


def _own_code(reason: str, remedy: str = "") -> Refusal:
    return Refusal(f"{reason}, so PaddleNLP's own attention runs", remedy)


def _refuse(call: dict[str, Any]) -> Refusal | None:
    config = call["config"]
    if call["output_attentions"]:
        return _own_code("the attention weights are wanted", "Pass output_attentions=False.")
    if call.get("alibi") is not None:
        return _own_code("the model uses ALiBi")
    if config.context_parallel_degree > 1:
        return _own_code("the sequence is split for ring attention", "Use sep_parallel_degree.")
    if config.use_flash_attention:
        if call["skip_recompute"]:
            return _own_code("refined_recompute keeps flash_attn", "Leave that key out.")
    elif call.get("training") and config.attention_dropout:  # only Qwen2 has the option
        return _own_code("ops.attention has no dropout", "Set attention_dropout=0.")
    return None


def _as_flags(mask: Tensor) -> Masking | None:
    """An additive mask as `causal` or as bools, which kernels prefer; None if it is neither.

    A query that sees no key gets the mean of all values under an additive mask, and zeros under
    bools. Left padding makes such queries.
    """
    wide = widened(mask)
    visible = wide == 0
    hidden = wide <= paddle.finfo(mask.dtype).min / 4
    if not (bool((visible | hidden).all()) and bool(visible.any(-1).all())):
        return None
    if bool((visible == causal_visibility(*mask.shape[2:])).all()):
        return True, None
    return False, visible


def _additive(mask: Tensor, shape: list[int]) -> Masking:
    if mask.shape != shape:
        return False, mask.reshape(shape)
    flags = remembered(mask, _as_flags) if mask.stop_gradient else None
    return flags or (False, mask)


def _plain_masking(call: dict[str, Any], shape: list[int]) -> Masking | Refusal:
    mask = call["attention_mask"]
    if mask is None:
        if shape[2] != shape[3]:
            return _own_code("cached keys came without a mask", "Pass an attention_mask.")
        return True, None
    if not mask.is_floating_point():
        return _own_code("the mask is not additive", "Pass a floating-point mask.")
    return _additive(mask, shape)


def _flash_masking(call: dict[str, Any], shape: list[int]) -> Masking | Refusal:
    mask, row_ends = call["attention_mask"], call["attn_mask_startend_row_indices"]
    batch, _, queries, keys = shape
    if queries not in (1, keys):
        return _own_code("flash kernels differ in how they align several queries with a cache")
    if row_ends is None and (mask is None or (call.get("npu_is_casual") and queries == keys > 1)):
        return True, None
    if resolve().device != "cpu":
        # Each vendor's kernel reads the mask its own way, and none stores the scores.
        return _own_code("use_flash_attention came with a mask")
    if row_ends is not None:  # packed sequences: a key is hidden from this query onwards
        ends = row_ends.astype("int64").reshape([batch, -1, 1, keys])
        return True, paddle.arange(queries).unsqueeze(1) < ends
    return _additive(mask, shape) if mask.is_floating_point() else (False, mask)


def attention_wrapper(original: Function) -> Function:
    """Wraps `scaled_dot_product_attention`, whose arguments differ between the two models."""
    signature = inspect.signature(original)

    def fallback(bound: inspect.BoundArguments) -> Any:
        call = bound.arguments
        copies = call["query_states"].shape[2] // call["key_states"].shape[2]
        if copies > 1 and not call["config"].use_flash_attention:
            for name in ("key_states", "value_states"):
                call[name] = paddle.stack([call[name]] * copies, axis=3).flatten(2, 3)
        return original(*bound.args, **bound.kwargs)

    @functools.wraps(original)
    def attention(*args: Any, **kwargs: Any) -> Any:
        if not paddle.in_dynamic_mode():
            return original(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        call = bound.arguments
        query, key, value = call["query_states"], call["key_states"], call["value_states"]
        batch, queries, heads, _ = query.shape
        flash = call["config"].use_flash_attention
        if flash and only_the_library_fuses("attention"):
            return fallback(bound)
        read = _flash_masking if flash else _plain_masking
        # Under sep_parallel_degree PaddleNLP drops the mask, which is that of a rank's own tokens.
        reshard = call.get("reshard_layer")
        seen = call if reshard is None or flash else call | {"attention_mask": None}
        masking = _refuse(call) or read(seen, [batch, 1, queries, key.shape[1]])
        if isinstance(masking, Refusal):
            fall_back("attention", masking)
            return fallback(bound)
        # Under auto_cast PaddleNLP's products are narrow, even if a bias has widened their inputs.
        dtype = autocast_dtype() or value.dtype
        query, key, value = (cast(x, dtype) for x in (query, key, value))
        with without_autocast(dtype == paddle.float16):  # scores can overflow it
            out = ops.attention(query, key, value, causal=masking[0], mask=masking[1])
        if reshard is not None:
            out = reshard(out, split_axis=1, concat_axis=2)
            _, queries, heads, _ = out.shape
        leading = [batch * queries] if call["sequence_parallel"] else [batch, queries]
        return out.reshape([*leading, heads * value.shape[3]])

    attention.takes_grouped_keys = True  # type: ignore[attr-defined]
    return attention


@in_dynamic_mode
def layer_wrapper(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = attention_layer.set(layer)
    try:
        return original(layer, *args, **kwargs)
    finally:
        attention_layer.reset(token)


@in_dynamic_mode
def repeat_wrapper(original: Function, hidden_states: Tensor, n_rep: int) -> Tensor:
    """Spares our attention the copies of the key-value heads. Other callers still get them."""
    function = getattr(attention_layer.get(), "attn_func", None)
    if getattr(function, "takes_grouped_keys", False):
        return hidden_states
    return original(hidden_states, n_rep)
