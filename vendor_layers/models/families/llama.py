"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from __future__ import annotations

from typing import Any

from vendor_layers.models.registry import Stored, register_family


@register_family("llama", attention_bias=False, mlp_bias=False)
def llama(stored: Stored) -> dict[str, Any]:
    bias = stored["attention_bias"]
    return {"qkv_bias": bias, "o_bias": bias, "mlp_bias": stored["mlp_bias"]}
