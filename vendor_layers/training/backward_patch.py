"""Patches `backward`, so that each parameter is observed before anyone has told us of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import Mesh, current_mesh
from vendor_layers.mesh.checksums import differ_beyond_rounding
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import has_reducer
from vendor_layers.paddle_internals import autograd, fused_buffers
from vendor_layers.paddle_internals.owners import Owners
from vendor_layers.patching.wrappers import around
from vendor_layers.resolver import resolve
from vendor_layers.tensors.function import whole_gradient_check
from vendor_layers.training.gradient_hooks import HOOKS, hooks_of
from vendor_layers.training.gradients import squares_of
from vendor_layers.training.graph_reader import GraphReader
from vendor_layers.training.hand_updates import check_hand_updates
from vendor_layers.training.observation import GraphFacts, running
from vendor_layers.training.replica_check import is_due

Function = Callable[..., Any]


def lone_backward_wrapper(backward: Function) -> Function:
    """One rank has nothing to observe, but its device may be unable to train."""

    def run(*args: Any) -> None:
        resolve().require_training()
        backward(*args)

    return run


class BackwardObserver:
    """The wrappers of `backward` and of the parameters' constructor, and what they remember."""

    def __init__(self) -> None:
        self._unhooked = WeakValueDictionary({id(p): p for p in autograd.all_parameters()})
        self._by_node: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def new_parameter_wrapper(self, construct: Function) -> Function:
        @functools.wraps(construct)
        def __init__(parameter: Tensor, *args: Any, **kwargs: Any) -> None:
            construct(parameter, *args, **kwargs)
            self._unhooked[id(parameter)] = parameter

        return __init__

    def backward_wrapper(self, backward: Function) -> Function:
        return functools.partial(self._run, backward)

    def _run(self, backward: Function, roots: Sequence[Tensor], *args: Any) -> None:
        if (dispatcher := resolve()).training_refusal:
            dispatcher.require_training()
        mesh = current_mesh()
        if mesh.hybrid is None and not mesh.own_groups:
            return backward(roots, *args)
        if not running.depth:
            if self._unhooked:
                self._hook_trainable_parameters(mesh)
            running.parameters, running.replicated = {}, {}
            running.crossed, running.at_the_end = set(), []
        groups = *mesh.sizes.items(), *set(mesh.own_groups.values())
        if (reader := mesh.graph_readers.get(groups)) is None:
            reader = mesh.graph_readers[groups] = GraphReader()
        check = None
        if reader.groups or mesh.has_new_parameters:
            leaves, reading = reader.read(roots, self._by_node)
            running.parameters.update(leaves)
            running.crossed.update(reading.crossed)
            for at in reading.replicated:
                running.replicated[at] = leaves[at]
            for at, facts in reading.facts.items():
                seen = getattr(leaves[at], HOOKS).observation
                is_alone = seen.is_spent or seen.facts is facts
                seen.facts, seen.is_spent = facts if is_alone else seen.facts | facts, False
            if reading.suspects:
                check = _MissingSumCheck(mesh, reading.suspects, leaves)
        token = whole_gradient_check.set(check if check and check.affected else None)
        running.depth += 1
        try:
            backward(roots, *args)
        finally:
            running.depth -= 1
            whole_gradient_check.reset(token)
        if check is not None:
            check.raise_if_found()
        if not running.depth:
            _end_pass(mesh, reader)
        return None

    def _hook_trainable_parameters(self, mesh: Mesh) -> None:
        for key, parameter in list(self._unhooked.items()):
            if parameter.stop_gradient:
                continue
            del self._unhooked[key]
            if parameter.is_dense() and (parameter.is_floating_point() or parameter.is_complex()):
                hooks_of(parameter)
                self._by_node[autograd.node_of(parameter) or 0] = parameter
                mesh.has_new_parameters = True
                mesh.graph_readers.clear()  # it may have the address of a parameter that is gone


class _MissingSumCheck:
    """Where the graph shows a whole tensor getting a partial gradient, the values must confirm."""

    def __init__(
        self, mesh: Mesh, suspects: dict[ParallelGroup, list[int]], leaves: dict[int, Tensor]
    ) -> None:
        mesh.suspect_passes.update(peers.group for peers in suspects)
        self.affected = {
            peers: next((leaves[at] for at in nodes if at in leaves), None)
            for peers, nodes in suspects.items()
            if is_due(mesh.suspect_passes[peers.group])
        }
        self._found: list[ParallelGroup] = []

    @paddle.no_grad()
    def __call__(self, group: Any, grad: Tensor) -> None:
        for peers in self.affected:
            if set(peers.ranks) <= set(group.ranks) and differ_beyond_rounding(grad, peers):
                self._found.append(peers)

    def raise_if_found(self) -> None:
        if not self._found:
            return
        parameter = self.affected[peers := self._found[0]]
        name = "earlier layers" if parameter is None else Owners().name_of(parameter)
        raise UsageError(
            f"The gradient of {name} is wrong. A later tensor is whole on each of ranks "
            f"{peers.ranks}, and is used on their own tokens, heads or features, as a shared key "
            "is. Pass that tensor through mpu.copy_to_tensor_model_parallel_region first."
        )


@around
def buffer_wrapper(reduce: Function, buffer: Any) -> None:
    reduce(buffer)
    if running.depth:
        running.buffers.add(buffer)


def wait_for_buffers() -> None:
    """Before we read a gradient that fleet's overlap options may still be reducing."""
    while running.buffers:
        fused_buffers.wait(running.buffers.pop())


def _end_pass(mesh: Mesh, reader: GraphReader) -> None:
    parameters, replicated = list(running.parameters.values()), list(running.replicated.values())
    running.parameters, running.replicated = {}, {}
    while running.at_the_end:
        running.at_the_end.pop(0)()
    if mesh.has_cut_sequences and parameters:
        running.crossed.update(tuple(peers.ranks) for peers in reader.context)
        mesh.has_cut_sequences = False
    for parameter in parameters if running.crossed else ():
        seen = getattr(parameter, HOOKS).observation
        if not seen.facts.crossed >= running.crossed:  # as around a recomputed region
            seen.facts |= GraphFacts(crossed=frozenset(running.crossed))
    for parameter in replicated:
        seen = getattr(parameter, HOOKS).observation
        if seen.wants_values and not has_reducer(parameter):
            wait_for_buffers()
            seen.last_squares = squares_of(parameter)
    if replicated:
        check_hand_updates(parameters, bool(running.crossed))
