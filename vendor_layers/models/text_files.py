"""Files of text or of JSON rows, as people save them. Prompts and training data are both such."""

from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from vendor_layers.errors import UsageError

BLOCK = 1 << 15  # characters
_MARKED = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".docx", ".pdf", ".gz", ".zip")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# A list of messages is one row, and not a list of rows.
_LIST_START = re.compile(r'\s*\[\s*(\{(?!\s*"(role|content)")|"|\])')
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class TextFile:
    """A byte-order mark prevails over `encoding`, and every line break becomes a line feed."""

    def __init__(self, raw: BinaryIO, name: str, encoding: str | None) -> None:
        start, self._name = raw.read(4), name
        encoding = next((e for mark, e in _MARKED.items() if start.startswith(mark)), encoding)
        try:  # bytes that do not decode become surrogates, so that their line can be named
            self._file = io.TextIOWrapper(raw, encoding or "utf-8", "surrogateescape")
        except LookupError as error:
            raise UsageError(f"--encoding {encoding} is not an encoding of text.") from error

    def blocks(self) -> Iterator[str]:
        """The whole text, a little at a time."""
        return self._checked(iter(lambda: self._file.read(BLOCK), ""))

    def is_json(self) -> bool:
        """By its start too, or the model would get a misnamed file's JSON syntax as text."""
        is_named = self._name.lower().endswith(_JSON_SUFFIXES)
        return is_named or bool(_JSON_START.match(next(self.blocks(), "")))

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each that is not blank, after its place for errors."""
        for number, line in self._numbered_lines():
            yield f"Line {number} of {self._name}", line

    def rows(self) -> Iterator[tuple[str, Any]]:
        """The value on each line, or in the file's one list, after its place for errors."""
        if _LIST_START.match(next(self.blocks(), "")):
            for number, row in enumerate(self._parsed("".join(self.blocks()), 1), 1):
                yield f"Item {number} of {self._name}", row
        else:
            for number, line in self._numbered_lines():
                yield f"Line {number} of {self._name}", self._parsed(line.strip(), number)

    def _numbered_lines(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(self._checked(self._file), 1):
            if line.strip():
                yield number, line.removesuffix("\n")

    def _checked(self, parts: Iterable[str]) -> Iterator[str]:
        line, wanted = 1, f"{self._file.encoding.removesuffix('-sig').upper()} text"
        remedy = "Save it as UTF-8, or name its encoding with --encoding."
        try:
            self._file.seek(0)
            for part in parts:
                if found := _NOT_TEXT.search(part):
                    line += part.count("\n", 0, found.start())
                    fault = "has a zero byte, so it is not" if found[0] == "\0" else "is not"
                    raise UsageError(f"Line {line} of {self._name} {fault} {wanted}. {remedy}")
                line += part.count("\n")
                yield part.replace("\ufeff", "")  # files that were joined have a mark each
        except UnicodeError as error:
            raise UsageError(f"{self._name} is not {wanted}. {remedy}") from error
        except OSError as error:
            raise UsageError(f"Cannot read {self._name}: {error.strerror}.") from error

    def _parsed(self, text: str, line: int) -> Any:
        try:
            return json.loads(text, strict=False, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"Line {line + error.lineno - 1} of {self._name} is not JSON: {error.msg}, at "
                f'column {error.colno}. Each line must be one whole row, such as {{"text": "..."}}.'
            ) from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"Line {line} of {self._name} cannot be read: {error}.") from error


@contextmanager
def opened(path: Path, encoding: str | None) -> Iterator[TextFile]:
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise UsageError(
            f"{path} is a {path.suffix} file. Give plain text, or JSON lines with "
            '"text" or "messages".'
        )
    try:
        with path.open("rb") as raw:
            seekable = raw if raw.seekable() else io.BytesIO(raw.read())  # as a pipe is not
            yield TextFile(seekable, str(path), encoding)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"an object has two values for {key!r}")
    return found
