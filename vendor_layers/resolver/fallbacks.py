"""The record of fallbacks. Each one warns once, or raises under VENDOR_LAYERS_STRICT."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections import Counter

from vendor_layers import settings
from vendor_layers.backend import Refusal
from vendor_layers.errors import FallbackError, FallbackWarning

_LIBRARIES = ("vendor_layers", "paddle")


def _users_level() -> int:
    """The stack level, for our caller, of the first frame that is neither ours nor Paddle's."""
    frames = traceback.walk_stack(sys._getframe(1))
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    return next((n for n, name in enumerate(packages, 1) if name not in _LIBRARIES), 1)


class Fallbacks:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, Refusal]] = Counter()
        self._strict = settings.strict()

    def record(self, subject: str, refusal: Refusal, cause: BaseException | None = None) -> None:
        key = (subject, refusal)
        self.counts[key] += 1
        if self.counts[key] > 1 and not self._strict:
            return
        message = f"{subject} falls back: {refusal.reason}. {refusal.remedy}".strip()
        if self._strict:
            raise FallbackError(f"{message} (VENDOR_LAYERS_STRICT makes this an error.)") from cause
        warnings.warn(f"vendor_layers: {message}", FallbackWarning, stacklevel=_users_level())
