"""The hosts agree on each exchange before it happens.

A rank asks for parameters when it needs them, and gives up its gradients when it has enough. Every
rank takes part in whatever any has asked for, and one that has reached the step waits in rounds of
its own. So the ranks may use different layers, and run different numbers of batches, or none.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from vendor_layers.mesh.parallel_group import ParallelGroup

_EXCHANGE = "an exchange of group_sharded_parallel, in forward, backward or the step"


class Round(NamedTuple):
    """Parameters are given by their places in one list that all ranks have.

    Attributes:
        wanted: Those to gather.
        unreduced: Those whose gradients are to be reduced.
        is_last: Whether every rank has reached the step.
        is_generating: Whether any rank is still generating a text.
    """

    wanted: list[int]
    unreduced: list[int]
    is_last: bool
    is_generating: bool


def whose_turn(peers: ParallelGroup, asked: int | None) -> int | None:
    """Among several models, the least number that a busy rank has `asked` for."""
    heard = peers.tell(asked or 0, _EXCHANGE)
    return min(filter(None, heard), default=None)


def agree(
    peers: ParallelGroup,
    count: int,
    wanted: Collection[int],
    unreduced: Collection[int],
    reduces: bool,
    is_busy: bool,
    is_generating: bool,
) -> Round:
    """If any rank `reduces`, all give up the gradients that they have."""
    flags = np.zeros(2 * count + 3, bool)
    flags[[*wanted, *(count + index for index in unreduced)]] = True
    flags[-3:] = reduces, is_busy, is_generating
    *asked, reduces, is_busy, is_generating = peers.each_on_any_rank(flags.tolist(), _EXCHANGE)
    wanted, unreduced = (np.flatnonzero(part).tolist() for part in (asked[:count], asked[count:]))
    return Round(wanted, unreduced if reduces else [], not is_busy, is_generating)
