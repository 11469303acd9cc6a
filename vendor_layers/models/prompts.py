"""Prompts as people type and save them, and their ids."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any, NamedTuple

from vendor_layers.errors import UsageError
from vendor_layers.models.config import Config
from vendor_layers.models.conversations import Conversation, conversation_of
from vendor_layers.models.text_files import TextFile, opened
from vendor_layers.models.tokenizer import Tokenizer


class Prompt(NamedTuple):
    """A text, and where it is from, for errors."""

    place: str
    text: str


def piped(data: bytes, encoding: str | None) -> Prompt:
    file = TextFile(io.BytesIO(data), "standard input", encoding)
    return Prompt("The prompt", "".join(file.blocks()).removesuffix("\n"))


def in_file(path: Path, encoding: str | None = None) -> list[Prompt | Conversation]:
    """One for each row of JSON, or else for each line that is not blank."""
    with opened(path, encoding) as file:
        rows = file.rows() if file.is_json() else file.lines()
        prompts = [_prompt(place, row) for place, row in rows]
    if not prompts:
        raise UsageError(f"{path} has no prompt. Put one on each line.")
    return prompts


def _prompt(place: str, row: Any) -> Prompt | Conversation:
    tools = None
    if isinstance(row, dict):
        tools = row.get("tools")
        values = [row[key] for key in ("messages", "prompt", "text") if row.get(key) is not None]
        row = max(values, key=bool, default=None)  # the first that is not empty, if any
    if isinstance(row, str):
        return Prompt(place, row)
    if not (row and isinstance(row, list)):
        raise UsageError(
            f'{place} must be a string, or an object with "prompt", "text" or "messages".'
        )
    chat = conversation_of(place, row, tools)
    if chat.messages[-1]["role"] == "assistant":  # as a row of training data does
        raise UsageError(
            f"{place} ends with the assistant's message, so there is nothing to answer. Remove "
            "that message."
        )
    return chat


def as_chat(prompt: Prompt | Conversation, system: str | None) -> Conversation:
    """A text becomes the user's message. A conversation's own system message prevails."""
    if isinstance(prompt, Prompt):
        prompt = Conversation(prompt.place, [{"role": "user", "content": _text_of(prompt)}])
    if system is None or prompt.messages[0]["role"] == "system":
        return prompt
    return prompt._replace(messages=[{"role": "system", "content": system}, *prompt.messages])


def _text_of(prompt: Prompt) -> str:
    if not prompt.text:
        raise UsageError(f"{prompt.place} is empty.")
    return prompt.text


def ids_of(prompt: Prompt | Conversation, tokenizer: Tokenizer, config: Config) -> list[int]:
    text = _text_of(prompt) if isinstance(prompt, Prompt) else ""
    try:
        if isinstance(prompt, Conversation):
            text = tokenizer.render_chat(prompt.messages, True, tools=prompt.tools)
        ids = tokenizer.encode(text, add_special_tokens=isinstance(prompt, Prompt))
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
