"""A new folder is filled under another name, and renamed into place when it is whole."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from vendor_layers.checkpoint.formats import detection, permissions
from vendor_layers.checkpoint.formats.files import os_errors, sync
from vendor_layers.checkpoint.formats.transaction import locked
from vendor_layers.checkpoint.formats.weight_sets import holds_tensors
from vendor_layers.errors import CheckpointError, UsageError


def check_destination(source: Path, destination: Path, force: bool) -> Path:
    """The destination's real path, if it may be written."""
    real, origin = Path(os.path.realpath(destination)), Path(os.path.realpath(source))
    if real.is_relative_to(origin) or origin.is_relative_to(real):
        raise UsageError(
            f"{destination} overlaps the source, {source}, which is never changed. Choose a "
            "folder that is neither inside it nor around it."
        )
    with os_errors(f"read {destination}"):
        if real.exists() and not real.is_dir():
            raise UsageError(f"{destination} is a file. Give the name of a new folder.")
        if os.path.ismount(real):
            raise UsageError(f"{destination} is a mount point. Name a new folder inside it.")
        if not real.exists() or not any(real.iterdir()):
            return real
        if detection.format_of(real) is None:
            raise UsageError(
                f"{destination} is not empty, and is not a checkpoint, so not even --force "
                "replaces it. Give the name of a new folder."
            )
    if not force:
        raise UsageError(
            f"{destination} already holds a checkpoint. Add --force to replace it, which deletes "
            "everything else in that folder too."
        )
    return real


def copy_into(folder: Path, entries: Iterable[Path]) -> None:
    """Without their modes: the Hub's cache keeps its files read-only."""
    for entry in entries:
        if entry.is_dir():
            shutil.copytree(entry, folder / entry.name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(entry, folder / entry.name)


def _keep_permissions(folder: Path, destination: Path) -> None:
    """Each entry gets those of its namesake. Weights under a new name get the earlier weights'."""
    weights = sorted(path for path in destination.rglob("*") if holds_tensors(path.name))
    for path in folder.rglob("*"):
        namesake = destination / path.relative_to(folder)
        permissions.inherit(path, [namesake, *(weights if holds_tensors(path.name) else ())])


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    destination.parent.mkdir(parents=True, exist_ok=True)
    token = secrets.token_hex(4)
    folder = destination.with_name(f"{destination.name}.partial-{token}")
    replaced = destination.with_name(f"{destination.name}.replaced-{token}")
    replacing = destination.exists() and any(destination.iterdir())
    earlier = permissions.Permissions.of(destination) if destination.exists() else None
    folder.mkdir(0o777 if earlier is None else permissions.PRIVATE)
    try:
        with ExitStack() as privacy:
            if earlier is not None:  # first, so that files get the group that they would there
                earlier.writable.give_to(folder)
                privacy.enter_context(permissions.private_while_filled(folder))
            yield folder
            for path in (*folder.rglob("*"), folder):
                sync(path)
            if earlier is not None:
                _keep_permissions(folder, destination)
        if earlier is not None:
            earlier.give_to(folder)
        if replacing:
            with locked(destination):
                destination.rename(replaced)
        folder.rename(destination)  # fails if something has filled the destination meanwhile
    except BaseException:
        if replaced.exists() and not destination.exists():
            replaced.rename(destination)
        shutil.rmtree(folder, ignore_errors=True)
        raise
    try:
        sync(destination.parent)
        if replacing:
            shutil.rmtree(replaced)
    except OSError as error:
        raise CheckpointError(f"Wrote {destination}, but could not tidy up: {error}.") from error
