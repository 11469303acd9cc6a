"""`checkpoint.export`: the first rank writes, and the others hear from it after each tensor."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vendor_layers.checkpoint.formats.files import as_path, os_errors
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.live.joining import temporary_checkpoint
from vendor_layers.checkpoint.live.model import DECLARE_PARTS, LocalTensor, tensors_of
from vendor_layers.checkpoint.offline.destination import check_destination, staged
from vendor_layers.checkpoint.offline.exporting import Export, ExportOptions, read_template
from vendor_layers.errors import CheckpointError, UsageError

_ACTIVITY = "checkpoint.export"


def export(path: object, model: Any, options: ExportOptions, progress: bool) -> None:
    describe = functools.partial(_describe, path, model, options.like)
    with (
        temporary_checkpoint(_ACTIVITY, path, describe) as source,
        closing(_steps(source, as_path(path), options, progress)) as steps,
    ):
        coordinator = Coordinator()
        while coordinator.on_first_rank(_ACTIVITY, lambda: next(steps, False)):
            pass


def _describe(path: object, model: Any, like: Path) -> list[LocalTensor]:
    """It finds the mistakes that can be found before anything is written."""
    read_template(like)
    check_destination(like, as_path(path), force=True)
    tensors = tensors_of(model)
    if fused := [local.name for local in tensors if local.fits_one_degree]:
        raise CheckpointError(f"{fused[0]} is a fused layer of unknown parts. {DECLARE_PARTS}")
    return tensors


def _steps(
    source: Path, path: Path, options: ExportOptions, progress: bool
) -> Generator[bool, None, None]:
    work = Export(manifest.read(source), options)
    destination = check_destination(options.like, path, force=True)
    if destination.exists() and any(destination.iterdir()) and not work.may_replace(destination):
        raise UsageError(
            f"{path} holds files that an export would not write again. Give the name of a new "
            "folder, or remove that one."
        )
    for message in work.warnings:
        warnings.warn(message, stacklevel=2)
    with (
        tqdm(
            desc="Exporting",
            total=work.size,
            unit="B",
            unit_scale=True,
            disable=not progress,
            leave=False,
        ) as bar,
        os_errors(f"write {path}", "Nothing was changed."),
        staged(destination) as folder,
    ):
        for size in work.write(folder):
            bar.update(size)
            yield True
