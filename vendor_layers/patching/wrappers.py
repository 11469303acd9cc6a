"""Short ways to write this package's own wrappers, and their tables."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

Function = Callable[..., Any]


def around(ours: Function) -> Callable[[Function], Function]:
    """Makes a wrapper of `ours(original, *arguments)`."""

    def wrapper(original: Function) -> Function:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return ours(original, *args, **kwargs)

        # PaddleNLP looks for `config`, `return_dict` and the like, and ignores `__wrapped__`.
        patched.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
        return patched

    wrapper.__module__, wrapper.__qualname__ = ours.__module__, ours.__qualname__  # for `explain`
    return wrapper


def wrapping(wrappers: Mapping[str, object], copies: bool = False) -> dict[str, Any]:
    """A table that wraps each target, whatever the device and the arguments."""
    return {
        target: [{"patch_import": wrapper, "kind": "wrap", "copies": copies}]
        for target, wrapper in wrappers.items()
    }
