"""From texts and conversations to token ids, and which of them count in the loss."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from vendor_layers.errors import UsageError
from vendor_layers.finetuning.reading import Text
from vendor_layers.models import Tokenizer
from vendor_layers.models.conversations import Conversation
from vendor_layers.models.sampling import stored_settings

_CONTEXT = 1024  # characters on each side of a cut, so that its tokens are those of the whole text
_PLACEHOLDER = "\U0010fffd"  # a private-use character


class Encoder:
    """Gives int32 arrays. A token that does not count is stored as `~id`, which is negative."""

    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = Tokenizer(folder), vocabulary
        backend, named = self._tokenizer.backend, self._tokenizer.special_tokens
        stops = np.atleast_1d(stored_settings(folder)["eos_token_id"]).tolist()
        stops = [stop for stop in stops if isinstance(stop, int) and 0 <= stop < vocabulary]
        given = [named.get("eos_token"), *map(backend.id_to_token, stops)]
        ends = [token for token in given if token and backend.token_to_id(token) is not None]
        special = [t.content for t in backend.get_added_tokens_decoder().values() if t.special]
        self._end_token = re.compile(_any_of(ends))
        self._closing_token = re.compile(rf"\s*(?:{_any_of([*ends, *special])})")
        probe = backend.encode("a")
        added = itertools.takewhile(lambda sequence: sequence is None, probe.sequence_ids)
        self._before = probe.ids[: len(list(added))]
        self._after = [backend.token_to_id(token) for token in ends[:1]]

    def text(self, text: Text) -> Iterator[np.ndarray]:
        """With the tokenizer's start token and one end token. Nothing for a blank text."""
        blocks, blank = iter(text.blocks), ""
        for block in blocks:
            if block.strip():
                break
            blank += block
        else:
            return
        last = self._before
        for ids in self._in_windows(text.place, itertools.chain([blank + block], blocks)):
            yield self._array(text.place, last)
            last = ids
        yield self._array(text.place, last + self._after * (last[-1:] != self._after))

    def _in_windows(self, place: str, blocks: Iterator[str]) -> Iterator[list[int]]:
        """The tokenizer needs some hundred bytes for each character, so it never gets a book."""
        window, start = next(blocks), 0
        for block in blocks:
            if (stop := len(window) - _CONTEXT) > start + _CONTEXT:
                found = self._encoded(place, window)
                spans = zip(found.ids, found.offsets, strict=True)
                yield [token for token, (at, _) in spans if start <= at < stop]
                window, start = window[stop - _CONTEXT :], _CONTEXT
            window += block
        found = self._encoded(place, window)
        yield [
            token for token, (at, _) in zip(found.ids, found.offsets, strict=True) if start <= at
        ]

    def conversation(self, chat: Conversation) -> np.ndarray:
        """It ends with the last token that counts."""
        turns = [
            index
            for index, message in enumerate(chat.messages)
            if message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not turns:
            raise UsageError(f"{chat.place} has no message of the assistant's to learn from.")
        try:
            text = self._rendered(chat, chat.messages)
            spans = [self._turn(chat, text, index) for index in turns]
        except UsageError as error:
            raise UsageError(f"{chat.place}: {error}") from error
        found = self._encoded(chat.place, text)
        ids, (starts, stops) = (
            self._array(chat.place, found.ids),
            np.reshape(found.offsets, (-1, 2)).T,
        )
        counts = np.any([(stops > start) & (starts < stop) for start, stop in spans], axis=0)
        if not counts[1:].any():
            raise UsageError(f"{chat.place} has no token of the assistant's to learn from.")
        return np.where(counts, ids, ~ids)[: np.flatnonzero(counts)[-1] + 1]

    def _rendered(self, chat: Conversation, messages: list[Any], prompts: bool = False) -> str:
        return self._tokenizer.render_chat(messages, prompts, tools=chat.tools)

    def _content(self, chat: Conversation, text: str, index: int) -> tuple[int, int] | None:
        """Where a message's content is: the part of `text` that changes with it.

        The text of the first messages alone would not tell. Templates such as Qwen3's and
        Mistral's write a message differently once another follows it.
        """
        messages = list(chat.messages)
        messages[index] = messages[index] | {"content": _PLACEHOLDER}
        if (other := self._rendered(chat, messages)) == text:
            return None
        start = _shared_length(text, other)
        return start, len(text) - _shared_length(text[start:][::-1], other[start:][::-1])

    def _turn(self, chat: Conversation, text: str, index: int) -> tuple[int, int]:
        """What the model would write: from the end of its prompt to its end token."""
        calls_tools, prompted = bool(chat.messages[index].get("tool_calls")), []
        with suppress(UsageError):  # a template may refuse a conversation that ends there
            prompt = self._rendered(chat, chat.messages[:index], prompts=True)
            prompted = [len(prompt)] * text.startswith(prompt)
        content = self._content(chat, text, index)
        if content is None and not (calls_tools and prompted):
            raise UsageError(f"the model's chat template leaves out message {index + 1}.")
        start, stop = content or prompted * 2
        end = None if calls_tools else self._closing_token.match(text, stop)
        if end is None:
            later = (self._content(chat, text, i) for i in range(index + 1, len(chat.messages)))
            limit = next((span[0] for span in later if span), len(text))
            end = self._end_token.search(text, stop, limit)
        return min([start, *prompted]), end.end() if end else stop

    def _encoded(self, place: str, text: str) -> Any:
        try:
            text.encode()
        except UnicodeError as error:
            raise UsageError(f"{place} has half of a surrogate pair, which is no text.") from error
        try:
            return self._tokenizer.backend.encode(text, add_special_tokens=False)
        except Exception as error:  # it raises no narrower kind
            raise UsageError(f"{place} cannot be tokenised: {error}.") from error

    def _array(self, place: str, ids: list[int]) -> np.ndarray:
        if max(ids, default=0) >= self._vocabulary:
            raise UsageError(
                f"{place} has the token {self._tokenizer.backend.id_to_token(max(ids))!r}, which "
                f"is beyond the model's {self._vocabulary}. Is tokenizer.json that of this model?"
            )
        return np.array(ids, np.int32)


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  (they are no paths)


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
