"""Phi-3, Phi-3.5 and Phi-4."""

from __future__ import annotations

from typing import Any

from vendor_layers.errors import UnsupportedError
from vendor_layers.models.registry import Stored, on_every_layer, register_family, rope_parameters
from vendor_layers.models.rope import Rope


def _rope(stored: Stored) -> Rope:
    parameters = rope_parameters(stored)
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind not in ("default", "longrope", "su", "yarn"):  # the last two are its earlier names
        raise UnsupportedError(
            f"The rope type {kind!r} is not implemented for Phi-3. We have default and longrope."
        )
    parameters["rope_type"] = "default" if kind == "default" else "longrope"
    return Rope.from_parameters(parameters, stored["max_position_embeddings"], partial=True)


@register_family(
    "phi3",
    vocab_size=32064,
    hidden_size=3072,
    intermediate_size=8192,
    max_position_embeddings=4096,
    original_max_position_embeddings=4096,
    rms_norm_eps=1e-5,
    pad_token_id=32000,
    sliding_window=None,
    resid_pdrop=0.0,
)
def phi3(stored: Stored) -> dict[str, Any]:
    return {
        "rope": _rope(stored),
        "windows": on_every_layer(stored, stored["sliding_window"]),
        "residual_dropout": stored["resid_pdrop"],
    }
