"""`matmul_precision`, and what carries it into the functions that Paddle runs again in backward.

Paddle's recompute restores `auto_cast`, but knows nothing of our precision. Its non-reentrant form
matches the two runs' saved tensors by their order alone, and which tensors a layer saves depends on
the precision. So a second run at another precision would give wrong gradients, with no error.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vendor_layers.core.precision import at_precision, current_precision
from vendor_layers.paddle_internals.autograd import NEW_SAVING_HOOKS, REENTRANT_RECOMPUTES
from vendor_layers.patching.engine import install
from vendor_layers.patching.wrappers import Function, around, wrapping


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Run our layers' float32 matmuls on "bfloat16" operands, or on "float32" ones again.

    Inputs, parameters, outputs and gradients stay float32. A backward pass uses the precision of
    its forward pass, wherever it is called. Use this on CPU, where `paddle.amp.auto_cast` does
    nothing. There it also covers attention's products, and the activations that backward keeps.
    """
    with at_precision(precision):
        if precision != "float32":
            install("matmul precision", _patch_table)
        yield


def _at_present_precision(function: Function) -> Function:
    precision = current_precision()

    def run(*args: Any, **kwargs: Any) -> Any:
        with at_precision(precision):
            return function(*args, **kwargs)

    return run


@around
def recompute_wrapper(
    forward: Function, context: Any, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    return forward(context, _at_present_precision(function), *args, **kwargs)


@around
def saving_hooks_wrapper(
    initialize: Function, hooks: Any, pack_hook: Function, unpack_hook: Function
) -> None:
    """A non-reentrant recompute runs its function again from the hook that unpacks."""
    initialize(hooks, pack_hook, _at_present_precision(unpack_hook))


def _patch_table() -> dict[str, Any]:
    wrappers = dict.fromkeys(REENTRANT_RECOMPUTES, recompute_wrapper)
    return wrapping({**wrappers, NEW_SAVING_HOOKS: saving_hooks_wrapper})
