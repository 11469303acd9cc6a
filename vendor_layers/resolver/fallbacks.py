"""The record of fallbacks. Each one warns once, or raises under VENDOR_LAYERS_STRICT."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict

from vendor_layers.backend import Refusal
from vendor_layers.core import settings
from vendor_layers.errors import FallbackError, FallbackWarning
from vendor_layers.resolver import origins

Key = tuple[str, Refusal]


class Fallbacks:
    """For each subject and refusal: how often, in which `layers`, and from which `lines`."""

    def __init__(self) -> None:
        self.counts: Counter[Key] = Counter()
        self.layers: defaultdict[Key, Counter[str]] = defaultdict(Counter)
        self.lines: defaultdict[Key, Counter[str]] = defaultdict(Counter)
        self._strict = settings.strict()
        self._allowed = settings.allowed_fallbacks()

    def record(self, subject: str, refusal: Refusal, cause: BaseException | None = None) -> None:
        key, origin = (subject, refusal), origins.find()
        self.counts[key] += 1
        self.lines[key][origin.line] += 1
        if origin.layer:
            self.layers[key][origin.layer] += 1
        is_refused = self._strict and not self._allows(subject)
        if self.counts[key] > 1 and not is_refused:
            return
        message = f"{subject} falls back: {refusal.reason}. {refusal.remedy}".strip()
        message += f" The layer is {origin.layer}." if origin.layer else ""
        if is_refused:
            raise FallbackError(
                f"{message} (VENDOR_LAYERS_STRICT makes this an error. To accept it, add "
                f'"{subject}" to VENDOR_LAYERS_ALLOW_FALLBACKS.)'
            ) from cause
        warnings.warn(f"vendor_layers: {message}", FallbackWarning, stacklevel=origin.level)

    def _allows(self, subject: str) -> bool:
        """A subject such as "erf in bfloat16" can be allowed in one dtype, or in all."""
        name = subject.lower()
        return name in self._allowed or name.partition(" in ")[0] in self._allowed
