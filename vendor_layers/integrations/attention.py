"""The attention of PaddleNLP's Llama and of the families that copy it, on `ops.attention`."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.backend import Refusal
from vendor_layers.errors import UnsupportedError
from vendor_layers.integrations import context, rotary, row_indices
from vendor_layers.integrations.common import (
    Function,
    attention_layer,
    fall_back,
    in_dynamic_mode,
    note_if_unfused,
    overridden,
    remembered,
)
from vendor_layers.integrations.masks import is_causal
from vendor_layers.ops.attention.masks import causal_visibility
from vendor_layers.paddle_internals.amp import autocast_dtype, without_autocast
from vendor_layers.patching.wrappers import around
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import cast, widened

Call = dict[str, Any]  # the arguments of the library's `scaled_dot_product_attention`
Masking = tuple[bool, Tensor | None]  # `causal` and `mask`, as ops.attention takes them
_WEIGHTS_WANTED = Refusal(
    "the attention weights are wanted, so they are computed and held whole",
    "Pass output_attentions=False.",
)
_PLAIN_RECOMPUTE = Refusal(
    "it fails in backward on this Paddle, so the whole layer is recomputed", "Leave it out."
)


def _visibility(mask: Tensor) -> Tensor | None:
    """An additive mask as bools, or None if it does more than hide keys."""
    wide = widened(mask)
    visible, hidden = wide == 0, wide <= paddle.finfo(mask.dtype).min / 4
    return visible if bool((visible | hidden).all()) else None


def _simplest(visible: Tensor) -> Masking:
    is_causal = bool((visible == causal_visibility(*visible.shape[-2:])).all())
    return (True, None) if is_causal else (False, visible)


def as_flags(mask: Tensor) -> Masking | None:
    """An additive mask as `causal` or as bools, which kernels prefer; None if it is neither.

    A query that sees no key gets the mean of all values under an additive mask, and zeros under
    bools. Left padding makes such queries.
    """
    visible = _visibility(mask)
    return _simplest(visible) if visible is not None and bool(visible.any(-1).all()) else None


def for_flash_kernel(mask: Tensor) -> tuple[bool, Tensor | None, Tensor | None]:
    """As `as_flags`, with bools in any case, and then also the queries that see no key."""
    if mask.dtype != paddle.bool:
        visible = _visibility(mask)
    else:  # for these vendors' kernels, the library makes a mask in which True hides
        visible = ~mask if resolve().device in ("npu", "mlu") else mask
    if visible is None:
        return False, mask, None
    blind = ~visible.any(-1, keepdim=True)
    return *_simplest(visible), blind if bool(blind.any()) else None


def _masking(call: Call) -> tuple[bool, Tensor | None, Tensor | None]:
    mask, keys = call["attention_mask"], call["key_states"].shape[1]
    # Under sep_parallel_degree, a model that was given no mask makes one of its own tokens.
    if mask is None or (call.get("reshard_layer") is not None and mask.shape[-1] != keys):
        return True, None, None
    if mask.ndim == 3:
        mask = mask.unsqueeze(1)
    if not mask.stop_gradient:
        return False, mask, None
    if call["config"].use_flash_attention and resolve().device != "cpu":
        return remembered(mask, for_flash_kernel)
    flags = None if mask.dtype == paddle.bool else remembered(mask, as_flags)
    causal, mask = flags or (False, mask)
    return causal, mask, None


def with_mean_where(blind: Tensor, out: Tensor, value: Tensor) -> Tensor:
    """What an additive mask gives padding, so that every device has the same activations."""
    batch, _, key_heads, width = value.shape
    mean = widened(value).mean(1, keepdim=True).unsqueeze(3)
    mean = mean.expand([batch, 1, key_heads, out.shape[2] // key_heads, width])
    weights = blind.astype(mean.dtype).reshape([-1, blind.shape[-2], 1, 1])
    return out + cast(mean.reshape([batch, 1, -1, width]) * weights, out.dtype)


def _with_alibi(mask: Tensor | None, alibi: Tensor, query: Tensor) -> Tensor:
    bias = widened(alibi).reshape([query.shape[0], query.shape[2], 1, -1])
    if mask is None:
        return bias
    return bias + (mask.astype(bias.dtype).log() if mask.dtype == paddle.bool else widened(mask))


def _dropout(call: Call) -> float:
    """The library's flash attention has none."""
    config = call["config"]
    if config.use_flash_attention and config.model_type != "mixtral":
        return 0.0
    if call.get("trainer_mode"):  # Gemma's names
        return call["attn_dropout_prob"]
    return config.attention_dropout if call.get("training") else 0.0


def _attend(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    options: Call = {"scale": call.get("softmax_scale"), "dropout": _dropout(call)}
    if (ends := call.get("attn_mask_startend_row_indices")) is not None:
        if getattr(call["config"], "alibi", False):
            raise UnsupportedError(
                "With attn_mask_startend_row_indices, PaddleNLP leaves out this model's ALiBi. "
                "Pass the documents as an attention_mask."
            )
        return row_indices.attend(query, key, value, ends, causal=True, **options)
    causal, mask, blind = _masking(call)
    if call.get("alibi") is not None:
        mask = _with_alibi(mask, call["alibi"], query)
    out = ops.attention(query, key, value, causal=causal, mask=mask, **options)
    return out if blind is None else with_mean_where(blind, out, value)


def _attend_with_weights(
    call: Call, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    """Attending to the rows of an identity matrix gives the weights themselves."""
    fall_back("attention", _WEIGHTS_WANTED)
    batch, keys, heads, width = value.shape
    identity = cast(paddle.eye(keys), value.dtype)[None, :, None].expand([batch, keys, heads, keys])
    out = _attend(call, query, key, paddle.concat([value, identity], -1))
    return out[..., :width], out[..., width:].transpose([0, 2, 1, 3])


def attention_wrapper(original: Function) -> Function:
    """Wraps `scaled_dot_product_attention`, whose arguments differ between the families."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def attention(*args: Any, **kwargs: Any) -> Any:
        if not paddle.in_dynamic_mode():
            return original(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        call = bound.arguments
        if call["config"].use_flash_attention:
            note_if_unfused("attention")
        # Under auto_cast PaddleNLP's products are narrow, even if a bias has widened their inputs.
        dtype = autocast_dtype() or call["value_states"].dtype
        inputs = [cast(call[f"{name}_states"], dtype) for name in ("query", "key", "value")]
        with without_autocast(dtype == paddle.float16):  # scores can overflow it
            if context.is_on(call["config"]):
                out, weights = context.attend(call, *inputs), None
            elif call["output_attentions"]:
                out, weights = _attend_with_weights(call, *inputs)
            else:
                out, weights = _attend(call, *inputs), None
        if (reshard := call.get("reshard_layer")) is not None:
            out = reshard(out, split_axis=1, concat_axis=2)
        batch, queries, heads, width = out.shape
        leading = [batch * queries] if call["sequence_parallel"] else [batch, queries]
        out = out.reshape([*leading, heads * width])
        return out if weights is None else (out, weights)

    attention.takes_grouped_keys = True  # type: ignore[attr-defined]
    return attention


def layer_wrapper(original: Function) -> Function:
    """Wraps the `forward` of an attention layer."""
    signature = inspect.signature(original)

    @in_dynamic_mode
    def forward(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The library's fused rotary ignores the positions on some devices. Ours is fused too.
        layer.use_fused_rope = False
        positions = signature.bind(layer, *args, **kwargs).arguments.get("position_ids")
        token = attention_layer.set(layer)
        try:
            with rotary.at_positions(positions), context.with_own_length(layer):
                return original(layer, *args, **kwargs)
        finally:
            attention_layer.reset(token)

    return forward(original)


@in_dynamic_mode
def qwen_layer_wrapper(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Qwen's layers look for `use_fused_rope` in the config."""
    with overridden(layer.config, "use_fused_rope", False):
        return original(layer, *args, **kwargs)


@in_dynamic_mode
def gpt_flash_wrapper(
    original: Function,
    layer: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None = None,
    output_attentions: bool = False,
) -> Any:
    """GPT's flash attention is causal, whatever the mask, and from the first key of a cache."""
    is_aligned = q.shape[1] in (1, k.shape[1])
    if is_aligned and (attention_mask is None or remembered(attention_mask, is_causal)):
        return original(layer, q, k, v, attention_mask, output_attentions)
    fall_back("attention", Refusal("GPT's flash attention takes no mask, so its plain one runs"))
    return layer._core_attention(q, k, v, attention_mask, output_attentions)


class _SequenceFirst:
    """`paddle.nn.functional` for ChatGLM2, which reads the result as `[tokens, batch, ...]`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(paddle.nn.functional, name)

    @staticmethod
    def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
        out = paddle.nn.functional.scaled_dot_product_attention(*args, **kwargs)
        return out.transpose([1, 0, 2, 3])


def glm_functional_wrapper(module: Any) -> Any:
    return _SequenceFirst()


@in_dynamic_mode
def repeat_wrapper(original: Function, hidden_states: Tensor, n_rep: int) -> Tensor:
    """Spares our attention the copies of the key-value heads. Other callers still get them."""
    function = getattr(attention_layer.get(), "attn_func", None)
    if getattr(function, "takes_grouped_keys", False):
        return hidden_states
    return original(hidden_states, n_rep)


@around
def refined_recompute_wrapper(original: Function, config: Any, layer_idx: int) -> dict[str, bool]:
    """Wraps the choice of the operations whose results a recomputed layer keeps."""
    kept = original(config, layer_idx)
    if any(kept.values()):
        fall_back("refined_recompute", _PLAIN_RECOMPUTE)
    return dict.fromkeys(kept, False)
