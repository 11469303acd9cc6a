"""An optimizer's table of master weights, in which most are only remainders between updates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle import Tensor
from zlib_ng.zlib_ng import crc32

from vendor_layers.offload.remainders import Remainder
from vendor_layers.offload.transfers import device_copy, host_copy
from vendor_layers.paddle_internals.storage import alias, host_array


class SplitMaster:
    """A master weight between updates.

    Whoever asks for it gets a whole copy on the host, and may write to that, as a loader does. The
    next update starts from the copy if it has changed, and drops it either way.
    """

    def __init__(self, name: str, remainder: Remainder, parameter: Tensor) -> None:
        self.name, self.remainder = name, remainder
        # A sharded parameter has its values only during an update, but they stay in this memory.
        self._rounded = alias(parameter)
        self._copy: Tensor | None = None
        self._checksum = 0

    def _joined(self, parameter: Tensor) -> Tensor:
        master = self.remainder.joined(parameter)
        master.name = self.name
        return master

    def on_host(self) -> Tensor:
        if self._copy is None:
            self._copy = host_copy(self._joined(self._rounded))
            self._checksum = _checksum(self._copy)
        return self._copy

    def on_device(self, parameter: Tensor) -> Tensor:
        if self._copy is not None and _checksum(self._copy) != self._checksum:
            return device_copy(self._copy)
        return self._joined(parameter)


def _checksum(x: Tensor) -> int:
    return crc32(host_array(x, np.dtype("uint32")).data)


Entry: TypeAlias = Tensor | SplitMaster


class SplitMasters(MutableMapping[str, Tensor]):
    """Stands in for Paddle's dict of master weights by the names of their parameters.

    One that is put in stays whole until its next update, since its parameter may not be loaded yet.
    """

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = dict(entries)

    def __getitem__(self, name: str) -> Tensor:
        entry = self.entries[name]
        return entry.on_host() if isinstance(entry, SplitMaster) else entry

    def __setitem__(self, name: str, master: Tensor) -> None:
        self.entries[name] = master

    def __delitem__(self, name: str) -> None:
        del self.entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __copy__(self) -> SplitMasters:
        return SplitMasters(self.entries)


def entries_of(masters: MutableMapping[str, Tensor]) -> MutableMapping[str, Any]:
    """The table as it is stored. Reading it joins nothing."""
    return masters.entries if isinstance(masters, SplitMasters) else masters


def tensors_of(entry: Entry) -> list[Tensor]:
    if isinstance(entry, SplitMaster):
        return [entry.remainder.low, entry.remainder.signs]
    return [entry]


def can_split(parameter: Tensor) -> bool:
    return parameter.dtype == paddle.bfloat16 and 0 not in parameter.shape


def split(master: Tensor, parameter: Tensor, run: int, earlier: Entry | None = None) -> SplitMaster:
    """Into the memory of the `earlier` remainder, if there is one."""
    if isinstance(earlier, SplitMaster):
        remainder = earlier.remainder
    else:
        remainder = Remainder(parameter.size, run)
    remainder.take(master, parameter)
    return SplitMaster(master.name, remainder, parameter)


@contextmanager
def whole_on_device(entries: MutableMapping[str, Any], parameter: Tensor) -> Iterator[Tensor]:
    """For the length of the block, Paddle finds this parameter's master weight as it expects it."""
    entry = entries[parameter.name]
    master = entry.on_device(parameter) if isinstance(entry, SplitMaster) else device_copy(entry)
    entries[parameter.name] = master
    try:
        yield master
    finally:
        entries[parameter.name] = entry
