"""Transfers between two ranks that are started now and awaited later."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from paddle import Tensor

from vendor_layers.comm import calls
from vendor_layers.errors import CollectiveError


class Transfer(NamedTuple):
    """The arguments of one `run_transfer`: the source's contiguous `x` fills the destination's."""

    call: bytes
    x: Tensor
    source: int
    destination: int


def place_in_order(source: int, destination: int, size: int) -> tuple[int, ...]:
    """A key that sorts transfers alike on all ranks, so that none wait for each other in a circle.

    A device's library runs a rank's transfers one by one, and each waits for its peer. Round a
    ring, every other link comes first, so half of the ranks can send at once.
    """
    ends = sorted([source, destination])
    if 2 * (ends[1] - ends[0]) > size:  # the short way passes from the last rank to the first
        ends.reverse()
    earlier, distance = ends[0], (ends[1] - ends[0]) % size
    return distance, earlier // distance % 2, earlier, source != earlier


def check_match(ranks: Sequence[int], rank: int, transfer: Transfer, theirs: bytes) -> None:
    """Raise unless the peer describes `transfer` as this rank does. `ranks` are the group's."""
    if theirs != transfer.call:
        ends = [transfer.source, transfer.destination]
        sides = [calls.readable(transfer.call if end == rank else theirs) for end in ends]
        # Not a `Disagreement`, since the two ranks learn of it at different points.
        raise CollectiveError(str(calls.disagreement([ranks[end] for end in ends], sides)))
