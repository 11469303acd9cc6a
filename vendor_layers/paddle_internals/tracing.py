"""Keeps `paddle.jit.to_static(full_graph=False)` out of this package.

Its tracer cannot follow collectives or raw memory. So it ends its graph at each of our entry
points, and our code runs as in dynamic mode.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle
from paddle.base import core
from paddle.jit.marker import force_dynamic
from paddle.jit.sot.psdb import in_sot

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
core.eval_frame_skip_file_prefix((_PACKAGE + os.sep,))


def building_graph() -> bool:
    """Whether `to_static`, in either mode, is recording this call."""
    return in_sot() or not paddle.in_dynamic_mode()


def untraced(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        tracer = core.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            core.set_eval_frame(tracer)

    return cast(_Function, force_dynamic(call))
