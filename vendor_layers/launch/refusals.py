"""Carries a refusal from a command's ranks to the command, which shows it once and in one line."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vendor_layers.errors import CollectiveError, VendorLayersError

_FILE = "refusal.txt"


@contextmanager
def noted_in(folder: str) -> Iterator[None]:
    """Around a rank's work."""
    try:
        yield
    except CollectiveError:  # a rank has died, and the launcher will say which
        raise
    except VendorLayersError as error:
        with suppress(FileExistsError), Path(folder, _FILE).open("xb") as file:
            file.write(str(error).encode(errors="replace"))
        sys.exit(2)


@contextmanager
def raised_from(folder: Path) -> Iterator[None]:
    """Around the command's launch."""
    (path := folder / _FILE).unlink(missing_ok=True)
    yield
    if path.exists():
        raise VendorLayersError(path.read_text("utf-8", "replace"))
