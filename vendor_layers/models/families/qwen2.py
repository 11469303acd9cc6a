"""Qwen2 and Qwen2.5, and what the later Qwens keep of them."""

from __future__ import annotations

from typing import Any

from vendor_layers.models.registry import Stored, register_family, windows

DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def window_of(stored: Stored) -> int | None:
    return stored["sliding_window"] if stored["use_sliding_window"] else None


def on_later_layers(stored: Stored) -> tuple[int | None, ...]:
    window = window_of(stored)
    return windows(stored, window, lambda layer: window and layer >= stored["max_window_layers"])


@register_family("qwen2", **DEFAULTS)
def qwen2(stored: Stored) -> dict[str, Any]:
    return {"qkv_bias": True, "windows": on_later_layers(stored)}
