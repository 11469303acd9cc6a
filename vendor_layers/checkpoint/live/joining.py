"""Whole tensors for the first rank, by way of a temporary checkpoint.

That serves every mesh, and no rank or device ever has to hold more than one whole tensor.
"""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vendor_layers.checkpoint.formats.files import as_path, os_errors
from vendor_layers.checkpoint.formats.permissions import PRIVATE
from vendor_layers.checkpoint.live import saving
from vendor_layers.checkpoint.live.background import finish_earlier
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.live.model import Describe


@contextmanager
def temporary_checkpoint(activity: str, beside: object, describe: Describe) -> Iterator[Path]:
    finish_earlier()
    coordinator = Coordinator()

    def name() -> str:
        path = as_path(beside).resolve()
        return str(path.with_name(f"{path.name}.partial-{secrets.token_hex(4)}"))

    def make() -> None:
        with os_errors(f"write {folder}"):
            folder.mkdir(PRIVATE, parents=True)

    folder = Path(coordinator.together(activity, name)[0])
    try:
        coordinator.on_first_rank(f"the start of {activity}", make)
        saving.save(folder, describe)
        yield folder
    finally:
        if coordinator.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
