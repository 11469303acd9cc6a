"""The loop that continues a batch of prompts, a token at a time."""

from __future__ import annotations

import numbers
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import CONTEXT, EXPERT, PIPELINE, TENSOR
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.models.config import Config
from vendor_layers.models.inputs import Inputs, rotary_tables, to_device
from vendor_layers.models.sampling import Sampling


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


class _Texts:
    """Rows that are padded on the left, so that all end together and a window fits each."""

    def __init__(self, config: Config, prompts: Sequence[Sequence[int]]) -> None:
        self._config, width = config, max(map(len, prompts))
        self._padding = np.array([[width - len(prompt)] for prompt in prompts])
        self._ids = np.array([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts])
        self._caches: list[ops.KeyValueCache] = []
        self._cached = 0

    def append(self, tokens: Sequence[int]) -> None:
        self._ids = np.column_stack([self._ids, tokens])

    def unread(self) -> Inputs:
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


def generate(
    config: Config,
    score: Callable[[Inputs], Tensor],
    prompts: Any,
    sampling: Sampling,
    on_token: Callable[[int, int], object] | None,
) -> list[list[int]]:
    """`score` gives each row's logits for its next token."""
    prompts = _checked(prompts, config.vocab_size)
    limits = [sampling.limit(len(prompt)) for prompt in prompts]
    answers: list[list[int]] = [[] for _ in prompts]
    draws, texts = _draws(sampling, len(prompts)), _Texts(config, prompts or [[0]])
    running = [row for row, limit in enumerate(limits) if limit]
    # Ranks that share out the experts have prompts of their own, but must take each step together.
    peers = ParallelGroup(axis=EXPERT) if config.num_experts else ParallelGroup.alone()
    while peers.on_any_rank(bool(running), "generate") if peers.degree > 1 else running:
        logits = score(texts.unread()).numpy()
        tokens = [0] * len(logits)
        for row in running:
            answer = answers[row]
            tokens[row] = sampling.choose(
                logits[row], prompts[row] + answer, len(answer), draws[row]
            )
            answer.append(tokens[row])
            if on_token is not None:
                on_token(row, tokens[row])
        running = [
            row
            for row in running
            if len(answers[row]) < limits[row] and tokens[row] not in sampling.stop_tokens
        ]
        texts.append(tokens)
    return answers
