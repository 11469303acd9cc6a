"""For names that a module imports on first use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def showing_the_cause(name: str) -> Iterator[None]:
    """Python takes any AttributeError from a module's `__getattr__` for "no such name"."""
    try:
        yield
    except AttributeError as error:
        raise ImportError(f"{name} could not be loaded: AttributeError: {error}") from error
