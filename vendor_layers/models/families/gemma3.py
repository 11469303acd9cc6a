"""Gemma 3, without its vision tower."""

from __future__ import annotations

from typing import Any

from vendor_layers.models.registry import Stored, register_family, require, windows
from vendor_layers.models.rope import Rope


def _rope(stored: Stored, layer_type: str, theta: float, scaling: Stored | None) -> Rope:
    own = (stored.get("rope_parameters") or {}).get(layer_type) or {"rope_type": "default"}
    parameters = {"rope_theta": theta, **own, **(scaling or {})}
    parameters.pop("truncate", None)  # transformers does not look for it under a layer type
    return Rope.from_parameters(parameters, stored["max_position_embeddings"])


@register_family(
    "gemma3_text",
    vocab_size=262208,
    hidden_size=2304,
    intermediate_size=9216,
    num_hidden_layers=26,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    hidden_activation="gelu_pytorch_tanh",
    max_position_embeddings=131072,
    pad_token_id=0,
    tie_word_embeddings=True,
    attention_bias=False,
    query_pre_attn_scalar=256,
    sliding_window=4096,
    sliding_window_pattern=6,
    rope_theta=1e6,
    rope_local_base_freq=1e4,
    final_logit_softcapping=None,
)
def gemma3(stored: Stored) -> dict[str, Any]:
    require(stored, attn_logit_softcapping=None, use_bidirectional_attention=False)
    bias, period = stored["attention_bias"], stored["sliding_window_pattern"]
    return {
        "hidden_act": stored["hidden_activation"],
        "qkv_bias": bias,
        "o_bias": bias,
        "qk_norm": True,
        "attention_scale": stored["query_pre_attn_scalar"] ** -0.5,
        "windows": windows(stored, stored["sliding_window"], lambda layer: (layer + 1) % period),
        "rope": _rope(stored, "full_attention", stored["rope_theta"], stored.get("rope_scaling")),
        "window_rope": _rope(stored, "sliding_attention", stored["rope_local_base_freq"], None),
        "norm_offset": True,
        "post_norms": True,
        "embedding_scale": stored["hidden_size"] ** 0.5,
        "final_logit_softcapping": stored["final_logit_softcapping"],
    }
