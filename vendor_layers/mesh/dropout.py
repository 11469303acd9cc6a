"""Dropout masks that differ between ranks exactly where the values that they mask do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from paddle import Tensor

from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, PIPELINE, TENSOR, current_mesh
from vendor_layers.mesh.propagation import is_split, tensor_groups
from vendor_layers.paddle_internals import random
from vendor_layers.paddle_internals.tracing import building_graph

_is_masking = ContextVar("the stream for a dropout has been chosen", default=False)
is_masking = _is_masking.get


def _seed_for(x: Tensor) -> int | None:
    """One that is equal on the ranks that hold the same `x`. None if there is only one rank."""
    mesh, groups = current_mesh(), tensor_groups()
    axes = [axis for axis in (*BATCH_AXES, CONTEXT, PIPELINE) if mesh.is_running(axis)]
    if not (axes or groups):
        return None
    place, stream = list(map(mesh.rank, axes)), random.present_stream()
    if groups and not mesh.is_running(TENSOR):  # a layer's own group takes up other axes' ranks
        place = [min(peers.ranks[0] for peers in groups)]
    seed = random.device_generator().random() >> 1
    for peers in groups:
        if stream:  # the program has chosen for itself
            is_own = stream == random.RANK_STREAM
        # Before the first collective nothing is split, and the other ranks need not be here.
        elif (
            not (is_own := peers.has_communicated and is_split(x, peers)) and peers.has_communicated
        ):
            seed = peers.tell(seed, "a dropout of a whole tensor")[0]  # however each was seeded
        place.append(peers.rank * is_own)
    return hash((seed, *place)) % 2**31


@contextmanager
def masking(x: Tensor) -> Iterator[None]:
    """Draw from a stream that suits the way in which `x` is split.

    Its seed is the next number of the present stream, so seeding, recompute and checkpoints need
    know nothing of it. That stream moves on alike on every rank, whatever the size of `x`.
    """
    seed = None if is_masking() or building_graph() or not x.is_dense() else _seed_for(x)
    with seeded(seed):
        yield


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Draw masks from `seed` and leave the present stream as it is, or with None from that."""
    token = _is_masking.set(True)
    if seed is not None:
        state = (generator := random.device_generator()).get_state()
        generator.manual_seed(seed)
    try:
        yield
    finally:
        _is_masking.reset(token)
        if seed is not None:
            generator.set_state(state)
