"""What a rank keeps of a parameter that `group_sharded_parallel` has shared out."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from paddle import Tensor

from vendor_layers.core.sharding_levels import STATE
from vendor_layers.paddle_internals.groups import Group


class Sharder(Protocol):
    """What moves one model's portions between the ranks."""

    def meet(self) -> None:
        """Serve the ranks that are still in forward or backward, until all have come here."""

    def generating(self) -> AbstractContextManager[None]:
        """Surrounds `generate`. At its end, serve the ranks whose texts are longer."""

    def note_gradients(self) -> None:
        """Any further change to the gradients is the loop's own."""

    def excuse_gradients(self) -> None:
        """We are changing them ourselves."""

    def before_read(self, parameter: Tensor) -> None:
        """Code has fetched it from its layer, and it is not whole."""

    def drop_fetched(self, parameter: Tensor) -> None:
        """It has been written to, so a copy that was fetched ahead is out of date."""

    def drop_copies(self) -> None:
        """Free the whole parameters, since the runs are about to change."""

    def before_update(self) -> None: ...

    def after_update(self, parameters: Sequence[Tensor]) -> None: ...


@dataclass(frozen=True)
class Portion:
    """Of a flattened parameter, or of this rank's shard of one.

    Below the last level one rank, the `owner`, has all its elements. At the last, each rank has an
    equal *run* of them, and the last runs are padded with zeros.

    Attributes:
        size: The parameter's number of elements.
        group: The ranks that would otherwise hold copies of it.
    """

    level: str
    size: int
    group: Group
    owner: int | None
    sharder: weakref.ref[Sharder] = field(compare=False)

    @property
    def is_run(self) -> bool:
        return self.owner is None

    @property
    def is_held(self) -> bool:
        """Whether this rank updates any of it."""
        return self.owner in (None, self.group.rank)

    @property
    def splits_gradient(self) -> bool:
        """Whether, outside backward, a rank has only its portion of the gradient."""
        return self.level != STATE

    @property
    def lengths(self) -> list[int]:
        """Each rank's number of elements, with the padding."""
        count = self.group.nranks
        if self.is_run:
            return [-(-self.size // count)] * count
        return [self.size * (rank == self.owner) for rank in range(count)]

    @property
    def length(self) -> int:
        return self.lengths[self.group.rank]

    @property
    def window(self) -> tuple[int, int]:
        """Where this rank's elements start and stop, without the padding."""
        start = sum(self.lengths[: self.group.rank])
        return min(start, self.size), min(start + self.length, self.size)
