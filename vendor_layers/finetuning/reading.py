"""A data file's texts and conversations, read a little at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vendor_layers.errors import UsageError
from vendor_layers.models.conversations import Conversation, conversation_of
from vendor_layers.models.text_files import BLOCK, opened


class Text(NamedTuple):
    """`place` is for errors. `blocks` must be used up before the next record is read."""

    place: str
    blocks: Iterable[str]


def require_readable(path: Path) -> None:
    """A pipe will not do, since the file is read again for its digest."""
    if not path.is_file():
        what = "is not a regular file" if path.exists() else "does not exist"
        raise UsageError(f"{path} {what}. Give a file of plain text or of JSON lines.")
    with opened(path, None):
        pass


def records(path: Path, encoding: str | None) -> Iterator[Text | Conversation]:
    with opened(path, encoding) as file:
        if file.is_json():
            yield from (_record(place, row) for place, row in file.rows())
        else:
            yield Text(str(path), _with_one_last_line_feed(file.blocks()))


def _with_one_last_line_feed(blocks: Iterable[str]) -> Iterator[str]:
    """How a file ends depends on its editor, and is nothing to learn."""
    blank = ""
    for block in blocks:
        if kept := block.rstrip():
            yield blank + kept
            blank = ""
        blank += block[len(kept) :]
    yield "\n"


def _record(place: str, row: Any) -> Text | Conversation:
    if isinstance(row, dict) and row.get("messages") is not None:
        return conversation_of(place, row["messages"], row.get("tools"))
    if not isinstance(row, dict) or "text" not in row:
        keys = f" It has {', '.join(map(repr, row))}." if isinstance(row, dict) and row else ""
        raise UsageError(f'{place} must be an object with "text" or "messages".{keys}')
    if not isinstance(text := row["text"], str):
        raise UsageError(f'{place} has a "text" that is not a string: {json.dumps(text)[:40]}.')
    return Text(place, (text[start : start + BLOCK] for start in range(0, len(text), BLOCK)))
