"""What the comparisons with transformers, peft and bitsandbytes share."""

from pathlib import Path

from huggingface_hub import snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
