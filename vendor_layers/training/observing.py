"""Patches `backward`, so that each parameter is observed before anyone has told us of it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from paddle import Tensor

from vendor_layers.mesh.axes import CONTEXT, current_mesh
from vendor_layers.mesh.propagation import gradient_placements, tensor_teams
from vendor_layers.mesh.records import record_of
from vendor_layers.mesh.team import Team
from vendor_layers.paddle_internals import autograd
from vendor_layers.tensors.placement import FEATURES
from vendor_layers.training.observation import running
from vendor_layers.training.replicas import check_hand_updates
from vendor_layers.training.watch import listener_of, watch_of

Function = Callable[..., Any]
_unwatched: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class _Pass(threading.local):
    """What an outermost `backward` and those inside it have come across."""

    def __init__(self) -> None:
        self.parameters: dict[int, Tensor] = {}
        self.crossed: dict[tuple[int, ...], Team] = {}


_pass = _Pass()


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
        if is_outermost := not running.levels:
            _watch_trainable_parameters()
            _pass.parameters, _pass.crossed, running.at_the_end = {}, {}, []
        added: dict[int, Tensor] = {}
        running.levels.append(added)
        try:
            backward(roots, *args)
        finally:
            running.levels.pop()
        while is_outermost and running.at_the_end:
            running.at_the_end.pop(0)()
        if added:
            _observe(roots, list(added.values()))
        if is_outermost and _pass.parameters:
            _end_pass()
        return None

    return run_backward


def _watch_trainable_parameters() -> None:
    for key, parameter in list(_unwatched.items()):
        if not parameter.stop_gradient:
            del _unwatched[key]
            if parameter.is_dense() and (parameter.is_floating_point() or parameter.is_complex()):
                watch_of(parameter)


def _context_teams() -> list[Team]:
    return [Team(axis=CONTEXT)] if current_mesh().is_running(CONTEXT) else []


def _observe(roots: Sequence[Tensor], parameters: list[Tensor]) -> None:
    _pass.parameters.update({id(parameter): parameter for parameter in parameters})
    if not (teams := [*tensor_teams(), *_context_teams()]):
        return
    graph, nodes = autograd.graph_behind(roots), list(map(autograd.node_of, parameters))
    pairs = list(zip(parameters, nodes, strict=True))
    shards = {node: FEATURES for p, node in pairs if node and record_of(p).real_splits}
    for team in teams:
        found, ranks = gradient_placements(graph, roots, team, shards), tuple(team.ranks)
        if found.crosses:
            _pass.crossed[ranks] = team
        for parameter, node in pairs:
            observation = watch_of(parameter).observation
            observation.uses.setdefault(ranks, set()).update(found.of_leaves.get(node or 0, ()))
            if not found.is_consistent:
                observation.inconsistent.add(ranks)


def _end_pass() -> None:
    parameters, _pass.parameters = list(_pass.parameters.values()), {}
    mesh, crossed = current_mesh(), set(_pass.crossed)
    if mesh.has_cut_sequences:
        crossed.update(tuple(team.ranks) for team in _context_teams())
        mesh.has_cut_sequences = False
    for parameter in parameters:
        watch_of(parameter).observation.crossed |= crossed
    if unattended := [parameter for parameter in parameters if listener_of(parameter) is None]:
        for team in _pass.crossed.values():
            check_hand_updates(unattended, team)
