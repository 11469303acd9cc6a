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
        self._bookkeeping: set[str] = set()
        self._warned: set[Key] = set()

    def record_host_copy(self, subject: str, refusal: Refusal) -> None:
        """For an operator that runs on the CPU instead. In bookkeeping, that is only listed."""
        if origins.is_bookkeeping(subject in self._bookkeeping):
            self._bookkeeping.add(subject)
            self._count((subject, refusal), origins.find())
        else:
            self.record(subject, refusal)

    def record(self, subject: str, refusal: Refusal, cause: BaseException | None = None) -> None:
        key, origin = (subject, refusal), origins.find()
        self._count(key, origin)
        is_refused = self._strict and not self._allows(subject)
        if key in self._warned and not is_refused:
            return
        self._warned.add(key)
        message = f"{subject} falls back: {refusal.reason}. {refusal.remedy}".strip()
        message += f" The layer is {origin.layer}." if origin.layer else ""
        if is_refused:
            raise FallbackError(
                f"{message} (VENDOR_LAYERS_STRICT makes this an error. To accept it, add "
                f'"{subject}" to VENDOR_LAYERS_ALLOW_FALLBACKS.)'
            ) from cause
        warnings.warn(f"vendor_layers: {message}", FallbackWarning, stacklevel=origin.level)

    def _count(self, key: Key, origin: origins.Origin) -> None:
        self.counts[key] += 1
        self.lines[key][origin.line] += 1
        if origin.layer:
            self.layers[key][origin.layer] += 1

    def _allows(self, subject: str) -> bool:
        """A subject such as "erf in bfloat16" can be allowed in one dtype, or in all."""
        name = subject.lower()
        return name in self._allowed or name.partition(" in ")[0] in self._allowed
