"""How the next token is chosen: `generation_config.json`, the caller's options, and the draw."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vendor_layers.backend import TokenRule
from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.models.hub import optional_json

MAX_NEW_TOKENS = 256  # if neither the caller nor the folder sets a limit
_TOP_K = 50  # transformers', for a folder that samples and does not say
_FOLLOWED = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("eos_token_id", "max_new_tokens", "max_length", "min_new_tokens", "min_length"),
    *("suppress_tokens", "begin_suppress_tokens", "no_repeat_ngram_size"),
)
# These would change the text. Each is given with the value at which it does nothing.
_NOT_IMPLEMENTED = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "stop_strings"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "top_h", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}


def stored_settings(folder: Path) -> dict[str, Any]:
    """Without a `generation_config.json`, transformers takes them from `config.json`."""
    config = optional_json(folder / "config.json")
    own = optional_json(folder / "generation_config.json") or config
    found = {key: own[key] for key in (*_FOLLOWED, *_NOT_IMPLEMENTED) if own.get(key) is not None}
    return {"eos_token_id": config.get("eos_token_id")} | found


def _number(name: str, value: Any, most: float = math.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 <= float(value) <= most
        or math.isinf(value)
    ):
        span = f"from 0 to {most}" if math.isfinite(most) else "of 0 or more"
        raise UsageError(f"{name} must be a number {span}, not {value!r}.")
    return float(value)


def _ids(name: str, given: Any) -> tuple[int, ...]:
    listed = () if given is None else given if isinstance(given, Iterable) else [given]
    return tuple(whole_number(f"Each of {name}", token, 0) for token in listed)


@dataclass(frozen=True)
class Sampling:
    """Settled and checked options. The lengths without `new` in their names include the prompt."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    no_repeat_ngram_size: int
    suppress_tokens: tuple[int, ...]
    begin_suppress_tokens: tuple[int, ...]
    stop_tokens: tuple[int, ...]
    max_new_tokens: int | None
    max_length: int | None
    min_new_tokens: int
    min_length: int
    seed: int | None

    @classmethod
    def of(
        cls,
        stored: Mapping[str, Any],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> Sampling:
        """The caller's options where they are not None, and otherwise the `stored` ones."""
        for key, idle in _NOT_IMPLEMENTED.items():
            if stored.get(key) not in (None, idle, []):
                raise UnsupportedError(
                    f"The generation config has {key}={stored[key]!r}, which is not implemented. "
                    f"Remove it. We have {', '.join(_FOLLOWED)}."
                )

        def chosen(given: Any, key: str, default: Any = None) -> Any:
            return next((x for x in (given, stored.get(key)) if x is not None), default)

        def count(given: Any, key: str, default: int | None = None) -> Any:
            value = chosen(given, key, default)
            return None if value is None else whole_number(key, value, 0)

        if temperature is None and not stored.get("do_sample") and top_p is None and top_k is None:
            temperature = 0
        return cls(
            temperature=_number("temperature", chosen(temperature, "temperature", 1)),
            top_k=count(top_k, "top_k", _TOP_K),
            top_p=_number("top_p", chosen(top_p, "top_p", 1), 1),
            min_p=_number("min_p", chosen(None, "min_p", 0), 1),
            repetition_penalty=_number("repetition_penalty", stored.get("repetition_penalty") or 1),
            no_repeat_ngram_size=count(None, "no_repeat_ngram_size", 0),
            suppress_tokens=_ids("suppress_tokens", stored.get("suppress_tokens")),
            begin_suppress_tokens=_ids(
                "begin_suppress_tokens", stored.get("begin_suppress_tokens")
            ),
            stop_tokens=_ids("the stop tokens", chosen(stop_tokens, "eos_token_id")),
            max_new_tokens=count(max_new_tokens, "max_new_tokens"),
            max_length=count(None, "max_length"),
            min_new_tokens=count(None, "min_new_tokens", 0),
            min_length=count(None, "min_length", 0),
            seed=None if seed is None else whole_number("seed", seed, 0),
        )

    def limit(self, prompt_length: int) -> int:
        """The most new tokens for such a prompt."""
        if self.max_new_tokens is not None or self.max_length is None:
            return MAX_NEW_TOKENS if self.max_new_tokens is None else self.max_new_tokens
        if prompt_length >= self.max_length:
            raise UsageError(
                f"The prompt has {prompt_length} tokens, and the generation config's max_length "
                f"is {self.max_length}. Give max_new_tokens."
            )
        return self.max_length - prompt_length

    def rule(
        self, text: Sequence[int], new: int, vocabulary: int, draws: np.random.Generator
    ) -> TokenRule:
        """For the token after `text`, of which the last `new` were generated.

        `vocabulary` is the number of logits. A kernel writes at the rule's ids without a check.
        """
        return TokenRule(
            *(self.temperature, self.top_k, self.top_p, self.min_p, self.repetition_penalty),
            seen=() if self.repetition_penalty == 1 else [t for t in set(text) if t < vocabulary],
            banned=[token for token in self._banned(text, new) if token < vocabulary],
            noise_key=int(draws.integers(2**63)) if self.temperature else 0,
        )

    def _banned(self, text: Sequence[int], new: int) -> list[int]:
        banned = [*self.suppress_tokens, *(() if new else self.begin_suppress_tokens)]
        if new < self.min_new_tokens or len(text) < self.min_length:
            banned += self.stop_tokens
        if size := self.no_repeat_ngram_size:
            tail = text[len(text) - size + 1 :]
            ends = range(size - 1, len(text))
            banned += [text[end] for end in ends if text[end - size + 1 : end] == tail]
        return banned
