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
from vendor_layers.mesh.propagation import GradientPlacements, gradient_placements, tensor_teams
from vendor_layers.mesh.records import has_reducer, record_of
from vendor_layers.mesh.team import Team
from vendor_layers.paddle_internals import autograd
from vendor_layers.paddle_internals.owners import Owners
from vendor_layers.tensors.function import whole_gradient_check
from vendor_layers.tensors.placement import FEATURES
from vendor_layers.training.gradients import squares_of
from vendor_layers.training.hand_updates import check_hand_updates
from vendor_layers.training.observation import running
from vendor_layers.training.replicas import is_due
from vendor_layers.training.watch import watch_of

Function = Callable[..., Any]
_MOST_REMEMBERED_GRAPHS = 64
_unwatched: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # by `id`
_by_node: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def note_existing_parameters() -> None:
    _unwatched.update({id(parameter): parameter for parameter in autograd.all_parameters()})


def new_parameter_wrapper(construct: Function) -> Function:
    @functools.wraps(construct)
    def __init__(self: Tensor, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        _unwatched[id(self)] = self

    return __init__


def backward_wrapper(backward: Function) -> Function:
    def run_backward(roots: Sequence[Tensor], *args: Any) -> None:
        mesh = current_mesh()
        if mesh.hybrid is None and not mesh.own_groups:
            return backward(roots, *args)
        if not running.depth:
            _watch_trainable_parameters()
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


def _watch_trainable_parameters() -> None:
    for key, parameter in list(_unwatched.items()):
        if not parameter.stop_gradient:
            del _unwatched[key]
            if parameter.is_dense() and (parameter.is_floating_point() or parameter.is_complex()):
                watch_of(parameter)
                current_mesh().has_new_parameters = True
                _by_node[autograd.node_of(parameter) or 0] = parameter


def _context_teams() -> list[Team]:
    return [Team(axis=CONTEXT)] if current_mesh().is_running(CONTEXT) else []


@contextmanager
def _observing(roots: Sequence[Tensor]) -> Iterator[None]:
    """Read the graph. If it shows a whole tensor getting a partial gradient, have backward tell."""
    mesh, splitting = current_mesh(), tensor_teams()
    teams, suspects = [*splitting, *_context_teams()], {}
    graph = autograd.graph_behind(roots) if teams or mesh.has_new_parameters else {}
    leaves = {at: p for at in graph if (p := _by_node.get(at)) is not None}
    running.parameters.update(leaves)
    shape = tuple([at if at in leaves else node.name for at, node in graph.items()])
    for team in teams if leaves else ():
        found, ranks = _placements(shape, graph, roots, team, leaves), tuple(team.ranks)
        running.crossed.update([ranks] * found.crosses)
        for at, parameter in leaves.items():
            facts = watch_of(parameter).observation.current_facts()
            facts.uses[ranks] = facts.uses.get(ranks, frozenset()).union(found.of_leaves[at])
            facts.reduced.update([ranks] * found.reduces)
            facts.inconsistent.update([ranks] * (not found.is_consistent))
        if found.suspects and team in splitting:
            mesh.suspect_passes[team.group] += 1
            if is_due(mesh.suspect_passes[team.group]):
                suspects[team] = next((leaves[at] for at in found.suspects if at in leaves), None)
    spoilt: list[Team] = []

    @paddle.no_grad()
    def check(group: Any, grad: Tensor) -> None:
        for team in (team for team in suspects if set(team.ranks) <= set(group.ranks)):
            spoilt.extend([team] * differ_beyond_rounding(grad, team))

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
    team: Team,
    leaves: dict[int, Tensor],
) -> GradientPlacements:
    known, key = current_mesh().known_graphs, (shape, team.group)
    if key not in known:
        if len(known) == _MOST_REMEMBERED_GRAPHS:
            known.clear()
        shards = {
            at: FEATURES for at, parameter in leaves.items() if record_of(parameter).real_splits
        }
        known[key] = gradient_placements(graph, roots, team, shards)
    return known[key]


def _missing_sum(parameter: Tensor | None, team: Team) -> UsageError:
    victim = "earlier layers" if parameter is None else Owners().name_of(parameter)
    return UsageError(
        f"The gradient of {victim} is wrong. A later tensor is whole on each of ranks "
        f"{team.ranks}, and is used on their own tokens, heads or features, as a shared key is. "
        "Pass that tensor through mpu.copy_to_tensor_model_parallel_region first."
    )


def _end_pass() -> None:
    mesh, parameters, running.parameters = current_mesh(), list(running.parameters.values()), {}
    while running.at_the_end:
        running.at_the_end.pop(0)()
    if mesh.has_cut_sequences and parameters:
        running.crossed.update(tuple(team.ranks) for team in _context_teams())
        mesh.has_cut_sequences = False
    for parameter in parameters if running.crossed else ():
        watch_of(parameter).observation.current_facts().crossed |= running.crossed
    for parameter in parameters:
        if (observation := watch_of(parameter).observation).wants_values and not has_reducer(
            parameter
        ):
            observation.last_squares = squares_of(parameter)
    check_hand_updates(parameters, bool(running.crossed))
