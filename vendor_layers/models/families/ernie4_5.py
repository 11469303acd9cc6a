"""The dense ERNIE 4.5."""

from __future__ import annotations

from typing import Any

from vendor_layers.models.registry import Stored, register_family, rope_of


@register_family(
    "ernie4_5",
    vocab_size=103424,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=18,
    num_attention_heads=16,
    num_key_value_heads=2,
    head_dim=128,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    rope_theta=5e5,
    pad_token_id=0,
    tie_word_embeddings=True,
    use_bias=False,
)
def ernie4_5(stored: Stored) -> dict[str, Any]:
    biases = dict.fromkeys(("qkv_bias", "o_bias", "mlp_bias"), stored["use_bias"])
    return biases | {"rope": rope_of(stored, interleaved=True), "attention_dropout": 0.0}
