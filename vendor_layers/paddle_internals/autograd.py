"""Hooks on gradients, and the graph behind a tensor.

Paddle keeps a hook where the garbage collector cannot see it, so a hook that refers to its own
tensor keeps that alive for good.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.base import core

from vendor_layers.paddle_internals.parameters import Parameter

# Every `backward` goes through the first, and every `paddle.grad` through the second.
BACKWARD = "paddle.base.core.eager.run_backward"
PARTIAL_BACKWARD = "paddle.base.core.eager.run_partial_grad"
# The class is named in full, since its module has the same name and an `__init__` too.
NEW_SAVING_HOOKS = "paddle.autograd.saved_tensors_hooks.saved_tensors_hooks.__init__"
# Each takes its context, and then the function that backward runs again.
REENTRANT_RECOMPUTES = (
    "paddle.distributed.fleet.recompute.recompute.RecomputeFunction.forward",
    "paddle.distributed.fleet.recompute.recompute_hybrid._HPRecomputeFunction.forward",
)
_PARAMETER = "paddle.base.framework.EagerParamBase"
NEW_PARAMETER, GRAD = f"{_PARAMETER}.__init__", f"{_PARAMETER}.grad"
LEAF = "GradNodeAccumulation"
_KEPT_NODE = "vendor_node"
_MADE_AT = "vendor_made_at"
moment = itertools.count(1).__next__
_PYLAYER = "GradNodePyLayer_"
_contexts: ContextVar[list[Any] | None] = ContextVar("contexts", default=None)


# `before_gradient(x, hook)` calls `hook` with each gradient that reaches `x`. `paddle.grad` does
# not reach a leaf's.
before_gradient = Tensor._register_grad_hook
# Call `keep_gradient(leaf)` after writing to `grad`. Once that has been cleared to zero, Paddle's
# next addition would overwrite it.
keep_gradient = Tensor._unset_fake_empty
is_recording: Callable[[], bool] = core._has_grad  # `paddle.is_grad_enabled`, without its wrapper


def watch_gradient(x: Tensor, notice: Callable[[], None]) -> Callable[[], object]:
    """Call `notice` when backward reaches `x`. Returns how to stop that."""
    number, weak = x._register_grad_hook(lambda _: notice()), weakref.ref(x)
    return lambda: (alive := weak()) is not None and alive._remove_grad_hook(number)


def attach_gradient(leaf: Tensor, grad: Tensor) -> None:
    """Make this its `grad`, with no copy, and whatever its shape."""
    leaf._copy_gradient_from(grad)
    keep_gradient(leaf)


def watched_grad(hook: Callable[[Tensor, Tensor], None]) -> property:
    """To replace `GRAD`. It calls `hook` with the parameter and the value before an assignment."""
    slot: Any = Tensor.grad

    def assign(parameter: Tensor, value: Tensor | None) -> None:
        if isinstance(value, Tensor):
            hook(parameter, value)
        slot.__set__(parameter, value)

    return property(slot.__get__, assign, slot.__delete__)


def _node(x: Tensor) -> Any:
    """`x.grad_fn`, without the reference that each reading leaks, and the whole graph with it."""
    node = x.grad_fn
    if node is not None:
        before = sys.getrefcount(node)
        x.grad_fn  # noqa: B018
        for _ in range(2 * (sys.getrefcount(node) - before)):
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return getattr(x, _KEPT_NODE, None) if node is None else node


def keep_node(x: Tensor) -> Tensor:
    """For one whose memory will be taken away, after which Paddle hides its graph."""
    setattr(x, _KEPT_NODE, _node(x))
    return x


def node_of(x: Tensor) -> int | None:
    """Identifies the step of backward that takes the gradient of `x`, while that exists."""
    node = _node(x)
    return None if node is None else node.node_ptr()


def _note_context(context: Any) -> None:
    setattr(context, _MADE_AT, moment())
    if (made := _contexts.get()) is not None:
        made.append(context)


def began_before(context: Any, when: int) -> bool:
    """Whether a PyLayer's call began before that `moment()`."""
    return getattr(context, _MADE_AT, when) < when


def is_discarding_graph() -> bool:
    return _contexts.get() is not None


def context_patch() -> dict[str, Any]:
    """What `discarding_graph` and `began_before` need, to learn of each PyLayer's context."""
    patch = {"patch_import": _note_context, "kind": "replace", "copies": False}
    return {"paddle.autograd.PyLayerContext.__init__": [patch]}


@contextmanager
def discarding_graph(refuse: Callable[..., None]) -> Iterator[None]:
    """For a graph that is not to run backward. A PyLayer in it calls `refuse` if it does.

    Only backward frees a PyLayer that keeps its own output, so the block's are emptied here.
    """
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


def has_saving_hooks() -> bool:
    """Whether `saved_tensors_hooks` are on, as in Paddle's non-reentrant recompute.

    Paddle tells only by refusing a second pair.
    """
    try:
        with paddle.enable_grad():  # or it would ignore the call
            core.eager.register_saved_tensors_hooks(id, id)
    except ValueError:
        return True
    core.eager.reset_saved_tensors_hooks()
    return False


def parameter_nodes() -> set[int | None]:
    """The `node_of` every parameter there is. It is slow."""
    return set(map(node_of, all_parameters()))


def all_parameters() -> list[Tensor]:
    return [item for item in all_objects() if issubclass(type(item), Parameter)]


def all_objects() -> list[Any]:
    """Those that the garbage collector tracks, frozen ones too. Which are frozen stays as it is."""
    young = gc.get_objects()
    if not gc.get_freeze_count():
        return young
    gc.unfreeze()  # the list leaves frozen objects out
    objects = gc.get_objects()
    gc.freeze()
    # Python freezes all or nothing, but an object that is tracked anew is young again.
    untrack, track = ctypes.pythonapi.PyObject_GC_UnTrack, ctypes.pythonapi.PyObject_GC_Track
    for item in map(ctypes.py_object, filter(gc.is_tracked, [*young, young, objects])):
        untrack(item)
        track(item)
    return objects


class Node(NamedTuple):
    """A step of backward. `inputs` has None for each that wants no gradient."""

    name: str
    inputs: list[int | None]

    @property
    def pylayer(self) -> str | None:
        """The name of its class, if it is a PyLayer."""
        if not self.name.startswith(_PYLAYER):
            return None
        return self.name.removeprefix(_PYLAYER).removesuffix("_backward")


def graph_behind(
    outputs: Iterable[Tensor], stops_at: Callable[[Node], bool] | None = None
) -> dict[int, Node]:
    """The steps of backward from these tensors by their `node_of`, each after those of its inputs.

    It still works after backward.
    """
    graph: dict[int, Node] = {}
    waiting: list[Any] = list(filter(None, map(_node, outputs)))
    begun: dict[int, Node] = {}
    while waiting:
        step = waiting[-1]
        if (address := step.node_ptr()) in begun:
            graph.setdefault(address, begun[address])
            waiting.pop()
            continue
        begun[address] = node = Node(step.name(), [])
        unseen = []
        for source in step.next_functions:
            node.inputs.append(at := None if source is None else source.node_ptr())
            if at and at not in begun:
                unseen.append(source)
        if stops_at is None or not stops_at(node):
            waiting += unseen
    return graph
