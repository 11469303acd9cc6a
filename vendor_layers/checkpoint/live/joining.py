"""Whole tensors for the first rank, by way of a temporary checkpoint.

That serves every mesh, and no rank or device ever has to hold more than one whole tensor.
"""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vendor_layers.checkpoint.formats.files import as_path, os_errors
from vendor_layers.checkpoint.formats.permissions import PRIVATE
from vendor_layers.checkpoint.live import saving
from vendor_layers.checkpoint.live.background import finish_earlier
from vendor_layers.checkpoint.live.job import Job
from vendor_layers.checkpoint.live.model import Live


@contextmanager
def temporary_checkpoint(
    activity: str, beside: object, describe: Callable[[], list[Live]]
) -> Iterator[Path]:
    finish_earlier()
    job = Job()

    def name() -> str:
        path = as_path(beside).resolve()
        return str(path.with_name(f"{path.name}.partial-{secrets.token_hex(4)}"))

    def make() -> None:
        with os_errors(f"write {folder}"):
            folder.mkdir(PRIVATE, parents=True)

    folder = Path(job.together(activity, name)[0])
    try:
        job.together(f"the start of {activity}", lambda: None if job.rank else make())
        saving.save(folder, describe)
        yield folder
    finally:
        if job.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
