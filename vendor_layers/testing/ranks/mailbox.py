"""The files through which the first process asks the ranks for a case, and hears back."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.02


def post(path: Path, message: Any) -> None:
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(json.dumps(message, default=str))
    unfinished.rename(path)


def read(path: Path) -> Any:
    """The message, or None if there is none yet."""
    return json.loads(path.read_text()) if path.exists() else None
