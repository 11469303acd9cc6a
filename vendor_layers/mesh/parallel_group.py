"""A group bound to a backend: what a layer or a mapping needs in order to communicate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from vendor_layers.comm import Communicator, calls
from vendor_layers.core.layout import even_sizes, whole_number
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import TENSOR, current_mesh
from vendor_layers.paddle_internals.groups import Group, group_of_one
from vendor_layers.resolver import resolve


class Membership:
    """In `group`, or else the mesh's group along `axis`, or else that of this process alone."""

    def __init__(self, group: Group | None = None, axis: str = TENSOR) -> None:
        if group is None:
            mesh = current_mesh()
            self.group = mesh.groups.get(axis)
            self.degree = mesh.size(axis)
            self.rank = mesh.rank(axis)
        elif isinstance(group, Group):
            self.group = group
            self.degree = group.nranks
            self.rank = group.rank if group.nranks > 1 else 0
        else:
            raise UsageError(f"Expected a paddle.distributed group or None, not {group!r}.")
        if not 0 <= self.rank < self.degree:
            raise UsageError(
                f"This process has rank {self.rank} in a tensor group of {self.degree}. "
                "Pass a group that it belongs to."
            )


class ParallelGroup(Membership):
    """A group together with the backend, which it chooses if none has been chosen yet."""

    def __init__(self, group: Group | None = None, axis: str = TENSOR) -> None:
        self.dispatcher = resolve()
        super().__init__(group, axis)

    @classmethod
    def along(cls, *axes: str) -> ParallelGroup:
        """The ranks that differ only along these axes, whose group must have been made."""
        wide = [axis for axis in axes if current_mesh().size(axis) > 1] or list(axes[:1])
        return cls(axis=wide[0]) if len(wide) == 1 else cls(current_mesh().group(*wide))

    @classmethod
    def alone(cls) -> ParallelGroup:
        return cls(group_of_one(paddle.distributed.get_rank()))

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelGroup:
        return self  # copies of a layer stay in its group

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.group is not None and self.group.process_group is not None:
            raise UsageError(
                "A layer of several ranks cannot be pickled: it holds their connections. Use "
                "vendor_layers.checkpoint.save, or pickle its state_dict()."
            )
        return super().__reduce_ex__(protocol)

    @property
    def comm(self) -> Communicator:
        group = self.group
        if not paddle.in_dynamic_mode():
            raise UnsupportedError(
                "Tensor-parallel layers run in dynamic mode only. Export the model at degree 1, "
                "or use paddle.jit.to_static(full_graph=False)."
            )
        if group is None or group.nranks != self.degree or group.rank != self.rank:
            raise UsageError(
                f"This was built as rank {self.rank} of {self.degree} through mpu's setters, and "
                "no such group is running. Such a layer can hold weights but cannot run."
            )
        return self.dispatcher.communicator(group)

    @property
    def has_communicated(self) -> bool:
        return self.group in self.dispatcher.communicators

    @property
    def ranks(self) -> list[int]:
        if self.group is None or self.degree == 1:
            return [paddle.distributed.get_rank()]
        return self.group.ranks

    def split(self, length: int) -> tuple[int, ...]:
        """Each rank's share of `length`, which every rank knows."""
        return even_sizes(length, self.degree)

    def tell(self, value: int, doing: str) -> tuple[int, ...]:
        """Every rank's `value`. It does not join the queue of a device's collectives."""
        call = calls.describe(doing, "integers", (1,), ())
        return tuple([row[0] for row in self.comm.share_integers(call, [value])])

    def on_any_rank(self, flag: bool, doing: str) -> bool:
        return any(self.tell(int(flag), doing))

    def each_on_any_rank(self, flags: Sequence[bool], doing: str) -> list[bool]:
        call = calls.describe(doing, "flags", (len(flags),), ())
        heard = self.comm.share_integers(call, np.packbits(flags).tolist())
        return list(map(bool, np.unpackbits(np.array(heard, np.uint8), 1, len(flags)).max(0)))

    def shares(self, kind: str, mine: int, total: int | None = None) -> tuple[int, ...]:
        """Each rank's length, when this rank knows only its own. It never waits for a device."""
        if total is not None:
            return self.split(whole_number(f"The whole {kind} length", total, 0))
        return self.comm.gather_integers(mine)
