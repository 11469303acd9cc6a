"""A tensor group bound to a backend: what a layer or a mapping needs in order to communicate."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.distributed.communication.group import Group

from vendor_layers.comm import Communicator, rendezvous
from vendor_layers.errors import CollectiveError, UnsupportedError, UsageError
from vendor_layers.layout import even_sizes, whole_number
from vendor_layers.mpu import groups
from vendor_layers.resolver import resolve

# Keyed by group and by what is split: "sequence" or "features".
_seen_uneven: set[tuple[Group | None, str]] = set()
_latest_share: dict[tuple[Group | None, str], int] = {}
_seen_empty: set[Group | None] = set()


class Team:
    """`group`, or else fleet's tensor group, or else this process alone."""

    def __init__(self, group: Group | None = None) -> None:
        self.selection = resolve()
        if group is None:
            initialized = groups.model_parallel_is_initialized()
            self.group = groups.get_tensor_model_parallel_group() if initialized else None
            self.degree = groups.get_tensor_model_parallel_world_size()
            self.rank = groups.get_tensor_model_parallel_rank()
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
    def alone(cls) -> Team:
        return cls(Group(0, -1, [paddle.distributed.get_rank()]))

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

    def split(self, kind: str, length: int) -> tuple[int, ...]:
        """Each rank's share of `length`, which every rank knows."""
        sizes = even_sizes(length, self.degree)
        self.note_shares(kind, sizes)
        return sizes

    def note_shares(self, kind: str, sizes: tuple[int, ...]) -> None:
        if min(sizes) != max(sizes):
            _seen_uneven.add((self.group, kind))
            if 0 in sizes:
                _seen_empty.add(self.group)
        _latest_share[self.group, kind] = sizes[0]

    @property
    def has_idle_ranks(self) -> bool:
        """Whether a rank has had an empty share, and so may run backward in another order."""
        return self.group in _seen_empty

    def forget_shares(self, kind: str) -> None:
        _latest_share.pop((self.group, kind), None)

    def shares(self, kind: str, mine: int, total: int | None = None) -> tuple[int, ...]:
        """Each rank's length, when this rank knows only its own.

        Asking the others makes an accelerator's host wait for its device. So there, until the
        group has seen an uneven split, a rank asks only if its length is not that of the latest
        split or after `forget_shares`, and asks off the device.
        """
        if total is not None:
            return self.split(kind, whole_number(f"The whole {kind} length", total, 0))
        key = (self.group, kind)
        comm = self.comm
        if comm.on_host or key in _seen_uneven:
            sizes = comm.gather_integers(mine)
            if 0 in sizes:
                _seen_empty.add(self.group)
            return sizes
        if _latest_share.get(key) == mine:
            return (mine,) * self.degree
        try:
            sizes = tuple(rendezvous.exchange(comm.group, f"a gather of {kind}", mine))
        except CollectiveError as error:
            raise CollectiveError(
                f"{error} This rank's share of the {kind} has changed to {mine}, and a rank whose "
                "share has not changed does not ask. Split uneven tensors with mpu's scatter_to_* "
                "mappings, or pass sequence_length=."
            ) from error
        self.note_shares(kind, sizes)
        return sizes
