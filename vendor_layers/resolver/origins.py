"""Which layer, and which line of the user's code, a fallback comes from."""

from __future__ import annotations

import sys
import traceback
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from paddle import nn

_LIBRARIES = {"vendor_layers", "paddle", "decorator", "contextlib", "importlib", "numpy"}
_names: WeakKeyDictionary[nn.Layer, str] = WeakKeyDictionary()
# No layer is on the stack in backward, so a layer's gradient function says whose it is.
in_backward_of: ContextVar[str] = ContextVar("in_backward_of", default="")


class Origin(NamedTuple):
    """`layer` is empty outside any. `level` is the `stacklevel` of `line`, for `find`'s caller."""

    layer: str
    line: str
    level: int


def find() -> Origin:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    level, users = next(
        ((n, frame) for n, frame in enumerate(frames, 1) if not _is_in_library(frame)),
        (1, frames[0]),
    )
    layer = in_backward_of.get()
    if not layer and (running := _running_layers(frames)):
        layer = name_of(running[0])
    return Origin(layer, f"{users.f_code.co_filename}:{users.f_lineno}", level)


def name_of(layer: nn.Layer) -> str:
    """Its path in the outermost layer that first ran it, its class, and Paddle's name for it."""
    name = _names.get(layer)
    if name is None:
        running = _running_layers([frame for frame, _ in traceback.walk_stack(sys._getframe())])
        family = running[-1].named_sublayers() if running else ()
        path = next((path for path, member in family if member is layer), "")
        kind = f"{type(layer).__name__} {layer.full_name()}"
        name = _names[layer] = f"{path} ({kind})" if path else kind
    return name


def _is_in_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def _running_layers(frames: list[FrameType]) -> list[nn.Layer]:
    callees = (f.f_locals.get("self") for f in frames if f.f_code.co_name == "__call__")
    return [callee for callee in callees if isinstance(callee, nn.Layer)]
