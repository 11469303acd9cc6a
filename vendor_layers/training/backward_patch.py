"""Patches `backward`, so that each parameter is observed before anyone has told us of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import CONTEXT, current_mesh
from vendor_layers.mesh.checksums import differ_beyond_rounding
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.propagation import GradientPlacements, gradient_placements, tensor_groups
from vendor_layers.mesh.records import has_reducer, record_of
from vendor_layers.paddle_internals import autograd
from vendor_layers.paddle_internals.owners import Owners
from vendor_layers.tensors.function import whole_gradient_check
from vendor_layers.tensors.placement import FEATURES
from vendor_layers.training.gradient_hooks import hooks_of
from vendor_layers.training.gradients import squares_of
from vendor_layers.training.hand_updates import check_hand_updates
from vendor_layers.training.observation import running
from vendor_layers.training.replica_check import is_due

Function = Callable[..., Any]
_MOST_REMEMBERED_GRAPHS = 64
_unhooked: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # by `id`
_by_node: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def note_existing_parameters() -> None:
    _unhooked.update({id(parameter): parameter for parameter in autograd.all_parameters()})


def new_parameter_wrapper(construct: Function) -> Function:
    @functools.wraps(construct)
    def __init__(self: Tensor, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        _unhooked[id(self)] = self

    return __init__


def backward_wrapper(backward: Function) -> Function:
    def run_backward(roots: Sequence[Tensor], *args: Any) -> None:
        mesh = current_mesh()
        if mesh.hybrid is None and not mesh.own_groups:
            return backward(roots, *args)
        if not running.depth:
            _hook_trainable_parameters()
            running.parameters, running.crossed, running.at_the_end = {}, set(), []
        with _observing(roots):
            running.depth += 1
            try:
                backward(roots, *args)
            finally:
                running.depth -= 1
        if not running.depth:
            _end_pass()
        return None

    return run_backward


def _hook_trainable_parameters() -> None:
    for key, parameter in list(_unhooked.items()):
        if not parameter.stop_gradient:
            del _unhooked[key]
            if parameter.is_dense() and (parameter.is_floating_point() or parameter.is_complex()):
                hooks_of(parameter)
                current_mesh().has_new_parameters = True
                _by_node[autograd.node_of(parameter) or 0] = parameter


def _context_groups_of_peers() -> list[ParallelGroup]:
    return [ParallelGroup(axis=CONTEXT)] if current_mesh().is_running(CONTEXT) else []


@contextmanager
def _observing(roots: Sequence[Tensor]) -> Iterator[None]:
    """Read the graph. If it shows a whole tensor getting a partial gradient, have backward tell."""
    mesh, splitting = current_mesh(), tensor_groups()
    groups_of_peers, suspects = [*splitting, *_context_groups_of_peers()], {}
    graph = autograd.graph_behind(roots) if groups_of_peers or mesh.has_new_parameters else {}
    leaves = {at: p for at in graph if (p := _by_node.get(at)) is not None}
    running.parameters.update(leaves)
    shape = tuple([at if at in leaves else node.name for at, node in graph.items()])
    for peers in groups_of_peers if leaves else ():
        found, ranks = _placements(shape, graph, roots, peers, leaves), tuple(peers.ranks)
        running.crossed.update([ranks] * found.crosses)
        for at, parameter in leaves.items():
            facts = hooks_of(parameter).observation.current_facts()
            facts.uses[ranks] = facts.uses.get(ranks, frozenset()).union(found.of_leaves[at])
            facts.reduced.update([ranks] * found.reduces)
            facts.inconsistent.update([ranks] * (not found.is_consistent))
        if found.suspects and peers in splitting:
            mesh.suspect_passes[peers.group] += 1
            if is_due(mesh.suspect_passes[peers.group]):
                suspects[peers] = next((leaves[at] for at in found.suspects if at in leaves), None)
    spoilt: list[ParallelGroup] = []

    @paddle.no_grad()
    def check(group: Any, grad: Tensor) -> None:
        for peers in (peers for peers in suspects if set(peers.ranks) <= set(group.ranks)):
            spoilt.extend([peers] * differ_beyond_rounding(grad, peers))

    token = whole_gradient_check.set(check if suspects else None)
    try:
        yield
    finally:
        whole_gradient_check.reset(token)
    if spoilt:
        raise _missing_sum(suspects[spoilt[0]], spoilt[0])


def _placements(
    shape: tuple[Any, ...],
    graph: dict[int, autograd.Node],
    roots: Sequence[Tensor],
    peers: ParallelGroup,
    leaves: dict[int, Tensor],
) -> GradientPlacements:
    known, key = current_mesh().known_graphs, (shape, peers.group)
    if key not in known:
        if len(known) == _MOST_REMEMBERED_GRAPHS:
            known.clear()
        shards = {
            at: FEATURES for at, parameter in leaves.items() if record_of(parameter).real_splits
        }
        known[key] = gradient_placements(graph, roots, peers, shards)
    return known[key]


def _missing_sum(parameter: Tensor | None, peers: ParallelGroup) -> UsageError:
    victim = "earlier layers" if parameter is None else Owners().name_of(parameter)
    return UsageError(
        f"The gradient of {victim} is wrong. A later tensor is whole on each of ranks "
        f"{peers.ranks}, and is used on their own tokens, heads or features, as a shared key is. "
        "Pass that tensor through mpu.copy_to_tensor_model_parallel_region first."
    )


def _end_pass() -> None:
    mesh, parameters, running.parameters = current_mesh(), list(running.parameters.values()), {}
    while running.at_the_end:
        running.at_the_end.pop(0)()
    if mesh.has_cut_sequences and parameters:
        running.crossed.update(tuple(peers.ranks) for peers in _context_groups_of_peers())
        mesh.has_cut_sequences = False
    for parameter in parameters if running.crossed else ():
        hooks_of(parameter).observation.current_facts().crossed |= running.crossed
    for parameter in parameters:
        if (observation := hooks_of(parameter).observation).wants_values and not has_reducer(
            parameter
        ):
            observation.last_squares = squares_of(parameter)
    check_hand_updates(parameters, bool(running.crossed))
