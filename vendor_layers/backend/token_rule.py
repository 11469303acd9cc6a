"""How one token is chosen from its logits. Every backend must choose the same one. No Paddle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

NO_TOKEN = -1


class TokenRule(NamedTuple):
    """The options of one choice. Its methods are the definition, in NumPy.

    Attributes:
        temperature: 0 takes the first of the likeliest tokens.
        top_k, top_p, min_p: 0, 1 and 0 set no limit.
        seen: Distinct ids, whose logits `repetition_penalty` moves down.
        banned: Ids that must not be chosen. These and `seen` all have a logit.
        noise_key: 63 random bits, which decide the draw.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seen: Sequence[int] = ()
    banned: Sequence[int] = ()
    noise_key: int = 0

    def choose(self, logits: np.ndarray) -> int:
        """It changes `logits`. The result is -1 if the largest of them is not finite."""
        if not np.isfinite(logits.max()):
            return NO_TOKEN
        seen, penalty = logits[list(self.seen)], self.repetition_penalty
        logits[list(self.seen)] = np.where(seen < 0, seen * penalty, seen / penalty)
        logits[list(self.banned)] = -np.inf
        if self.temperature == 0 or not np.isfinite(logits.max()):
            return int(logits.argmax())
        ids, weights = self.candidates(logits)
        return int(ids[(weights / self.noise(ids)).argmax()])

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, and their probabilities."""
        is_limited = 0 < self.top_k < len(logits)
        least = np.partition(logits, -self.top_k)[-self.top_k] if is_limited else -np.inf
        ids = np.flatnonzero(logits >= least)
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids].astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p < 1:
            order = np.argsort(-weights, kind="stable")
            last = np.searchsorted(weights[order].cumsum(), self.top_p * weights.sum())
            ids, weights = ids[order[: last + 1]], weights[order[: last + 1]]
        kept = weights >= self.min_p  # the greatest is 1
        return ids[kept], weights[kept] / weights[kept].sum()

    def noise(self, ids: np.ndarray) -> np.ndarray:
        """Exponential noise from SplitMix64's hash of the key and each id.

        Each token has its own, so a rounding error that reorders the candidates changes no draw.
        """
        bits = ids.astype(np.uint64) + np.uint64(self.noise_key)
        bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> np.uint64(31)
        return -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
