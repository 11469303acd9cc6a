"""Rotary position embeddings: the frequencies of each kind of scaling, and their tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vendor_layers.errors import UnsupportedError, UsageError

ORIGINAL_LENGTH = "original_max_position_embeddings"
Parameters = Mapping[str, Any]


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding.

    Attributes:
        kind: transformers' `rope_type`: "default", "linear", "llama3", "yarn" or "longrope".
        parameters: The rest of transformers' `rope_parameters`, such as `factor`.
        fraction: The part of each head that is rotated, from its start.
        interleaved: Rotate pairs of neighbours, and not feature `i` with `i + width / 2`.
    """

    theta: float = 10000.0
    kind: str = "default"
    parameters: Parameters = field(default_factory=dict, hash=False)
    fraction: float = 1.0
    interleaved: bool = False

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise UnsupportedError(
                f"The rope type {self.kind!r} is not implemented. We have {', '.join(_KINDS)}."
            )

    @classmethod
    def from_parameters(
        cls, parameters: Parameters, max_length: int, partial: bool = False, **options: Any
    ) -> Rope:
        """From transformers' `rope_parameters`, which must have `rope_theta`.

        Args:
            max_length: The model's `max_position_embeddings`.
            partial: Whether the family's attention follows `partial_rotary_factor`.
        """
        kind = parameters.get("rope_type", parameters.get("type", "default"))
        rest = {ORIGINAL_LENGTH: max_length, **parameters}
        fraction = rest.get("partial_rotary_factor") or 1.0
        if fraction != 1 and not partial and kind != "default":  # transformers fails on it
            raise UnsupportedError("partial_rotary_factor is not implemented for this family.")
        if kind in ("yarn", "longrope") and rest.get("factor") is None:
            rest["factor"] = max_length / rest[ORIGINAL_LENGTH]
        return cls(rest["rope_theta"], kind, rest, fraction if partial else 1.0, **options)

    @property
    def long_after(self) -> float:
        """A sequence of more tokens than this takes other frequencies, at all its positions."""
        return self.parameters[ORIGINAL_LENGTH] if self.kind == "longrope" else math.inf

    def frequencies(self, head_width: int) -> tuple[np.ndarray, float]:
        """`[2, pairs]`, for short and long sequences, and a factor on the tables."""
        width = int(head_width * self.fraction)
        if width % 2 or not 0 < width <= head_width:
            raise UsageError(
                f"Rope rotates pairs, so it cannot take {width} of a head's {head_width} features."
            )
        try:
            with np.errstate(all="raise", under="ignore"):
                plain = float(self.theta) ** (-np.arange(0, width, 2) / width)
                found, factor = _KINDS[self.kind](plain, self.theta, self.parameters)
                return np.broadcast_to(found, (2, width // 2)), float(factor)
        except KeyError as error:
            raise UsageError(f"The rope type {self.kind} needs {error.args[0]}.") from error
        except (ArithmeticError, TypeError, ValueError) as error:
            raise UsageError(
                f"The {self.kind} rope of {width // 2} frequencies cannot have theta "
                f"{self.theta!r} and {dict(self.parameters)}: {error}."
            ) from error

    def tables(
        self, head_width: int, positions: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """cos and sin as `[rows, tokens, 1, rotated width]`, for `positions` `[rows, tokens]`.

        `lengths`, which broadcasts to the positions, are those of the tokens' sequences.
        """
        frequencies, factor = self.frequencies(head_width)
        angles = positions[..., None] * frequencies[(lengths > self.long_after).astype(int)]

        def widened(half: np.ndarray) -> np.ndarray:
            return (half.repeat(2, -1) if self.interleaved else np.tile(half, 2))[:, :, None]

        return widened(np.cos(angles) * factor), widened(np.sin(angles) * factor)


def _default(plain: np.ndarray, theta: float, given: Parameters) -> tuple[np.ndarray, float]:
    return plain, 1.0


def _linear(plain: np.ndarray, theta: float, given: Parameters) -> tuple[np.ndarray, float]:
    return plain / given["factor"], 1.0


def _blended(plain: np.ndarray, factor: float, slowed: np.ndarray) -> np.ndarray:
    """Each frequency, from itself where `slowed` is 0 to `factor` times slower where it is 1."""
    return plain * (1 + slowed.clip(0, 1) * (1 / factor - 1))


def _llama3(plain: np.ndarray, theta: float, given: Parameters) -> tuple[np.ndarray, float]:
    turns = plain * given[ORIGINAL_LENGTH] / math.tau  # within the length of pretraining
    low, high = given["low_freq_factor"], given["high_freq_factor"]
    slowed = (high - turns) / (high - low) if high > low else (turns < low) * 1.0
    return _blended(plain, given["factor"], slowed), 1.0


def _yarn(plain: np.ndarray, theta: float, given: Parameters) -> tuple[np.ndarray, float]:
    factor, pairs = given["factor"], len(plain)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(given[ORIGINAL_LENGTH] / (times * math.tau), theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns(given.get("beta_fast") or 32)
    last = pair_that_turns(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = (np.arange(pairs) - first) / (last - first or 1e-3)
    if (scale := given.get("attention_factor")) is None:
        above, below = given.get("mscale"), given.get("mscale_all_dim")
        scale = gain(above) / gain(below) if above and below else gain(1)
    return _blended(plain, factor, slowed), scale


def _longrope(plain: np.ndarray, theta: float, given: Parameters) -> tuple[np.ndarray, float]:
    if (scale := given.get("attention_factor")) is None:
        scale = math.sqrt(1 + math.log(max(given["factor"], 1), given[ORIGINAL_LENGTH]))
    return plain / np.array([given["short_factor"], given["long_factor"]]), scale


_KINDS: dict[str, Callable[[np.ndarray, float, Parameters], tuple[np.ndarray, float]]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
