"""Hooks on gradients, and the graph behind a tensor.

Paddle keeps a hook where the garbage collector cannot see it, so a hook that refers to its own
tensor keeps that alive for good.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayerContext

from vendor_layers.paddle_internals.parameters import Parameter

_LEAF = "GradNodeAccumulation"
_contexts: ContextVar[list[Any] | None] = ContextVar("contexts", default=None)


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


@functools.cache
def before_assignment(hook: Callable[[Tensor, Tensor], None]) -> None:
    """Call `hook` with any parameter whose `grad` is about to be assigned, and with the value."""
    slot: Any = Parameter.grad

    def assign(parameter: Tensor, value: Tensor | None) -> None:
        if isinstance(value, Tensor):
            hook(parameter, value)
        slot.__set__(parameter, value)

    Parameter.grad = property(slot.__get__, assign, slot.__delete__)


def keep_gradient(leaf: Tensor) -> None:
    """Call it after writing to `grad`. Once that has been cleared to zero, Paddle's next
    addition would overwrite it."""
    leaf._unset_fake_empty()


def _node(x: Tensor) -> Any:
    """`x.grad_fn`, without the reference that each reading leaks, and the whole graph with it."""
    node = x.grad_fn
    if node is not None:
        before = sys.getrefcount(node)
        x.grad_fn  # noqa: B018
        for _ in range(2 * (sys.getrefcount(node) - before)):
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


def node_of(x: Tensor) -> int | None:
    """Identifies the step of backward that takes the gradient of `x`, while that exists."""
    node = _node(x)
    return None if node is None else node.node_ptr()


def _note_context(context: Any) -> None:
    if (made := _contexts.get()) is not None:
        made.append(context)


@contextmanager
def discarding_graph(refuse: Callable[..., None]) -> Iterator[None]:
    """For a graph that is not to run backward. A PyLayer in it calls `refuse` if it does.

    Only backward frees a PyLayer that keeps its own output, so the block's are emptied here.
    """
    if PyLayerContext.__init__ is not _note_context:
        PyLayerContext.__init__ = _note_context
    made: list[Any] = []
    token = _contexts.set(made)
    try:
        yield
    finally:
        _contexts.reset(token)
        for context in made:
            vars(context).clear()
            context.save_for_backward()
            context.mark_non_differentiable()
            context.mark_not_inplace()
            context.backward = refuse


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
    waiting: list[Any] = list(map(_node, outputs))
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
