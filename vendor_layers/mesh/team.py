"""A group bound to a backend: what a layer or a mapping needs in order to communicate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from vendor_layers.comm import Communicator, calls, mailboxes
from vendor_layers.errors import CollectiveError, UnsupportedError, UsageError
from vendor_layers.layout import Shard, even_sizes, whole_number
from vendor_layers.mesh.axes import TENSOR, current_mesh
from vendor_layers.mesh.shares import Shares
from vendor_layers.paddle_internals.groups import Group, group_of_one
from vendor_layers.resolver import resolve


class Team:
    """`group`, or else the mesh's group along `axis`, or else this process alone."""

    def __init__(self, group: Group | None = None, axis: str = TENSOR) -> None:
        self.selection = resolve()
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

    @classmethod
    def along(cls, *axes: str) -> Team:
        """The ranks that differ only along these axes, whose group must have been made."""
        wide = [axis for axis in axes if current_mesh().size(axis) > 1] or list(axes[:1])
        return cls(axis=wide[0]) if len(wide) == 1 else cls(current_mesh().group(*wide))

    @classmethod
    def alone(cls) -> Team:
        return cls(group_of_one(paddle.distributed.get_rank()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Team:
        return self  # copies of a layer stay in its group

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
        return self.selection.communicator(group)

    @property
    def ranks(self) -> list[int]:
        if self.group is None or self.degree == 1:
            return [paddle.distributed.get_rank()]
        return self.group.ranks

    def _seen(self, kind: str) -> Shares:
        return current_mesh().shares[self.group, kind]

    def split(self, kind: str, length: int, begins_batch: bool = False) -> tuple[int, ...]:
        """Each rank's share of `length`, which every rank knows."""
        sizes = even_sizes(length, self.degree)
        self._seen(kind).note_split(sizes, begins_batch)
        return sizes

    def note_layer(self, shard: Shard) -> None:
        """A layer's features stay split as they are for as long as it lives."""
        seen = self._seen("features")
        seen.note_split(shard.sizes)
        seen.always_ask |= len(set(shard.sizes)) > 1

    @property
    def has_idle_ranks(self) -> bool:
        """Whether a rank may have an empty share, and so run backward in another order."""
        return self._seen("sequence").has_idle_ranks or self._seen("features").has_idle_ranks

    def forget_shares(self, kind: str) -> None:
        self._seen(kind).latest = None

    def tell(self, value: int, doing: str, strict: bool = False) -> tuple[int, ...]:
        """Every rank's `value`. It does not join the queue of a device's collectives.

        If `strict`, the ranks must agree about `doing` on any transport.
        """
        if (comm := self.comm).on_host and not strict:
            return comm.gather_integers(value)
        call = calls.describe(doing, "integers", (1,), ())
        if comm.on_host:
            return tuple([row[0] for row in comm.share_integers(call, [value])])
        call = calls.signed(call)
        return tuple(
            [row[0] for row in mailboxes.meet(comm.group, range(comm.size), call, [value])]
        )

    def on_any_rank(self, flag: bool, doing: str) -> bool:
        return any(self.tell(int(flag), doing))

    def each_on_any_rank(self, flags: Sequence[bool], doing: str) -> list[bool]:
        if (comm := self.comm).on_host:
            return comm.all_reduce(paddle.to_tensor(flags, "int32"), "max").astype("bool").tolist()
        call = calls.signed(calls.describe(doing, "flags", (len(flags),), ()))
        heard = mailboxes.meet(comm.group, range(comm.size), call, np.packbits(flags).tolist())
        return list(map(bool, np.unpackbits(np.array(heard, np.uint8), 1, len(flags)).max(0)))

    def shares(self, kind: str, mine: int, total: int | None = None) -> tuple[int, ...]:
        """Each rank's length, when this rank knows only its own. It never waits for a device."""
        if total is not None:
            return self.split(kind, whole_number(f"The whole {kind} length", total, 0))
        if (comm := self.comm).on_host:
            return comm.gather_integers(mine)
        seen = self._seen(kind)
        if not seen.must_ask(mine):
            return (mine,) * self.degree
        try:
            sizes = self.tell(mine, f"a gather of {kind}")
        except CollectiveError as error:
            raise CollectiveError(
                f"{error} This rank's share of the {kind} has changed to {mine}, and a rank whose "
                "share has not changed does not ask. Split uneven tensors with mpu's scatter_to_* "
                "mappings, or pass sequence_length=."
            ) from error
        seen.note_answer(sizes)
        return sizes
