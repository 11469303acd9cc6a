"""The loop that continues a batch of prompts, a token at a time."""

from __future__ import annotations

import numbers
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.backend.token_rule import NO_TOKEN, TokenRule
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import CONTEXT, EXPERT, PIPELINE, TENSOR
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.models.config import Config
from vendor_layers.models.inputs import Inputs, rotary_tables, to_device
from vendor_layers.models.sampling import Sampling
from vendor_layers.resolver import resolve


def _checked(prompts: Any, vocabulary: int) -> list[list[int]]:
    def listed(values: Any) -> list[Any]:
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise UsageError("generate takes a list of prompts, each a list of ids: [[1, 5], [7]].")
        return values.tolist() if isinstance(values, Tensor | np.ndarray) else list(values)

    rows = [listed(prompt) for prompt in listed(prompts)]
    for index, row in enumerate(rows):
        if not row:
            raise UsageError(f"Prompt {index} is empty. Give it at least one id.")
        for token in row:
            if not (isinstance(token, numbers.Integral) and 0 <= int(token) < vocabulary):
                raise UsageError(
                    f"Prompt {index} has {token!r}, but the ids run from 0 to {vocabulary - 1}."
                )
    return [list(map(int, row)) for row in rows]


def _draws(sampling: Sampling, rows: int) -> list[np.random.Generator]:
    """A stream for each prompt, alike on all the ranks that share the model."""
    if sampling.seed is not None or sampling.temperature == 0:
        return [np.random.default_rng(sampling.seed) for _ in range(rows)]
    seed = secrets.randbits(31)
    for axis in (TENSOR, PIPELINE, CONTEXT):
        if (peers := ParallelGroup(axis=axis)).degree > 1:
            seed = peers.tell(seed, "the seed of generate")[0]
    return [np.random.default_rng([seed, row]) for row in range(rows)]


class Reader(Protocol):
    def next_logits(
        self, texts: Sequence[list[int]], running: Sequence[int]
    ) -> tuple[Tensor, Sequence[int]]:
        """Rows of logits, and which is that of each running text's next token.

        Each running text has grown by one token since the call before, if there was one.
        """


class PaddedTexts:
    """Rows that are padded on the left, so that all end together and a window fits each."""

    def __init__(self, config: Config, score: Callable[[Inputs], Tensor]) -> None:
        self._config, self._score = config, score
        self._caches: list[ops.KeyValueCache] = []
        self._cached = 0

    def next_logits(
        self, texts: Sequence[list[int]], running: Sequence[int]
    ) -> tuple[Tensor, Sequence[int]]:
        texts = texts or [[0]]
        if self._cached:
            self._ids: np.ndarray = np.column_stack([self._ids, [text[-1] for text in texts]])
        else:
            width = max(map(len, texts))
            self._padding = np.array([[width - len(text)] for text in texts])
            self._ids = np.array([[0] * (width - len(text)) + text for text in texts])
        return self._score(self._unread()), running

    def _unread(self) -> Inputs:
        """The inputs for the tokens that the caches do not hold yet."""
        config, width = self._config, self._ids.shape[1]
        padding = self._padding if self._padding.any() else self._padding[:1]
        lengths = width - padding
        # LongRoPE changes every position's angles when a text outgrows the short ones.
        if not self._cached or any((lengths - 1 == rope.long_after).any() for rope in config.ropes):
            self._caches = [ops.KeyValueCache() for _ in range(config.num_hidden_layers)]
            self._cached = 0
        start, self._cached = self._cached, width
        tables = rotary_tables(config, np.arange(start, width) - padding, lengths)
        given = Inputs(to_device(self._ids[:, start:].astype(np.int64)), tables, {}, self._caches)
        if padding.any():
            is_real = np.arange(width) >= padding
            given.hidden["mask"] = to_device(is_real[:, None, None])
            if config.num_experts and not start:
                given.is_real = to_device(is_real.astype(np.int32))
        return given


def _chosen(logits: Tensor, rules: Mapping[int, TokenRule]) -> list[int]:
    tokens = resolve().attempt("choose_tokens", logits, rules)
    if tokens is None:
        on_host = logits.numpy()
        tokens = [rule.choose(on_host[row]) for row, rule in rules.items()]
    if NO_TOKEN in tokens:
        raise UsageError(
            "The model's logits are not finite. Its weights or adapter are damaged, or it "
            "overflows in this dtype."
        )
    return tokens


def generate(
    config: Config,
    reader: Reader,
    prompts: Any,
    sampling: Sampling,
    on_token: Callable[[int, int], object] | None,
) -> list[list[int]]:
    texts = _checked(prompts, config.vocab_size)
    limits = [sampling.limit(len(prompt)) for prompt in texts]
    answers: list[list[int]] = [[] for _ in texts]
    draws = _draws(sampling, len(texts))
    running = [row for row, limit in enumerate(limits) if limit]
    # Ranks that share out the experts have prompts of their own, but must take each step together.
    peers = ParallelGroup(axis=EXPERT) if config.num_experts else ParallelGroup.alone()
    while peers.on_any_rank(bool(running), "generate") if peers.degree > 1 else running:
        logits, places = reader.next_logits(texts, running)
        rules = {
            place: sampling.rule(texts[row], len(answers[row]), logits.shape[1], draws[row])
            for place, row in zip(places, running, strict=True)
        }
        for row, token in zip(running, _chosen(logits, rules), strict=True):
            texts[row].append(token)
            answers[row].append(token)
            if on_token is not None:
                on_token(row, token)
        running = [
            row
            for row in running
            if len(answers[row]) < limits[row] and answers[row][-1] not in sampling.stop_tokens
        ]
    return answers
