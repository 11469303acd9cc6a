"""One file for each family: transformers' defaults for it, and how it differs from a Llama."""

from vendor_layers.models.families import (  # noqa: F401
    ernie4_5,
    gemma3,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_moe,
)
