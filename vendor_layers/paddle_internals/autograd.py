"""Hooks on gradients, and the graph behind a tensor.

Paddle keeps a hook where the garbage collector cannot see it, so a hook that refers to its own
tensor keeps that alive for good.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from typing import Any

from paddle import Tensor

from vendor_layers.paddle_internals.parameters import Parameter

_LEAF = "GradNodeAccumulation"


def before_gradient(x: Tensor, hook: Callable[[Tensor], None]) -> None:
    """Call `hook` with each gradient that reaches `x`. `paddle.grad` does not reach a leaf's."""
    x._register_grad_hook(hook)


def around_accumulation(
    leaf: Tensor, before: Callable[[Tensor], None], after: Callable[[], None]
) -> None:
    """Hook each addition to the leaf's `grad`, even if it is frozen now. What `after` raises is
    lost, and a `main_grad` hook that was there first has added by the time of `before`."""
    frozen, leaf.stop_gradient = leaf.stop_gradient, False
    leaf._register_grad_hook(before)
    leaf._register_backward_hook(after)
    leaf.stop_gradient = frozen


def node_of(x: Tensor) -> int | None:
    """Identifies the step of backward that takes the gradient of `x`, while that exists."""
    node = x.grad_fn
    return None if node is None else node.node_ptr()


def parameter_nodes() -> set[int | None]:
    """The `node_of` every parameter there is. It is slow."""
    return {node_of(item) for item in all_objects() if issubclass(type(item), Parameter)}


def all_objects() -> list[Any]:
    if not gc.get_freeze_count():
        return gc.get_objects()
    gc.unfreeze()  # the list leaves frozen objects out
    objects = gc.get_objects()
    gc.freeze()
    return objects


def graph_behind(outputs: Iterable[Tensor]) -> tuple[list[str], list[int]]:
    """The names of backward's steps from these tensors, and the `node_of` each leaf."""
    steps, leaves, seen = [], [], set()
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is None or (address := node.node_ptr()) in seen:
            continue
        seen.add(address)
        if (name := node.name()) == _LEAF:
            leaves.append(address)
        else:
            steps.append(name)
            waiting += node.next_functions
    return steps, leaves
