"""`paddle.grad` through `mpu.checkpoint`, whose parameters the outer graph does not show."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers import patching
from vendor_layers.paddle_internals.autograd import PARTIAL_BACKWARD, graph_behind, node_of

Function = Callable[..., Any]


@dataclass
class _Request:
    """The inputs of a running `paddle.grad`, and by index what checkpoints have added to each."""

    inputs: Sequence[Tensor]
    found: dict[int, Tensor] = field(default_factory=dict)


_request: ContextVar[_Request | None] = ContextVar("the running paddle.grad", default=None)
_anchors: dict[str, Tensor] = {}


def anchor() -> Tensor:
    """Without one input that wants a gradient, a function's parameters would silently get none.

    There is one for all calls, so that it is the same leaf in a nested call's every run.
    """
    if not _anchors:
        patch = {"patch_import": partial_backward_wrapper, "kind": "wrap", "copies": False}
        patching.apply({PARTIAL_BACKWARD: [patch]})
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
        token = _request.set(request := _Request(inputs))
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


def backward_to(
    outputs: list[Tensor], grads: list[Tensor], leaves: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients of `leaves`. Under `paddle.grad`, no parameter's `grad` is added to."""
    if (request := _request.get()) is None:
        paddle.autograd.backward(outputs, grads)
        return [leaf.grad for leaf in leaves]
    asked = [x for x in (*leaves, *request.inputs) if not x.stop_gradient]
    found = dict(
        zip(map(id, asked), paddle.grad(outputs, asked, grads, allow_unused=True), strict=True)
    )
    for index, x in enumerate(request.inputs):
        if (part := found.get(id(x))) is not None:
            request.found[index] = request.found[index] + part if index in request.found else part
    return [found.get(id(leaf)) for leaf in leaves]
