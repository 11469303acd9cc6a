"""Finds a published model's folder."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import snapshot_download

_WANTED = ["*.json", "*.txt", "*.jinja", "tokenizer.model", "model*.safetensors"]


def folder_of(model: str) -> Path:
    """`model` is a folder, or a name on the Hugging Face Hub to download."""
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=_WANTED, ignore_patterns="*/*"))
