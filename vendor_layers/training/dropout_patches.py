"""Patches Paddle's functions that draw a dropout mask."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from paddle import Tensor
from paddle.utils import flatten

from vendor_layers.mesh.dropout import masking
from vendor_layers.paddle_internals.random import DROPOUTS, DROPPING_METHODS

Function = Callable[..., Any]


def _wrapper_for(rate: str) -> Callable[[Function], Function]:
    def dropout_wrapper(draw: Function) -> Function:
        parameters = inspect.signature(draw).parameters
        names = list(parameters)

        def argument(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            index = names.index(name)
            return args[index] if index < len(args) else kwargs.get(name, parameters[name].default)

        @functools.wraps(draw)
        def with_own_mask(*args: Any, **kwargs: Any) -> Any:
            x = args[0] if args else kwargs.get(names[0], kwargs.get("input"))
            chance = argument(rate, args, kwargs)
            draws = isinstance(chance, Tensor) or (chance and argument("training", args, kwargs))
            if not (draws and isinstance(x, Tensor)):
                return draw(*args, **kwargs)
            with masking(x):
                return draw(*args, **kwargs)

        return with_own_mask

    return dropout_wrapper


def _method_wrapper_for(draws: Callable[[Any], bool]) -> Callable[[Function], Function]:
    """For a method whose kernel, or static program, has a dropout of its own."""

    def dropout_wrapper(run: Function) -> Function:
        @functools.wraps(run)
        def with_own_mask(self: Any, *args: Any, **kwargs: Any) -> Any:
            tensors = (x for x in flatten([args, kwargs]) if isinstance(x, Tensor))
            if not draws(self) or (x := next(tensors, None)) is None:
                return run(self, *args, **kwargs)
            with masking(x):
                return run(self, *args, **kwargs)

        return with_own_mask

    return dropout_wrapper


WRAPPERS = {target: _wrapper_for(rate) for target, rate in DROPOUTS.items()}
WRAPPERS |= {target: _method_wrapper_for(draws) for target, draws in DROPPING_METHODS.items()}
