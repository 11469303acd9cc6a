"""Standing in for a function during a block, in one thread.

The first use patches the function for good, with a wrapper that asks the calling thread for its
stand-ins. A block changes only its own thread's list, so blocks may overlap and end in any order.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vendor_layers.patching.engine import install
from vendor_layers.patching.wrappers import wrapping

Function = Callable[..., Any]


class _StandIns(threading.local):
    def __init__(self) -> None:
        self.by_block: dict[object, Function] = {}


_stand_ins: dict[str, _StandIns] = {}  # by target


@contextmanager
def intercepted(owner: Any, name: str, instead: Function) -> Iterator[None]:
    """`instead` gets the original, and then the call's arguments. `owner` is a module or class."""
    is_class = isinstance(owner, type)
    home = f"{owner.__module__}.{owner.__qualname__}" if is_class else owner.__name__
    stand_ins = _stand_ins.setdefault(target := f"{home}.{name}", _StandIns())
    install(target, lambda: wrapping({target: _wrapper_for(stand_ins)}))
    by_block, block = stand_ins.by_block, object()
    by_block[block] = instead
    try:
        yield
    finally:
        del by_block[block]


def _wrapper_for(stand_ins: _StandIns) -> Callable[[Function], Function]:
    def wrapper(original: Function) -> Function:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not stand_ins.by_block:
                return original(*args, **kwargs)
            function = original
            for instead in tuple(stand_ins.by_block.values()):
                function = functools.partial(instead, function)
            return function(*args, **kwargs)

        return call

    return wrapper
