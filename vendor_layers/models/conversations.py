"""A conversation from a file. It is checked here, since a chat template writes out any value."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any, NamedTuple

from vendor_layers.errors import UsageError

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class Conversation(NamedTuple):
    """`place` is for errors."""

    place: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


def conversation_of(place: str, messages: Any, tools: Any = None) -> Conversation:
    if not isinstance(messages, list):
        raise UsageError(f'{place} has "messages" that are not a list.')
    checked = [_message(f"{place}: message {n}", m) for n, m in enumerate(messages, 1)]
    return Conversation(place, checked, _objects(place, "tools", tools))


def _objects(place: str, key: str, value: Any) -> list[dict[str, Any]] | None:
    """Data sets often hold such a list as JSON in a string, since its items have no one schema."""
    if value and isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if value and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise UsageError(f'{place} has "{key}" that are not a list of objects.')
    return value or None


def _message(place: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or "role" not in message:
        raise UsageError(f'{place} must be an object with a "role" and a "content".')
    if message["role"] not in _ROLES:
        raise UsageError(
            f"{place} has the role {message['role']!r}. Use system, user, assistant or tool."
        )
    content = message.get("content")
    calls = _objects(place, "tool_calls", message.get("tool_calls"))
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    elif content is None and calls:
        content = ""
    if not isinstance(content, str):
        raise UsageError(f'{place} must have a "content" that is text.')
    # A table that was written as JSON has a null for each key that another message has.
    settled = message | {"content": content, "tool_calls": calls}
    return {key: value for key, value in settled.items() if value is not None}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
