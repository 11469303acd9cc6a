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

from vendor_layers.patching.engine import apply

Function = Callable[..., Any]


class _StandIns(threading.local):
    def __init__(self) -> None:
        self.by_block: dict[object, Function] = {}


_patched: dict[str, _StandIns] = {}
_patching = threading.Lock()


@contextmanager
def intercepted(owner: Any, name: str, instead: Function) -> Iterator[None]:
    """`instead` gets the original, and then the call's arguments. `owner` is a module or class."""
    is_class = isinstance(owner, type)
    home = f"{owner.__module__}.{owner.__qualname__}" if is_class else owner.__name__
    by_block, block = _stand_ins_of(f"{home}.{name}").by_block, object()
    by_block[block] = instead
    try:
        yield
    finally:
        del by_block[block]


def _stand_ins_of(target: str) -> _StandIns:
    with _patching:
        if target not in _patched:
            stand_ins = _StandIns()
            wrapper = _wrapper_for(stand_ins)
            apply({target: [{"patch_import": wrapper, "kind": "wrap", "copies": False}]})
            _patched[target] = stand_ins
        return _patched[target]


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
