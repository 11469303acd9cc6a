"""Connects the ranks of one host: two sockets between each pair, and a segment that all map.

Neither has a name in any file system. The sockets are in Linux's abstract namespace, and the
segment is an anonymous file handed over them, so nothing is left behind however a rank ends, and
the size of /dev/shm does not matter. Abstract sockets have no permissions, so both ends of each
connection check that the other is the same user before they send anything.
"""

from __future__ import annotations

import bisect
import errno
import mmap
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet, finalize

from vendor_layers import toolkit
from vendor_layers.paddle_internals.groups import Group

LARGEST_SLOT = 2 * 2**20  # smaller ones spend their time in barriers
_SMALLEST_SLOT = 16 * 1024
# Waking a sleeping process takes longer than a small collective, so a rank spins at first. Where
# ranks outnumber cores, that would only keep the awaited rank from running.
_HOSTS_RANKS = int(toolkit.env_lower("PADDLE_LOCAL_SIZE") or 1)
SPIN_SECONDS = 0.002 if (os.cpu_count() or 1) >= _HOSTS_RANKS else 0.0
_SETUP = "the set-up of shared memory"
_CREDENTIALS = struct.Struct("iII")


class NoSharedMemory(Exception):
    """Raised on every rank of the group alike."""

    def __init__(self, reason: str, spans_hosts: bool = False) -> None:
        super().__init__(reason)
        self.spans_hosts = spans_hosts


def _host() -> str:
    """Equal for processes that can reach each other's abstract sockets."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"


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


def _same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def _close_sockets(*tables: dict[int, socket.socket]) -> None:
    for table in tables:
        for peer in table.values():
            with suppress(OSError):
                peer.close()


class Connections:
    """One group's connections.

    Attributes:
        memory: Two slots of `slot` bytes for each rank.
        notices: A second socket to each rank, which never blocks, for an `Outbox`.
    """

    def __init__(self, group: Group) -> None:
        self._ranks: list[int] = group.ranks
        self._rank: int = group.rank
        self._timeout = toolkit.timeout()
        self._peers: dict[int, socket.socket] = {}
        self.notices: dict[int, socket.socket] = {}
        # Libraries take the warning of a socket that is collected while open for their own error.
        finalize(self, _close_sockets, self._peers, self.notices).atexit = False
        listener, descriptor = None, -1
        try:
            try:
                listener = socket.socket(socket.AF_UNIX)
                name = f"vendor_layers.{secrets.token_hex(12)}"
                listener.bind(f"\0{name}")
                listener.listen(socket.SOMAXCONN)
                offer = {"host": _host(), "user": os.geteuid(), "name": name, "slot": 0}
                if self._rank == 0:
                    descriptor, offer["slot"] = _create_segment(group.nranks)
            except (OSError, AttributeError) as error:  # the latter off Linux
                offer = {"error": f"rank {self._ranks[self._rank]}: {error}"}
            offers = toolkit.exchange(group, _SETUP, offer)
            if errors := [offer["error"] for offer in offers if "error" in offer]:
                raise NoSharedMemory(errors[0])
            if len({offer["host"] for offer in offers}) > 1:
                raise NoSharedMemory("the group spans hosts", spans_hosts=True)
            if len({offer["user"] for offer in offers}) > 1:
                raise NoSharedMemory("the ranks run as different users")
            assert listener is not None
            descriptor = self._connect(listener, [offer["name"] for offer in offers], descriptor)
            self._connect_again()
            self.slot: int = offers[0]["slot"]
            self.memory = mmap.mmap(descriptor, 2 * group.nranks * self.slot)
        finally:
            if listener is not None:
                listener.close()
            if descriptor >= 0:
                os.close(descriptor)
        self._ready = {rank: select.poll() for rank in self._peers}
        for rank, peer in self._peers.items():
            peer.settimeout(None)
            self._ready[rank].register(peer, select.POLLIN)
        _open.add(self)

    def _connect(self, listener: socket.socket, names: list[str], descriptor: int) -> int:
        """Call the lower ranks, answer the higher ones, and return the segment's descriptor."""
        listener.settimeout(self._timeout)
        try:
            for rank in range(self._rank):
                peer = socket.socket(socket.AF_UNIX)
                peer.settimeout(self._timeout)
                peer.connect(f"\0{names[rank]}")
                if not _same_user(peer):
                    peer.close()
                    raise PermissionError(f"another user holds the address of rank {rank}")
                peer.sendall(self._rank.to_bytes(4, "little"))
                self._peers[rank] = peer
            while len(self._peers) < len(names) - 1:
                peer, _ = listener.accept()
                if not _same_user(peer):
                    peer.close()
                    continue
                peer.settimeout(self._timeout)
                self._peers[int.from_bytes(peer.recv(4, socket.MSG_WAITALL), "little")] = peer
                if self._rank == 0:
                    socket.send_fds(peer, [b"m"], [descriptor])
            return descriptor if self._rank == 0 else socket.recv_fds(self._peers[0], 1, 1)[1][0]
        except (OSError, IndexError) as error:
            absent = [r for r in range(len(names)) if r != self._rank and r not in self._peers]
            raise toolkit.rank_died([self._ranks[r] for r in absent or [0]], _SETUP) from error

    def _connect_again(self) -> None:
        """Hand each lower rank one end of a new socket, and take one from each higher rank."""
        for rank, peer in sorted(self._peers.items()):
            try:
                if rank < self._rank:
                    mine, theirs = socket.socketpair()
                    with theirs:
                        socket.send_fds(peer, [b"n"], [theirs.fileno()])
                else:
                    mine = socket.socket(fileno=socket.recv_fds(peer, 1, 1)[1][0])
            except (OSError, IndexError) as error:
                raise toolkit.rank_died([self._ranks[rank]], _SETUP) from error
            mine.set_inheritable(False)
            mine.setblocking(False)
            self.notices[rank] = mine

    def exchange(self, message: bytes, call: bytes, peers: Sequence[int]) -> list[bytes]:
        """Wait for a message from each of `peers`. Returns theirs and ours, in rank order."""
        for rank in peers:
            try:  # noqa: SIM105  # suppress() costs a tenth of a small collective
                self._peers[rank].send(message, socket.MSG_NOSIGNAL)
            except OSError:
                pass  # reading from that rank reports it, after any that died before it
        heard = []
        for index, rank in enumerate(peers):
            ready, start = self._ready[rank].poll, time.monotonic()
            while not ready(0):
                if time.monotonic() - start > SPIN_SECONDS:
                    self._sleep_until_ready(peers[index:], call, start)
                os.sched_yield()
            try:
                heard.append(self._peers[rank].recv(toolkit.CALL_BYTES, socket.MSG_WAITALL))
            except ConnectionError:
                heard.append(b"")
        if not all(heard):
            lost = [self._ranks[r] for r, answer in zip(peers, heard, strict=True) if not answer]
            raise toolkit.rank_died(lost, toolkit.readable(call))
        heard.insert(bisect.bisect(peers, self._rank), message)
        return heard

    def _sleep_until_ready(self, unread: Sequence[int], call: bytes, start: float) -> None:
        while not self._ready[unread[0]].poll(min(200, 1000 * self._timeout)):
            # A slow rank must not hide a dead one that comes later in the order.
            if lost := [self._ranks[other] for other in unread if self._has_left(other)]:
                raise toolkit.rank_died(lost, toolkit.readable(call))
            if time.monotonic() - start > self._timeout:
                silent = [self._ranks[other] for other in unread if not self._ready[other].poll(0)]
                raise toolkit.rank_stalled(silent, toolkit.readable(call), self._timeout)

    def waiting_call(self, rank: int) -> bytes:
        """The call in which `rank` waits for this one, or nothing if it does not."""
        with suppress(ConnectionError):
            if self._ready[rank].poll(0):
                return self._peers[rank].recv(toolkit.CALL_BYTES, socket.MSG_PEEK)
        return b""

    def _has_left(self, rank: int) -> bool:
        try:
            return bool(self._ready[rank].poll(0)) and not self._peers[rank].recv(
                1, socket.MSG_PEEK
            )
        except ConnectionError:
            return True

    def close(self) -> None:
        _close_sockets(self._peers, self.notices)


_open: WeakSet[Connections] = WeakSet()


def _close_in_child() -> None:
    # A data loader's worker that kept the sockets open would hide its rank's death.
    for connections in _open:
        connections.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
