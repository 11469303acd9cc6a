"""The profiles and records under way. They follow calls of layers, so none may be skipped."""

from __future__ import annotations

followers: set[object] = set()
