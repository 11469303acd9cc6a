"""LoRA on linear layers, embeddings and experts, as in peft. See docs/guides/fine-tuning.md."""

from vendor_layers.lora.attaching import attach
from vendor_layers.lora.loading import load
from vendor_layers.lora.merging import merge
from vendor_layers.lora.saving import save

__all__ = ["attach", "load", "merge", "save"]
