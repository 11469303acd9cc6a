"""What backward shows of a parameter's gradient, in the first step and at intervals."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import paddle
from paddle import Tensor

from vendor_layers.mesh.checksums import checksum
from vendor_layers.tensors.placement import Placement
from vendor_layers.training.gradients import gradient_of

Ranks = tuple[int, ...]


class _Backward(threading.local):
    """This thread's running calls of `backward`.

    Attributes:
        levels: The observed parameters that each has added to, outermost first.
        at_the_end: What to call when the outermost is done.
    """

    def __init__(self) -> None:
        self.levels: list[dict[int, Tensor]] = []
        self.at_the_end: list[Callable[[], None]] = []


running = _Backward()


@dataclass
class Observation:
    """Groups are given by their ranks.

    Attributes:
        has_hooks: Whether someone else's hooks see each gradient before we do.
        is_wanted: Whether the next addition is to be observed.
        is_new: Whether one has been, since the gradient was last completed.
        first_checksum: Of the gradient just after that addition.
        uses: By group, the placements of the work that the parameter was used in.
        crossed: The groups with a collective in that backward.
        inconsistent: Those for which its graph contradicted itself.
    """

    has_hooks: bool
    is_wanted: bool = True
    is_new: bool = False
    first_checksum: Tensor | None = None
    uses: dict[Ranks, set[Placement | None]] = field(default_factory=dict)
    crossed: set[Ranks] = field(default_factory=set)
    inconsistent: set[Ranks] = field(default_factory=set)

    def note_addition(self, parameter: Tensor) -> None:
        if not running.levels:
            return
        running.levels[-1][id(parameter)] = parameter
        if not self.is_new:
            self.is_new, self.uses, self.crossed, self.inconsistent = True, {}, set(), set()
            with paddle.no_grad():
                self.first_checksum = checksum(gradient_of(parameter, skips_sparse=True))
