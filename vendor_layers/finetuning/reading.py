"""A data file's texts and conversations, read a little at a time."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from vendor_layers.errors import UsageError

_MARKED = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".docx", ".pdf", ".gz", ".zip")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_BLOCK = 1 << 15  # characters


class Text(NamedTuple):
    """`place` is for errors. `blocks` must be used up before the next record is read."""

    place: str
    blocks: Iterable[str]


class Conversation(NamedTuple):
    place: str
    messages: list[dict[str, Any]]
    tools: Any = None


def require_readable(path: Path) -> None:
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise UsageError(
            f"{path} is a {path.suffix} file. Give plain text, or JSON lines with "
            '"text" or "messages".'
        )
    if not path.is_file():
        what = "is not a regular file" if path.exists() else "does not exist"
        raise UsageError(f"{path} {what}. Give a file of plain text or of JSON lines.")
    with _opened(path, None):
        pass


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """A byte-order mark decides. Bytes that do not decode become surrogates, to be found later."""
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        encoding = next((e for mark, e in _MARKED.items() if start.startswith(mark)), encoding)
        try:
            file = path.open(encoding=encoding or "utf-8", errors="surrogateescape")
        except LookupError as error:
            raise UsageError(f"--encoding {encoding} is not an encoding of text.") from error
        with file:
            yield file
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def _checked(parts: Iterable[str], path: Path, encoding: str) -> Iterator[str]:
    line, remedy = 1, "Save it as UTF-8, or name its encoding with --encoding."
    try:
        for part in parts:
            if found := _NOT_TEXT.search(part):
                line += part.count("\n", 0, found.start())
                raise UsageError(f"Line {line} of {path} is not {encoding} text. {remedy}")
            line += part.count("\n")
            yield part.replace("\ufeff", "")  # files that were joined have a mark each
    except UnicodeError as error:
        raise UsageError(f"{path} is not {encoding} text. {remedy}") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def records(path: Path, encoding: str | None) -> Iterator[Text | Conversation]:
    """JSON is known by its start too, or a misnamed file would teach the model JSON's syntax."""
    with _opened(path, encoding) as file:

        def blocks() -> Iterator[str]:
            file.seek(0)
            return _checked(iter(lambda: file.read(_BLOCK), ""), path, file.encoding)

        start = next(blocks(), "")
        if path.suffix.lower() not in _JSON_SUFFIXES and not _JSON_START.match(start):
            yield Text(str(path), _with_one_last_line_feed(blocks()))
        elif re.match(r"\s*\[\s*(\{(?!\s*\"(role|content)\")|\])", start):
            for number, row in enumerate(_parsed("".join(blocks()), path, 1), 1):
                yield _record(f"Item {number} of {path}", row)
        else:
            file.seek(0)
            for number, line in enumerate(_checked(file, path, file.encoding), 1):
                if line.strip():
                    yield _record(f"Line {number} of {path}", _parsed(line.strip(), path, number))


def _with_one_last_line_feed(blocks: Iterable[str]) -> Iterator[str]:
    """How a file ends depends on its editor, and is nothing to learn."""
    blank = ""
    for block in blocks:
        if kept := block.rstrip():
            yield blank + kept
            blank = ""
        blank += block[len(kept) :]
    yield "\n"


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"Line {line + error.lineno - 1} of {path} is not JSON: {error.msg}, at column "
            f'{error.colno}. Each line must be one whole object, such as {{"text": "..."}}.'
        ) from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Line {line} of {path} cannot be read: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"an object has two values for {key!r}")
    return found


def _record(place: str, row: Any) -> Text | Conversation:
    if isinstance(row, dict) and row.get("messages") is not None:
        if not isinstance(row["messages"], list):
            raise UsageError(f'{place} has "messages" that are not a list.')
        messages = [_message(f"{place}: message {n}", m) for n, m in enumerate(row["messages"], 1)]
        return Conversation(place, messages, row.get("tools"))
    if not isinstance(row, dict) or "text" not in row:
        keys = f" It has {', '.join(map(repr, row))}." if isinstance(row, dict) and row else ""
        raise UsageError(f'{place} must be an object with "text" or "messages".{keys}')
    if not isinstance(text := row["text"], str):
        raise UsageError(f'{place} has a "text" that is not a string: {json.dumps(text)[:40]}.')
    return Text(place, (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK)))


def _message(place: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or "role" not in message:
        raise UsageError(f'{place} must be an object with a "role" and a "content".')
    if message["role"] not in _ROLES:
        raise UsageError(
            f"{place} has the role {message['role']!r}. Use system, user, assistant or tool."
        )
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise UsageError(f'{place} must have a "content" that is text.')
    # A table that was written as JSON has a null for each key that another message has.
    return {key: value for key, value in message.items() if value is not None} | {
        "content": content
    }


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
