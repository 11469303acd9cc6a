"""Low-rank adapters on linear layers and embeddings, in peft's format. See docs/fine-tuning.md."""

from vendor_layers.lora.attaching import attach
from vendor_layers.lora.files import load, save
from vendor_layers.lora.merging import merge

__all__ = ["attach", "load", "merge", "save"]
