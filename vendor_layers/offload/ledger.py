"""What `explain()` says about each way of offloading that has been set up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vendor_layers.resolver import resolve

_entries: dict[str, tuple[Callable[[], int], str]] = {}


def enter(name: str, count_bytes: Callable[[], int], meaning: str) -> None:
    _entries[name] = count_bytes, meaning


def is_idle_on_cpu(name: str, reason: str = "which computes in the host's memory") -> bool:
    """True if the device is the CPU, and `explain()` then says so."""
    if is_cpu := resolve().device == "cpu":
        enter(name, int, f"there is nothing to move on the CPU, {reason}")
    return is_cpu


def entries() -> dict[str, dict[str, Any]]:
    found = {name: (count(), meaning) for name, (count, meaning) in _entries.items()}
    return {
        name: {"bytes": size, "summary": meaning.format(f"{size / 1e6:,.1f} MB")}
        for name, (size, meaning) in found.items()
    }
