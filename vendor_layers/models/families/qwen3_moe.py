"""Qwen3-MoE."""

from __future__ import annotations

from typing import Any

from vendor_layers.models.families import qwen2, qwen2_moe, qwen3
from vendor_layers.models.registry import Stored, on_every_layer, register_family

_OWN_DEFAULTS = {
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "attention_bias": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@register_family("qwen3_moe", **qwen2_moe.DEFAULTS | _OWN_DEFAULTS)
def qwen3_moe(stored: Stored) -> dict[str, Any]:
    return {
        **qwen3.attention(stored),
        **qwen2_moe.experts(stored),
        "num_experts": stored.get("num_local_experts", stored["num_experts"]),
        "windows": on_every_layer(stored, qwen2.window_of(stored)),
    }
