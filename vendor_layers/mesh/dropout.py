"""Dropout masks that differ between ranks exactly where the values that they mask do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from paddle import Tensor

from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, PIPELINE, TENSOR, current_mesh
from vendor_layers.mesh.propagation import is_split, tensor_teams
from vendor_layers.mesh.random import mixed_seed
from vendor_layers.paddle_internals import random
from vendor_layers.paddle_internals.tracing import building_graph

_is_masking = ContextVar("the stream for a dropout has been chosen", default=False)
is_masking = _is_masking.get


def _place(x: Tensor) -> list[int] | None:
    """Numbers that are equal on the ranks that hold the same `x`. None if there is only one."""
    mesh, teams = current_mesh(), tensor_teams()
    axes = [axis for axis in (*BATCH_AXES, CONTEXT, PIPELINE) if mesh.is_running(axis)]
    if not (axes or teams):
        return None
    place = list(map(mesh.rank, axes))
    if teams and not mesh.is_running(TENSOR):  # a layer's own group takes up other axes' ranks
        place = [min(team.ranks[0] for team in teams)]
    if (stream := random.present_stream()) is not None:  # the program has chosen for itself
        return place + [team.rank for team in teams if stream == random.RANK_STREAM]
    # Before the first collective nothing is split, and the other ranks need not be here.
    return place + [
        team.rank if team.has_communicated and is_split(x, team) else 0 for team in teams
    ]


@contextmanager
def masking(x: Tensor) -> Iterator[None]:
    """Draw from a stream that suits the way in which `x` is split.

    Its seed is the next number of the present stream, so seeding, recompute and checkpoints need
    know nothing of it. That stream moves on alike on every rank, whatever the size of `x`.
    """
    place = None if is_masking() or building_graph() or not x.is_dense() else _place(x)
    with ExitStack() as stack:
        stack.callback(_is_masking.reset, _is_masking.set(True))
        if place is not None:
            generator = random.device_generator()
            seed = generator.random()
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(mixed_seed(seed, *place))
        yield
