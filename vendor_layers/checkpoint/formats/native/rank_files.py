"""A rank's own file, of JSON: its random streams and its `extra`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from vendor_layers.checkpoint.formats import limits
from vendor_layers.checkpoint.formats.files import parse_json, sync
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import RANK, File
from vendor_layers.errors import CheckpointError, UsageError


def encode(streams: dict[str, Any], extra: Any) -> bytes:
    """It refuses what would not come back as it went in."""
    try:
        limits.require_modest("extra", extra, limits.JSON_VALUES, limits.NESTING - 1)
        _require_text_keys(extra)
        data = json.dumps({"streams": streams, "extra": extra}, default=_plain).encode()
        limits.require("the size of extra in bytes", len(data), limits.JSON_BYTES)
        limits.require_few_values("extra", data)
    except CheckpointError as error:
        cause = str(error).partition(". ")[0]
        raise UsageError(f"{cause}. Keep large data in a file of its own.") from error
    return data


def _require_text_keys(value: Any) -> None:
    for key in value if isinstance(value, dict) else ():
        if not isinstance(key, str):
            raise UsageError(f"extra has the key {key!r}, and JSON's are strings. Use str(key).")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _require_text_keys(item)


def _plain(value: object) -> Any:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    raise UsageError(
        f"extra holds a {type(value).__name__}. Give only numbers, strings, None, lists and dicts."
    )


def write(path: Path, data: bytes) -> File:
    """All of it counts as its header, so that one checksum covers it."""
    with path.open("xb") as file:
        file.write(data)
    sync(path)
    return File(RANK, len(data), len(data), crc32(data))


def read(reader: Reader, name: str) -> dict[str, Any]:
    found = parse_json(path := reader.contents.folder / name, bytes(reader.check_file(name)))
    if "extra" not in found or not isinstance(found.get("streams"), dict):
        raise CheckpointError(f"{path} is malformed. Restore it from a copy.")
    return found
