"""Reads a table's file, which is bounded in size and nesting and has no key twice."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

from vendor_layers.errors import PatchError

MAX_BYTES = 2 * 1024 * 1024
MAX_NESTING = 8


def read(path: Path) -> object:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PatchError(
            f"Cannot read the patch table {path}: {error.strerror}. Give the path of a JSON file."
        ) from error
    if len(data) > MAX_BYTES:
        raise PatchError(
            f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. "
            "Split it into several tables."
        )
    try:
        # No field is a number, and float() takes the huge literals that int() refuses.
        document = json.loads(data, parse_int=float, object_pairs_hook=_without_duplicates)
        _limit_nesting(document, MAX_NESTING)
    except PatchError as error:
        raise PatchError(f"{path}: {error}") from None
    except UnicodeDecodeError as error:
        raise PatchError(f"{path}: not {error.encoding} text. Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise PatchError(
                f"{path} is empty. A table with no patches is written as {{}}."
            ) from None
        raise PatchError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "JSON needs double quotes, and has no comments or trailing commas."
        ) from error
    except RecursionError:
        raise PatchError(
            f"{path}: nesting is deeper than the limit of {MAX_NESTING}. "
            "A table is an object that maps each target to a list of patches."
        ) from None
    return document


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise PatchError(f"duplicate key {json.dumps(key)}. Merge the two entries.")
    return dict(pairs)


def _limit_nesting(value: object, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError  # as the parser does at its own, larger limit
        for member in value.values() if isinstance(value, dict) else value:
            _limit_nesting(member, levels - 1)
