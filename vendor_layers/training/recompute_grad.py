"""`paddle.grad` through `mpu.checkpoint`, whose parameters the outer graph does not show."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import paddle
from paddle import Tensor

from vendor_layers.errors import UnsupportedError
from vendor_layers.paddle_internals.autograd import (
    PARTIAL_BACKWARD,
    all_objects,
    all_parameters,
    graph_behind,
    node_of,
)
from vendor_layers.patching.engine import install
from vendor_layers.patching.wrappers import wrapping
from vendor_layers.tensors.dtypes import cast
from vendor_layers.training.gradient_hooks import existing_hooks
from vendor_layers.training.gradients import gradient_of, remove_gradient, set_gradient

Function = Callable[..., Any]


@dataclass
class _GradRequest:
    """The inputs of a running `paddle.grad`, and by index what checkpoints have added to each."""

    inputs: Sequence[Tensor]
    found: dict[int, Tensor] = field(default_factory=dict)


_request: ContextVar[_GradRequest | None] = ContextVar("the running paddle.grad", default=None)
_anchors: dict[str, Tensor] = {}
_leaves: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def anchor() -> Tensor:
    """Without one input that wants a gradient, a function's parameters would silently get none.

    There is one for all calls, so that it is the same leaf in a nested call's every run.
    """
    install("recompute", lambda: wrapping({PARTIAL_BACKWARD: partial_backward_wrapper}))
    if (device := paddle.get_device()) not in _anchors:
        _anchors[device] = paddle.zeros([1])
        _anchors[device].stop_gradient = False
    return _anchors[device]


def partial_backward_wrapper(run: Function) -> Function:
    @functools.wraps(run)
    def run_partial_grad(outputs: Any, inputs: Sequence[Tensor], *options: Any) -> list[Any]:
        seeds, retains, creates, only_inputs, allows_unused, *rest = options
        # Asking for the anchor too makes Paddle visit each checkpoint, which may use any leaf.
        hidden = [anchor()] if any(x.is_leaf for x in inputs) and _has_checkpoint(outputs) else []
        token = _request.set(request := _GradRequest(inputs))
        try:
            options = seeds, retains, creates, only_inputs, allows_unused or bool(hidden), *rest
            grads = list(run(outputs, [*inputs, *hidden], *options))[: len(inputs)]
        finally:
            _request.reset(token)
        for index, part in request.found.items():
            grads[index] = part if grads[index] is None else grads[index] + part
        if not allows_unused and (unused := [n for n, grad in enumerate(grads) if grad is None]):
            raise ValueError(
                f"Input {unused[0]} of paddle.grad does not appear in the backward graph. Set "
                "allow_unused=True to get None for it."
            )
        return grads

    return run_partial_grad


def _has_checkpoint(outputs: Sequence[Tensor]) -> bool:
    return node_of(anchor()) in graph_behind(outputs)


def _tensors_of(nodes: set[int], likely: Sequence[Tensor]) -> list[Tensor]:
    """The leaves with these `node_of`. Paddle has no way from one to the other but a search."""
    searches = [lambda: likely, all_parameters, lambda: gc.get_referents(*all_objects())]
    while True:
        known = [x for n in nodes if (x := _leaves.get(n)) is not None and node_of(x) == n]
        if len(known) == len(nodes):
            return known
        if not searches:
            raise UnsupportedError(
                "paddle.grad would add to the gradient of a tensor that the function of "
                "mpu.checkpoint closes over. Pass that tensor as an argument."
            )
        tensors = (item for item in searches.pop(0)() if issubclass(type(item), Tensor))
        _leaves.update({node: x for x in tensors if (node := node_of(x)) and node in nodes})


@contextmanager
def gradients_set_aside(leaves: Collection[int]) -> Iterator[None]:
    """Under `paddle.grad`, what the block adds to these leaves goes to its result and not to them.

    The block cannot call `paddle.grad` itself: Paddle keeps the state of only one at a time.
    """
    if (request := _request.get()) is None:
        yield
        return
    held = []
    for x in _tensors_of({n for n in leaves if n != node_of(anchor())}, request.inputs):
        if (hooks := existing_hooks(x)) is not None:
            hooks.apply_fixups()
        grad = gradient_of(x)
        held.append((x, None if grad is None else grad.clone()))
        if grad is not None:
            grad.zero_()
    try:
        yield
    finally:
        for x, before in held:
            indices = [index for index, asked in enumerate(request.inputs) if asked is x]
            for index in indices if (part := gradient_of(x)) is not None else ():
                request.found[index] = cast(part, x.dtype) + request.found.get(index, 0)
            if before is None:
                remove_gradient(x)
            else:
                set_gradient(x, before)
