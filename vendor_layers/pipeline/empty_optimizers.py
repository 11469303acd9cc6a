"""Lets a pipeline stage that trains nothing step like the others.

A loop that gives its optimizer only the trainable parameters gives it none on such a stage. Paddle
then fails in `step`, while the other stages wait for this one's part of the gradient norm.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.mesh import records
from vendor_layers.mesh.axes import PIPELINE, current_mesh
from vendor_layers.paddle_internals.parameters import Parameter
from vendor_layers.patching.wrappers import wrapping

_CONSTRUCTORS = "paddle.optimizer.Optimizer.__init__", "paddle.optimizer.AdamW.__init__"


def patch_table() -> dict[str, Any]:
    return wrapping(dict.fromkeys(_CONSTRUCTORS, construct_wrapper))


def construct_wrapper(construct: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given = call.arguments.get("parameters")
        if isinstance(given, list | tuple | Iterator) and current_mesh().is_running(PIPELINE):
            call.arguments["parameters"] = _filled(list(given))
        construct(*call.args, **call.kwargs)

    return __init__


def _filled(given: list[Any]) -> list[Any]:
    """Paddle reads the first parameter of the first group."""
    if given and isinstance(first := given[0], dict) and isinstance(first.get("params"), list):
        return given if first["params"] else [first | {"params": [_stand_in()]}, *given[1:]]
    return given or [_stand_in()]


def _stand_in() -> Tensor:
    """It is frozen, so it gets no state and no update."""
    parameter = Parameter.from_tensor(paddle.zeros([1], "float32"), trainable=False)
    records.mark_staged(parameter)
    return parameter
