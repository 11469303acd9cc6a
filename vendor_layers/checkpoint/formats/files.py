"""File-system steps that every format shares."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from vendor_layers.checkpoint.formats import limits
from vendor_layers.errors import CheckpointError, UsageError


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"A checkpoint's path must name a folder, not {path!r}.")
    return Path(os.path.expanduser(path))  # Path's own raises on `~name` of no user


@contextmanager
def os_errors(doing: str, outcome: str = "") -> Iterator[None]:
    """Turn the system's errors into ours. `doing` follows the word "Cannot"."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        message = f"Cannot {doing}: {error.strerror or error}{where}. {outcome}"
        raise CheckpointError(message.strip()) from error


def read_bytes(path: Path, limit: int, kind: str = "") -> bytes:
    with os_errors(f"read {kind}{path}"):
        limits.require(f"the size of {path} in bytes", path.stat().st_size, limit)
        with path.open("rb") as file:
            data = file.read(path.stat().st_size or limit + 1)  # a pipe has no size
    limits.require(f"the size of {path} in bytes", len(data), limit)
    return data


def read_json(path: Path, limit: int = limits.JSON_BYTES) -> dict[str, Any]:
    return parse_json(path, read_bytes(path, limit))


def parse_json(path: Path, data: bytes) -> dict[str, Any]:
    limits.require_few_values(path, data)
    try:
        found = json.loads(data)
    except RecursionError:
        limits.require(f"the nesting of {path}", limits.NESTING + 1, limits.NESTING)
    except ValueError as error:
        raise CheckpointError(f"{path} is truncated or is not JSON: {error}.") from error
    limits.require_modest(path, found)
    if not isinstance(found, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(found).__name__}.")
    return found


def inside(listing: Path, name: object, *, links_may_leave: bool = False) -> str:
    """`name`, once it is known to be a file within the folder of `listing`, which names it."""
    plain = isinstance(name, str) and name.isprintable() and "\\" not in name
    path, folder = PurePosixPath(str(name)), listing.parent
    if plain and path.parts and not path.is_absolute() and ".." not in path.parts:
        real = Path(os.path.realpath(folder / path))
        if links_may_leave or real.is_relative_to(os.path.realpath(folder)):
            return str(name)
    raise CheckpointError(
        f"{listing} names {name!r}, which is outside its folder. A checkpoint's files must be "
        "inside the folder, and must not be links that lead out of it."
    )


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
