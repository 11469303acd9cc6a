"""Prompts as people type and save them, and their ids."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from vendor_layers.errors import UsageError
from vendor_layers.models.config import Config
from vendor_layers.models.tokenizer import Tokenizer

_MARKED = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}


class Prompt(NamedTuple):
    """A text or a list of messages, and where it is from, for errors."""

    place: str
    content: Any


def decoded(data: bytes, source: object) -> str:
    """UTF-8, unless a byte-order mark says otherwise. Every line break becomes a line feed."""
    encoding = next((name for mark, name in _MARKED.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source} is not UTF-8, at line {line}. Save it as UTF-8.") from error
    if "\0" in text:
        raise UsageError(f"{source} has zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return re.sub("\r\n?", "\n", text)


def in_file(path: Path) -> list[Prompt]:
    """One for each line that is not blank."""
    try:
        lines = decoded(path.read_bytes(), path).split("\n")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    prompts = [
        Prompt(f"Line {number} of {path}", line.removeprefix("\ufeff"))  # files may be joined
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not prompts:
        raise UsageError(f"{path} has no prompt. Put one on each line.")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    return list(map(_parsed, prompts)) if is_json else prompts


def _parsed(line: Prompt) -> Prompt:
    try:
        row = json.loads(line.content)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{line.place} is not one JSON value: {error}.") from error
    if isinstance(row, dict):
        row = next((row[key] for key in ("messages", "prompt", "text") if row.get(key)), None)
    is_chat = isinstance(row, list) and all(isinstance(m, dict) and "role" in m for m in row)
    if not (isinstance(row, str) or (row and is_chat)):
        raise UsageError(
            f'{line.place} must be a string, or an object with "prompt", "text" or "messages". '
            'Each message has a "role" and a "content".'
        )
    return Prompt(line.place, row)


def ids_of(
    prompt: Prompt, tokenizer: Tokenizer, config: Config, chat: bool, system: str | None
) -> list[int]:
    """With `chat`, a text is the user's message. Messages always go through the template."""
    content = prompt.content
    if not content:
        raise UsageError(f"{prompt.place} is empty.")
    if chat and isinstance(content, str):
        content = [{"role": "user", "content": content}]
    try:
        if not (is_text := isinstance(content, str)):
            if system is not None and content[0]["role"] != "system":
                content = [{"role": "system", "content": system}, *content]
            content = tokenizer.render_chat(content, add_generation_prompt=True)
        ids = tokenizer.encode(content, add_special_tokens=is_text)
    except UsageError as error:
        raise UsageError(f"{prompt.place}: {error}") from error
    if not ids:
        raise UsageError(f"{prompt.place} has no tokens.")
    if max(ids) >= config.vocab_size:
        raise UsageError(
            f"{prompt.place} has the token {tokenizer.backend.id_to_token(max(ids))!r}, which is "
            f"beyond the model's {config.vocab_size}. Is tokenizer.json that of this model?"
        )
    return ids
