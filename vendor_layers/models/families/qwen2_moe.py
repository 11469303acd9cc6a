"""Qwen2-MoE and Qwen1.5-MoE."""

from __future__ import annotations

from typing import Any

from vendor_layers.models.families import qwen2
from vendor_layers.models.registry import Stored, balancing_weight, register_family, windows

DEFAULTS = qwen2.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
    "norm_topk_prob": False,
}
_OWN_DEFAULTS = {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "qkv_bias": True,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}


def experts(stored: Stored) -> dict[str, Any]:
    dense, step = stored["mlp_only_layers"] or (), stored["decoder_sparse_step"]
    layers = range(stored["num_hidden_layers"])
    kept = "num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"
    return {key: stored[key] for key in kept} | {
        "dense_layers": tuple(layer for layer in layers if layer in dense or (layer + 1) % step),
        "router_aux_loss_coef": balancing_weight(stored),
    }


@register_family("qwen2_moe", **DEFAULTS | _OWN_DEFAULTS)
def qwen2_moe(stored: Stored) -> dict[str, Any]:
    window, last = qwen2.window_of(stored), stored["max_window_layers"]
    return experts(stored) | {
        "shared_expert_intermediate_size": stored["shared_expert_intermediate_size"],
        "qkv_bias": stored["qkv_bias"],
        "windows": windows(
            stored, window, lambda layer: window and layer % 2 == 0 and layer < last
        ),
    }
