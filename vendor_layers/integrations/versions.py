"""The library versions that the tables are tested with."""

from __future__ import annotations

import sys
import warnings
from importlib import metadata

TESTED = {
    "paddle": ("3.2.2", "3.3.1"),
    "paddlenlp": ("3.0.0b4",),
    "paddleformers": ("1.2.0",),
}


def _installed(package: str) -> str | None:
    """The version, found without importing the package."""
    version = getattr(sys.modules.get(package), "__version__", None)
    if version is None:
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            return None
    # Releases of PaddleNLP and PaddleFormers append the date of the import, as ".post20250101".
    return str(version).partition(".post")[0].partition("+")[0]


def warn_if_untested() -> None:
    for package, tested in TESTED.items():
        version = _installed(package)
        if version is not None and version not in tested:
            warnings.warn(
                f"vendor_layers: retrofit() is tested with {package} {' and '.join(tested)}, but "
                f"{version} is installed. Install a tested version, or compare a step's loss and "
                "gradients with those of one unpatched process.",
                stacklevel=3,
            )
