"""A copy of a folder must not take in files from elsewhere, to which a link in it may lead."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from vendor_layers.checkpoint.formats.files import os_errors
from vendor_layers.errors import CheckpointError


def _blob_stores(folder: Path) -> list[Path]:
    """The Hugging Face cache keeps `<repository>/snapshots/<commit>` as links into these."""
    for parent in folder.parents:
        if parent.name == "snapshots":
            repository = parent.parent
            shared = [repository.parent / "blobs"] * repository.name.startswith("models--")
            return [repository / "blobs", *shared]
    return []


def is_cached(file: Path) -> bool:
    """Whether it is a download in the Hugging Face cache."""
    real, folder = Path(os.path.realpath(file)), Path(os.path.realpath(file.parent))
    return any(map(real.is_relative_to, _blob_stores(folder)))


def require_inside(folder: Path, entries: Iterable[Path]) -> None:
    """Of these entries of `folder`, and of all that is within them."""
    root = Path(os.path.realpath(folder))
    allowed = [root, *_blob_stores(root)]

    def check(entry: Path, visited: tuple[Path, ...]) -> None:
        real = Path(os.path.realpath(entry))
        if real in visited:
            raise CheckpointError(f"{entry} is a link to a folder that holds it. Remove the link.")
        if not any(map(real.is_relative_to, allowed)):
            raise CheckpointError(
                f"{entry} is a link that leads out of {folder}, to {real}. Remove the link, or "
                "replace it with a copy if the result should hold that."
            )
        for child in sorted(entry.iterdir()) if entry.is_dir() else ():
            check(child, (*visited, real))

    with os_errors(f"read {folder}"):
        for entry in entries:
            check(entry, (root,))
