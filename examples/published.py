"""Finds a published model's folder."""

from __future__ import annotations

import logging
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

_WANTED = ["*.json", "*.txt", "*.jinja", "tokenizer.model", "model*.safetensors"]


def folder_of(model: str) -> Path:
    """`model` is a folder, or a name on the Hugging Face Hub to download."""
    if Path(model).is_dir():
        return Path(model)
    for client in ("httpx", "httpx2"):  # Paddle's logging would show each of the hub's requests
        logging.getLogger(client).setLevel(logging.WARNING)
    try:
        # A mirror of the hub may list another commit than the one whose files it holds.
        commit = Path(hf_hub_download(model, "config.json")).parent.name
        return Path(
            snapshot_download(model, revision=commit, allow_patterns=_WANTED, ignore_patterns="*/*")
        )
    except (OSError, ValueError) as error:
        raise SystemExit(f"{model} is no folder, and the hub did not give it: {error}") from error
