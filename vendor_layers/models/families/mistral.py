"""Mistral, and Ministral, whose layers may take turns at having the window."""

from __future__ import annotations

from typing import Any

from vendor_layers.models.registry import Stored, register_family, windows

_DEFAULTS = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


@register_family("mistral", **_DEFAULTS)
@register_family("ministral", **_DEFAULTS)
def mistral(stored: Stored) -> dict[str, Any]:
    window = stored["sliding_window"]
    return {"windows": windows(stored, window, lambda layer: window is not None)}
