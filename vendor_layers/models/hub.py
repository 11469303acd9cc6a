"""Finds a published model's folder, and reads its small files."""

from __future__ import annotations

import importlib
import logging
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from vendor_layers.checkpoint.formats.files import read_json
from vendor_layers.errors import CheckpointError, UsageError

_WANTED = ["*.json", "*.txt", "*.jinja", "tokenizer.model", "model*.safetensors"]


def library(name: str) -> ModuleType:
    """One of those that the `models` extra installs."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(
            f'This needs {error.name}. Install it with `pip install "vendor_layers[models]"`.'
        ) from error


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if os.path.lexists(path) else {}


def folder_of(name_or_folder: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """A folder as it is, or that of a name on Hugging Face's hub, which is downloaded once.

    Args:
        weights: If False, a download leaves the weights out.
    """
    return _found(name_or_folder, _WANTED if weights else _WANTED[:-1])


def folder_of_config(name_or_folder: str | os.PathLike[str]) -> Path:
    """As `folder_of`, but a download takes only `config.json`."""
    return _found(name_or_folder, [])


def _found(name_or_folder: str | os.PathLike[str], patterns: list[str]) -> Path:
    name = os.fspath(name_or_folder)
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return folder
    if folder.is_file():
        raise UsageError(f"{name} is a file. Give the folder that holds the model's config.json.")
    if not isinstance(name_or_folder, str) or name[:1] in "./~" or name.count("/") > 1:
        raise UsageError(f"There is no folder {name!r}. Give one, or a hub name like owner/model.")
    return _download(name, patterns)


def _download(name: str, patterns: list[str]) -> Path:
    hub = library("huggingface_hub")
    for client in ("httpx", "httpx2"):  # Paddle's logging would show each of the hub's requests
        logging.getLogger(client).setLevel(logging.WARNING)
    try:
        # A mirror of the hub may list another commit than the one whose files it holds.
        folder = Path(hub.hf_hub_download(name, "config.json")).parent
        if not patterns:
            return folder
        return Path(
            hub.snapshot_download(
                name, revision=folder.name, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except Exception as error:  # the errors of its HTTP clients have no common base
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"{name} is not a folder here, and Hugging Face's hub did not give it: {reason}"
        ) from error
