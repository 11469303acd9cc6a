"""Where an optimizer keeps its state, and how an update brings that to the kernel."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from vendor_layers.offload import masters
from vendor_layers.offload.transfers import Transfer, host_copy
from vendor_layers.paddle_internals import offloading
from vendor_layers.paddle_internals.storage import alias, is_on_host, take_over_memory

_RUNS, _SHORTEST_RUN = 256, 1 << 16


@dataclass
class Residence:
    """What has been asked for one optimizer.

    Attributes:
        buckets: In about how many parts its state moves, or None if that stays on the device.
        splits_masters: Whether it keeps remainders in place of master weights.
        most_values: The size of the largest parameter group that it has updated.
    """

    buckets: int | None = None
    splits_masters: bool = False
    most_values: int = 0

    @property
    def run(self) -> int:
        """Long enough that launching kernels costs little, with temporaries that are no burden."""
        return max(self.most_values // _RUNS, _SHORTEST_RUN)

    def master_entries(self, optimizer: Any) -> MutableMapping[str, Any]:
        table = offloading.masters_of(optimizer)
        if self.splits_masters and not isinstance(table, masters.SplitMasters):
            offloading.set_masters(optimizer, table := masters.SplitMasters(table))
        return masters.entries_of(table)

    def settle(self, tensors: Sequence[Tensor]) -> None:
        """Move new state to the host now, if it belongs there."""
        for x in filter(is_worth_moving, tensors) if self.buckets else ():
            if not is_on_host(x):
                take_over_memory(x, host_copy(x))


def is_worth_moving(x: Tensor) -> bool:
    """Counters stay where Paddle has put them."""
    return x.size > 1


def in_buckets(parameters: Sequence[Tensor], limit: float) -> list[list[Tensor]]:
    """In order, each with at most `limit` values or with one parameter."""
    buckets: list[list[Tensor]] = []
    filled = 0
    for parameter in parameters:
        if not buckets or filled + parameter.size > limit:
            buckets.append([])
            filled = 0
        buckets[-1].append(parameter)
        filled += parameter.size
    return buckets


class Update:
    """One pass of an optimizer over these parameters.

    While one bucket is updated, the next is on its way to the device and the one before on its way
    back. The state's tensors stay the same objects throughout, and only their memory changes.
    """

    def __init__(self, optimizer: Any, residence: Residence, parameters: Sequence[Tensor]) -> None:
        self._optimizer, self._residence = optimizer, residence
        self._entries = residence.master_entries(optimizer)
        residence.most_values = max(residence.most_values, sum(p.size for p in parameters))
        count = residence.buckets
        self._buckets = in_buckets(parameters, residence.most_values / count) if count else []
        self._index_of = {id(p): i for i, bucket in enumerate(self._buckets) for p in bucket}
        self._present: int | None = None
        self._homes: dict[int, tuple[Tensor, Tensor]] = {}  # of its tensors, by their ids
        self._arriving: dict[int, tuple[list[Tensor], Transfer]] = {}
        self._leaving: Transfer | None = None
        self._transfers: list[Transfer] = []

    @contextmanager
    def of(self, parameter: Tensor) -> Iterator[None]:
        """In this block, the parameter's state is whole and on the device."""
        index = self._index_of.get(id(parameter))
        if index != self._present:
            self._send_back()
            self._bring(index)
        if parameter.name in self._entries:
            with masters.whole_on_device(self._entries, parameter) as master:
                yield
            if self._residence.splits_masters and masters.can_split(parameter):
                earlier = self._entries[parameter.name]
                master = masters.split(master, parameter, self._residence.run, earlier)
            self._entries[parameter.name] = master
        else:
            yield
        if self._buckets and parameter is self._buckets[-1][-1]:
            self.finish()  # before a subclass's own last steps, which may read the state

    def finish(self) -> None:
        """The host waits, so that anyone may read or write the state between two updates."""
        self._send_back()
        while self._transfers:
            self._transfers.pop().wait_on_host()
        self._arriving, self._leaving = {}, None

    def _state(self, index: int) -> list[Tensor]:
        found = []
        for parameter in self._buckets[index]:
            entry = self._entries.get(parameter.name)
            found += [] if entry is None else masters.tensors_of(entry)
            owner = parameter if entry is None else entry
            found += offloading.slots_under(self._optimizer, owner.name)
        return list(filter(is_worth_moving, found))

    def _fetch(self, index: int) -> None:
        if index < len(self._buckets) and index not in self._arriving:
            tensors = list(filter(is_on_host, self._state(index)))
            self._transfers.append(transfer := Transfer.to_device(list(map(alias, tensors))))
            self._arriving[index] = tensors, transfer

    def _bring(self, index: int | None) -> None:
        if index is None:
            return
        self._fetch(index)
        self._fetch(index + 1)
        tensors, transfer = self._arriving.pop(index)
        arrivals = transfer.wait_on_device()
        for x, home, arrived in zip(tensors, transfer.on_host, arrivals, strict=True):
            self._homes[id(x)] = x, home
            take_over_memory(x, arrived)
        self._present = index

    def _send_back(self) -> None:
        if self._present is None:
            return
        tensors = [x for x in self._state(self._present) if not is_on_host(x)]
        homes = [self._homes[id(x)][1] if id(x) in self._homes else None for x in tensors]
        self._transfers.append(transfer := Transfer.to_host(list(map(alias, tensors)), homes))
        for x, home in zip(tensors, transfer.on_host, strict=True):
            take_over_memory(x, home)
        if self._leaving is not None:
            self._leaving.wait_on_device()  # which frees its memory
        self._present, self._homes, self._leaving = None, {}, transfer
