"""How a tensor lies over a group's ranks, and the steps of backward at which that changes."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from vendor_layers.paddle_internals.groups import Group


class Placement(IntEnum):
    """An operation's result has the greatest placement among its inputs."""

    WHOLE = 1  # alike on every rank, and so is its gradient
    UNKNOWN = 2
    TOKENS = 3  # each rank has its own tokens
    FEATURES = 4  # each rank has its own heads or features, or one term of a sum

    @property
    def is_split(self) -> bool:
        return self >= Placement.TOKENS


WHOLE, UNKNOWN, TOKENS, FEATURES = Placement


class Boundary(NamedTuple):
    """The placements that a `Function` takes and gives over `group`, or over any if that is None.

    The last of `inputs` holds for all further ones.
    """

    group: Group | None
    inputs: tuple[Placement, ...]
    output: Placement

    def of_input(self, index: int) -> Placement:
        return self.inputs[min(index, len(self.inputs) - 1)]


OPAQUE = Boundary(None, (UNKNOWN,), UNKNOWN)
