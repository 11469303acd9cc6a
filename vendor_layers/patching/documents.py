"""Reads a table's file: bounded in size and nesting, and with a line number for every part."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path

from vendor_layers.errors import PatchError

MAX_BYTES = 2 * 1024 * 1024
MAX_NESTING = 8

# The keys and indices that lead from the top of a document to one of its parts.
Route = tuple[str | int, ...]

# The closing quote is optional so that an unterminated string costs one pass, not one per quote.
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{},\n]')


def read(path: Path) -> tuple[object, dict[Route, int]]:
    """The document, and the line on which each key and each container starts."""
    text = _text(path)
    if not text.strip():
        raise PatchError(f"{path} is empty. A table with no patches is written as {{}}.")
    try:
        # No field is a number, and float() takes the huge literals that int() refuses.
        document = json.loads(text, parse_int=float)
    except json.JSONDecodeError as error:
        raise PatchError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "JSON needs double quotes, and has no comments or trailing commas."
        ) from error
    except RecursionError as error:
        _lines(path, text)  # names the place where the nesting passes the limit
        raise PatchError(f"{path} is nested too deeply to read.") from error
    return document, _lines(path, text)


def _text(path: Path) -> str:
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
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PatchError(f"{path}, line {line}: not {encoding} text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


@dataclass
class _Container:
    route: Route
    position: str | int | None  # an array's index, an object's key, or None before a key


def _lines(path: Path, text: str) -> dict[Route, int]:
    """Walks well-formed JSON for what the json module does not report: lines and duplicates."""
    lines: dict[Route, int] = {}
    stack: list[_Container] = []
    line = 1
    for token in _TOKEN.findall(text):
        top = stack[-1] if stack else None
        if token == "\n":
            line += 1
        elif token in ("[", "{"):
            if len(stack) == MAX_NESTING:
                raise PatchError(
                    f"{path}, line {line}: nesting is deeper than the limit of {MAX_NESTING}. "
                    "A table is an object that maps each target to a list of patches."
                )
            route = () if top is None or top.position is None else (*top.route, top.position)
            lines.setdefault(route, line)
            stack.append(_Container(route, 0 if token == "[" else None))
        elif token in ("]", "}"):
            stack.pop()
        elif top and token == ",":
            top.position = top.position + 1 if isinstance(top.position, int) else None
        elif top and top.position is None:
            key = top.position = json.loads(token)
            route = (*top.route, key)
            if route in lines:
                raise PatchError(
                    f"{path}, line {line}: duplicate key {token}, first on line "
                    f"{lines[route]}. Merge the two entries."
                )
            lines[route] = line
    return lines
