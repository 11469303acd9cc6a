"""PaddleFormers' three implementations of attention, all on `ops.attention`.

The library's own disagree: two ignore the scale, one ignores dense masks and dropout, and one is
not causal unless a mask says so. Here all three mean what "eager" means with a full mask.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from contextvars import ContextVar
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.backend import Refusal
from vendor_layers.integrations import row_indices
from vendor_layers.integrations.attention import for_flash_kernel, with_mean_where
from vendor_layers.integrations.common import Function, attention_layer, fall_back, remembered
from vendor_layers.integrations.formers.families import family_of
from vendor_layers.integrations.formers.operations import use_rotary_tables
from vendor_layers.ops.attention.masks import causal_visibility, restricted
from vendor_layers.paddle_internals.amp import autocast_dtype, without_autocast
from vendor_layers.patching.wrappers import around
from vendor_layers.tensors.dtypes import cast

_IMPLEMENTATIONS = ("eager", "sdpa", "flashmask")
_MAY_WANT_WEIGHTS = Refusal(
    "this family may want the attention weights, so PaddleFormers' eager attention runs",
    'Set _attn_implementation to "sdpa" or "flashmask".',
)
_wants_weights: ContextVar[bool] = ContextVar("wants_weights", default=False)


def layer_wrapper(forward: Function) -> Function:
    """Wraps the `forward` of an attention layer, which alone knows if the weights are wanted."""
    signature = inspect.signature(forward)

    def noted(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(layer, *args, **kwargs).arguments
        use_rotary_tables(layer.config)
        running = attention_layer.set(layer)
        wanted = _wants_weights.set(bool(call.get("output_attentions")))
        try:
            return original(layer, *args, **kwargs)
        finally:
            _wants_weights.reset(wanted)
            attention_layer.reset(running)

    return around(noted)(forward)


def _window(layer: Any) -> int | None:
    """From the config, since a pipeline and a dense mask of the user's both leave it out."""
    config = getattr(layer, "config", None)
    kinds = family_of(config) and getattr(config, "layer_types", None)
    if kinds and kinds[layer.layer_idx] == "sliding_attention":
        return getattr(config, "sliding_window", None) or None
    return None


def _dense_masking(mask: Tensor, queries: int, keys: int) -> tuple[bool, Any, Tensor | None]:
    """`causal` and `mask` as `ops.attention` takes them, and the queries that see no key."""
    if mask.shape[-1] > keys:  # the cache of a sliding layer keeps only the last keys
        mask = mask[..., -keys:]
    if mask.is_floating_point() and mask.stop_gradient and mask.shape[1:] == [1, queries, keys]:
        return remembered(mask, for_flash_kernel)
    return False, mask, None


def _within(window: int, mask: Tensor, queries: int, keys: int) -> Tensor:
    near = paddle.arange(keys) > paddle.arange(keys - queries, keys).unsqueeze(1) - window
    return restricted(mask, near.reshape([1, 1, queries, keys]))


def _attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    attn_mask_startend_row_indices: Tensor | None = None,
    dropout: float = 0.0,
    sink: Tensor | None = None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """On `[batch, heads, sequence, width]`. The result's heads are joined."""
    dtype = autocast_dtype() or value.dtype
    query, key, value = (cast(x, dtype).transpose([0, 2, 1, 3]) for x in (query, key, value))
    batch, keys, key_heads, width = value.shape
    has_weights = _wants_weights.get() and attention_layer.get() is layer
    if has_weights:  # they are the result for values that are one-hot
        one_hot = paddle.eye(keys)[None, :, None].expand([batch, keys, key_heads, keys])
        value = paddle.concat([value, cast(one_hot, value.dtype)], -1)
    window = _window(layer)
    window = window if window is not None and window < keys else None
    causal = getattr(layer, "is_causal", True) if is_causal is None else is_causal
    blind = weights = None
    attend: Function = functools.partial(ops.attention, query, key, value)
    if (indices := attn_mask_startend_row_indices) is not None:
        bounds = 1 if indices.ndim == 3 else indices.shape[-1]
        causal = causal if bounds == 2 else bounds == 1
        attend = functools.partial(row_indices.attend, query, key, value, indices)
    elif attention_mask is not None:
        causal, mask, blind = _dense_masking(attention_mask, query.shape[1], keys)
        if mask is not None and window is not None:
            mask, window = _within(window, mask, query.shape[1], keys), None
        causal, attend = causal or bool(is_causal), functools.partial(attend, mask=mask)
    options = {"causal": causal, "scale": scaling, "window": window if causal else None}
    options["dropout"] = dropout if layer.training else 0.0
    with without_autocast(dtype == paddle.float16):  # scores can overflow it
        out = (
            attend(**options) if sink is None else _sunk(sink, *attend(**options, return_lse=True))
        )
    if blind is not None and sink is None:
        out = with_mean_where(blind, out, value)
    if has_weights:
        out, weights = out[..., :width], out[..., width:].transpose([0, 2, 1, 3])
    return out.reshape([*out.shape[:2], out.shape[2] * width]), weights


def _sunk(sink: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """A sink is one more score in each head's softmax, and has no value."""
    with without_autocast():
        kept = paddle.nn.functional.sigmoid(lse.transpose([0, 2, 1]) - cast(sink, lse.dtype))
        return cast(cast(out, kept.dtype) * kept.unsqueeze(-1), out.dtype)


def _on_the_backend(name: str, original: Function) -> Function:
    signature = inspect.signature(original)
    positional = list(signature.parameters)

    @functools.wraps(original)
    def attention(*args: Any, **kwargs: Any) -> Any:
        call = dict(zip(positional, args, strict=False)) | kwargs
        layer = call.pop("module")
        if not paddle.in_dynamic_mode() or call["query"].is_dist():
            return original(*args, **kwargs)
        if name == "eager" and attention_layer.get() is not layer:
            fall_back("attention", _MAY_WANT_WEIGHTS)
            return original(*args, **kwargs)
        return _attend(layer, **call)

    attention.applies_window = True  # type: ignore[attr-defined]
    return attention


def registry_wrapper(stock: dict[str, Function]) -> dict[str, Function]:
    """PaddleFormers' table of implementations, with ours wherever the user has registered none."""
    return stock | {
        name: _on_the_backend(name, stock[name])
        for name in _IMPLEMENTATIONS
        if stock[name].__module__.startswith("paddleformers.")
    }


def mask_wrapper(create: Function) -> Function:
    """Wraps the two functions that make a model's causal and sliding masks.

    Our attention needs neither written out, and the library makes a window token by token.
    """
    signature = inspect.signature(create)

    def needed(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs).arguments
        config, mask = call["config"], call.get("attention_mask")
        if not _runs_ours(config) or call["inputs_embeds"].is_dist() or "or_mask_function" in call:
            return original(*args, **kwargs)
        if (indices := call.get("attn_mask_startend_row_indices")) is not None:
            return None, indices
        if mask is None or (mask.ndim == 2 and bool(mask.astype("bool").all())):
            return None, None
        shape, dtype = (call["batch_size"], call["seq_length"]), call["inputs_embeds"].dtype
        return call["prepare_decoder_attention_mask"](
            mask, shape, call["cache_length"], dtype
        ), None

    return around(needed)(create)


@around
def causal_mask_wrapper(
    original: Function, input_ids_shape: Any, past_key_values_length: int
) -> Tensor:
    """The library's branch for the NPU fails if there is a cache."""
    if not paddle.in_dynamic_mode() or not past_key_values_length:
        return original(input_ids_shape, past_key_values_length)
    batch, queries = input_ids_shape
    keys = past_key_values_length + queries
    return causal_visibility(queries, keys).expand([batch, 1, queries, keys])


def _runs_ours(config: Any) -> bool:
    if not paddle.in_dynamic_mode() or family_of(config) is None:
        return False
    registry = importlib.import_module("paddleformers.nn.attention.interface")
    chosen = registry.ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation)  # noqa: SLF001
    return getattr(chosen, "applies_window", False)
