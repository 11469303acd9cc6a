"""`main_grad`: the float32 gradient that fleet's mixed precision keeps in place of `grad`."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from paddle import Tensor


def uses_main_grad(parameter: Tensor) -> bool:
    return hasattr(parameter, "main_grad")


def before_next_addition(parameter: Tensor, hook: Callable[[], None]) -> None:
    """Call `hook` once, just before fleet adds to the present `main_grad`.

    Fleet does so from a gradient hook, and none that is registered later can run before it.
    """
    owner = weakref.ref(parameter)

    def add_(addend: Tensor) -> Tensor:
        total = getattr(owner(), "main_grad")  # noqa: B009
        vars(total).pop("add_", None)
        hook()
        return total.add_(addend)

    parameter.main_grad.add_ = add_


def awaits_addition(parameter: Tensor) -> bool:
    """Whether `main_grad` is still the tensor that `before_next_addition` saw, and untouched."""
    return "add_" in getattr(parameter.main_grad, "__dict__", ())


def forget_next_addition(parameter: Tensor) -> None:
    vars(parameter.main_grad).pop("add_", None)
