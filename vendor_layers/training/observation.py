"""What backward has shown of a parameter's gradient since it was last completed."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from paddle import Tensor

from vendor_layers.tensors.placement import Placement

Ranks = tuple[int, ...]


class _RunningBackward(threading.local):
    """This thread's running calls of `backward`.

    Attributes:
        at_the_end: What to call when the outermost is done.
        parameters, crossed: The parameters in their graphs, and the groups with a collective.
        replicated: Those of the parameters that other ranks hold too.
        buffers: Fleet's flat buffers that have started to reduce their gradients during one.
    """

    def __init__(self) -> None:
        self.depth = 0
        self.at_the_end: list[Callable[[], None]] = []
        self.parameters: dict[int, Tensor] = {}
        self.replicated: dict[int, Tensor] = {}
        self.crossed: set[Ranks] = set()
        self.buffers: WeakSet[Any] = WeakSet()


running = _RunningBackward()


@dataclass(frozen=True)
class GraphFacts:
    """Groups are given by their ranks.

    Attributes:
        uses: By group, the placements of the work that the parameter was used in.
        crossed: The groups with a collective in the same backward.
        reduced: Those over which that backward's loss was reduced.
        inconsistent: Those for which its graph contradicted itself.
    """

    uses: dict[Ranks, frozenset[Placement | None]] = field(default_factory=dict)
    crossed: frozenset[Ranks] = frozenset()
    reduced: frozenset[Ranks] = frozenset()
    inconsistent: frozenset[Ranks] = frozenset()

    def __or__(self, other: GraphFacts) -> GraphFacts:
        added = {ranks: own.union(self.uses.get(ranks, ())) for ranks, own in other.uses.items()}
        return GraphFacts(
            self.uses | added,
            self.crossed | other.crossed,
            self.reduced | other.reduced,
            self.inconsistent | other.inconsistent,
        )


@dataclass
class Observation:
    """The graph is read in every backward. Values are, only while they are wanted.

    Attributes:
        has_hooks: Whether someone else's hooks see each gradient before we do.
        wants_values: Whether the next addition is to have its checksum taken.
        first_checksum: That of the gradient just after such an addition.
        last_squares: Its squared norm at the end of the latest backward, if values are wanted.
        facts: Those of the latest step that used the parameter.
        is_spent: Whether that step's gradient has been completed.
    """

    has_hooks: bool
    wants_values: bool = True
    first_checksum: Tensor | None = None
    last_squares: Tensor | None = None
    facts: GraphFacts = field(default_factory=GraphFacts)
    is_spent: bool = True
