"""Connects the ranks of one host: two sockets between each pair, and a segment that all map.

The segment is an anonymous file that is handed over the sockets, so nothing is left behind however
a rank ends, and the size of /dev/shm does not matter.
"""

from __future__ import annotations

import errno
import mmap
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from vendor_layers import toolkit
from vendor_layers.comm import HostSockets

LARGEST_SLOT = 2 * 2**20  # smaller ones spend their time in barriers
_SMALLEST_SLOT = 16 * 1024


def _create_segment(ranks: int) -> tuple[int, int]:
    """A descriptor and the slot size. Reserving the pages now rules out a bus error later."""
    descriptor = os.memfd_create("vendor_layers")
    os.fchmod(descriptor, 0o600)
    slot = LARGEST_SLOT
    while True:
        try:
            os.posix_fallocate(descriptor, 0, 2 * ranks * slot)
            return descriptor, slot
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM) or slot == _SMALLEST_SLOT:
                os.close(descriptor)
                reason = f"cannot reserve {2 * ranks * slot} bytes: {error.strerror}"
                raise OSError(error.errno, reason) from error
            slot //= 2


class Connections(HostSockets):
    """One group's connections.

    Attributes:
        memory: Two slots of `slot` bytes for each rank.
        notices: A second socket to each rank, which never blocks, for an `Outbox`.
    """

    setup = "the set-up of shared memory"

    def make_offer(self, temporaries: ExitStack) -> dict[str, Any]:
        if self._rank:
            return {}
        self._descriptor, slot = _create_segment(len(self._ranks))
        temporaries.callback(os.close, self._descriptor)
        return {"slot": slot}

    def take_offers(self, offers: Sequence[dict[str, Any]], temporaries: ExitStack) -> None:
        for rank in [0] if self._rank else self.peers:
            try:
                if self._rank:
                    self._descriptor = socket.recv_fds(self.peers[0], 1, 1)[1][0]
                    temporaries.callback(os.close, self._descriptor)
                else:
                    socket.send_fds(self.peers[rank], [b"m"], [self._descriptor])
            except (OSError, IndexError) as error:
                raise toolkit.rank_died([self._ranks[rank]], self.setup) from error
        self._connect_again()
        self.slot: int = offers[0]["slot"]
        self.memory = mmap.mmap(self._descriptor, 2 * len(self._ranks) * self.slot)

    def _connect_again(self) -> None:
        """Hand each lower rank one end of a new socket, and take one from each higher rank."""
        for rank, peer in sorted(self.peers.items()):
            try:
                if rank < self._rank:
                    mine, theirs = socket.socketpair()
                    with theirs:
                        socket.send_fds(peer, [b"n"], [theirs.fileno()])
                else:
                    mine = socket.socket(fileno=socket.recv_fds(peer, 1, 1)[1][0])
            except (OSError, IndexError) as error:
                raise toolkit.rank_died([self._ranks[rank]], self.setup) from error
            mine.set_inheritable(False)
            mine.setblocking(False)
            self.notices[rank] = mine
