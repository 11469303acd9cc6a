"""Mixtral."""

from __future__ import annotations

from typing import Any

from vendor_layers.models.registry import (
    Stored,
    balancing_weight,
    on_every_layer,
    register_family,
    require,
)


@register_family(
    "mixtral",
    intermediate_size=14336,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    rope_theta=1e6,
    sliding_window=None,
    num_local_experts=8,
    num_experts_per_tok=2,
)
def mixtral(stored: Stored) -> dict[str, Any]:
    require(stored, router_jitter_noise=None)
    return {
        "windows": on_every_layer(stored, stored["sliding_window"]),
        "num_experts": stored.get("num_experts", stored["num_local_experts"]),
        "num_experts_per_tok": stored["num_experts_per_tok"],
        "router_aux_loss_coef": balancing_weight(stored),
    }
