"""Qwen3."""

from __future__ import annotations

from typing import Any

from vendor_layers.models.families import qwen2
from vendor_layers.models.registry import Stored, register_family


def attention(stored: Stored) -> dict[str, Any]:
    bias = stored["attention_bias"]
    return {"qk_norm": True, "qkv_bias": bias, "o_bias": bias}


@register_family("qwen3", **qwen2.DEFAULTS, head_dim=128, attention_bias=False)
def qwen3(stored: Stored) -> dict[str, Any]:
    return attention(stored) | {"windows": qwen2.on_later_layers(stored)}
