"""Which layer, and which line of the user's code, a fallback comes from."""

from __future__ import annotations

import itertools
import sys
import traceback
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from paddle import nn

_LIBRARIES = {"vendor_layers", "paddle", "decorator", "contextlib", "importlib", "numpy"}
_TRAINERS = {"paddlenlp", "paddleformers"}
# Paddle's functions that check a few numbers, or that send pickled objects as tensors.
_HOST_VALUES = {"arange", "all_gather_object", "broadcast_object_list", "scatter_object_list"}
_STEP = {"backward", "grad", "step", "minimize", "unscale_", "fused_allreduce_gradients"}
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


def is_bookkeeping(is_known: bool) -> bool:
    """Whether the running operator serves a trainer or Paddle itself, and not a model's step.

    Backward and the update count as the model's, unless `is_known` says that the same operator has
    been bookkeeping before: a trainer's division of the loss has a gradient too.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    inside = list(itertools.takewhile(_is_in_library, frames))
    functions = {frame.f_code.co_name for frame in inside}
    if functions & _HOST_VALUES:
        return True
    if len(inside) == len(frames) or _package_of(frames[len(inside)]) not in _TRAINERS:
        return False
    return not _running_layers(frames) and (is_known or not functions & _STEP)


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
    return _package_of(frame) in _LIBRARIES


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _running_layers(frames: list[FrameType]) -> list[nn.Layer]:
    callees = (f.f_locals.get("self") for f in frames if f.f_code.co_name == "__call__")
    return [callee for callee in callees if isinstance(callee, nn.Layer)]
