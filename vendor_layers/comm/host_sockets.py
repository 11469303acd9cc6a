"""Connects the ranks of one host, with a socket between each pair.

The sockets are in Linux's abstract namespace, so nothing is left behind however a rank ends. Such
sockets have no permissions, so both ends of each connection check that the other is the same user
before they send anything.
"""

from __future__ import annotations

import bisect
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet, finalize

from vendor_layers.comm import calls, mailboxes
from vendor_layers.core import settings
from vendor_layers.paddle_internals.groups import Group

_HOSTS_RANKS = int(settings.env_lower("PADDLE_LOCAL_SIZE") or 1)
_CREDENTIALS = struct.Struct("iII")
_INLINE_BYTES = 256  # of the integers that travel with a call


class NotOneHost(Exception):
    """Why a group cannot have `HostSockets`. It is raised on every rank of the group alike."""

    def __init__(self, reason: str, spans_hosts: bool = False) -> None:
        super().__init__(reason)
        self.spans_hosts = spans_hosts


def _host() -> str:
    """Equal for processes that can reach each other's abstract sockets."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"


def _same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def _close_sockets(*tables: dict[int, socket.socket]) -> None:
    for table in tables:
        for peer in table.values():
            with suppress(OSError):
                peer.close()


class HostSockets:
    """One group's sockets. Every member builds them together.

    Attributes:
        peers: The socket to each other rank, by its rank within the group.
        notices: A second socket to each, if a subclass makes them.
    """

    setup = "the set-up of the host's sockets"
    # Waking a sleeping process takes longer than a small collective, so a rank spins at first.
    # Where ranks outnumber cores, that would only keep the awaited rank from running.
    spin_seconds = 0.002 if (os.cpu_count() or 1) >= _HOSTS_RANKS else 0.0

    def __init__(self, group: Group) -> None:
        self._group, self._timeout = group, settings.timeout()
        self._ranks: list[int] = group.ranks
        self._rank: int = group.rank
        self.peers: dict[int, socket.socket] = {}
        self.notices: dict[int, socket.socket] = {}
        # Libraries take the warning of a socket that is collected while open for their own error.
        finalize(self, _close_sockets, self.peers, self.notices).atexit = False
        with ExitStack() as temporaries:
            try:
                listener = temporaries.enter_context(socket.socket(socket.AF_UNIX))
                name = f"vendor_layers.{secrets.token_hex(12)}"
                listener.bind(f"\0{name}")
                listener.listen(socket.SOMAXCONN)
                offer = {"host": _host(), "user": os.geteuid(), "name": name}
                offer |= self.make_offer(temporaries)
            except (OSError, AttributeError) as error:  # the latter off Linux
                offer = {"error": f"rank {self._ranks[self._rank]}: {error}"}
            offers = mailboxes.exchange(group, self.setup, offer)
            if errors := [offer["error"] for offer in offers if "error" in offer]:
                raise NotOneHost(errors[0])
            if len({offer["host"] for offer in offers}) > 1:
                raise NotOneHost("the group spans hosts", spans_hosts=True)
            if len({offer["user"] for offer in offers}) > 1:
                raise NotOneHost("the ranks run as different users")
            self._connect(listener, [offer["name"] for offer in offers])
            self.take_offers(offers, temporaries)
        self._ready = {rank: select.poll() for rank in self.peers}
        for rank, peer in self.peers.items():
            peer.settimeout(None)
            self._ready[rank].register(peer, select.POLLIN)
        _open.add(self)

    def make_offer(self, temporaries: ExitStack) -> dict[str, Any]:
        """What else to tell the others. `temporaries` is closed when the set-up ends."""
        return {}

    def take_offers(self, offers: Sequence[dict[str, Any]], temporaries: ExitStack) -> None:
        """Called once `peers` are connected, while they still have a timeout."""

    def _connect(self, listener: socket.socket, names: list[str]) -> None:
        """Call the lower ranks, and answer the higher ones."""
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
                self.peers[rank] = peer
            while len(self.peers) < len(names) - 1:
                peer, _ = listener.accept()
                if not _same_user(peer):
                    peer.close()
                    continue
                peer.settimeout(self._timeout)
                self.peers[int.from_bytes(peer.recv(4, socket.MSG_WAITALL), "little")] = peer
        except OSError as error:
            absent = [r for r in range(len(names)) if r != self._rank and r not in self.peers]
            raise calls.rank_died([self._ranks[r] for r in absent], self.setup) from error

    def meet(
        self, members: Sequence[int], call: bytes, values: Sequence[int]
    ) -> Sequence[Sequence[int]]:
        """As `mailboxes.meet`, in a few microseconds."""
        form, others = f"{len(values)}q", [rank for rank in members if rank != self._rank]
        fits = 8 * len(values) <= _INLINE_BYTES
        message = call + (struct.pack(form, *values) if fits else b"").ljust(_INLINE_BYTES)
        heard = self.exchange(message, call, others)
        if heard.count(message) == len(heard) and fits:
            return [values] * len(heard)
        first = [heard]

        def compare(mine: bytes) -> list[bytes]:
            answers = first.pop() if first else self.exchange(mine, call, others)
            return [answer[: calls.CALL_BYTES] for answer in answers]

        calls.agree([self._ranks[member] for member in members], call, compare)
        if not fits:
            return mailboxes.meet(self._group, members, call, values)
        return [struct.unpack_from(form, theirs, calls.CALL_BYTES) for theirs in heard]

    def exchange(self, message: bytes, call: bytes, peers: Sequence[int]) -> list[bytes]:
        """Wait for as long a message from each of `peers`. Returns all of them, in rank order."""
        for rank in peers:
            try:  # noqa: SIM105  # suppress() costs a tenth of a small collective
                self.peers[rank].send(message, socket.MSG_NOSIGNAL)
            except OSError:
                pass  # reading from that rank reports it, after any that died before it
        heard = []
        for index, rank in enumerate(peers):
            ready, start = self._ready[rank].poll, time.monotonic()
            while not ready(0):
                if time.monotonic() - start > self.spin_seconds:
                    self._sleep_until_ready(peers[index:], call, start)
                os.sched_yield()
            try:
                heard.append(self.peers[rank].recv(len(message), socket.MSG_WAITALL))
            except ConnectionError:
                heard.append(b"")
        if not all(heard):
            lost = [self._ranks[r] for r, answer in zip(peers, heard, strict=True) if not answer]
            raise calls.rank_died(lost, calls.readable(call))
        heard.insert(bisect.bisect(peers, self._rank), message)
        return heard

    def _sleep_until_ready(self, unread: Sequence[int], call: bytes, start: float) -> None:
        while not self._ready[unread[0]].poll(min(200, 1000 * self._timeout)):
            # A slow rank must not hide a dead one that comes later in the order.
            if lost := [self._ranks[other] for other in unread if self._has_left(other)]:
                raise calls.rank_died(lost, calls.readable(call))
            if time.monotonic() - start > self._timeout:
                silent = [self._ranks[other] for other in unread if not self._ready[other].poll(0)]
                raise calls.rank_stalled(silent, calls.readable(call), self._timeout)

    def waiting_call(self, rank: int) -> bytes:
        """The call in which `rank` waits for this one, or nothing if it does not."""
        with suppress(ConnectionError):
            if self._ready[rank].poll(0):
                return self.peers[rank].recv(calls.CALL_BYTES, socket.MSG_PEEK)
        return b""

    def _has_left(self, rank: int) -> bool:
        try:
            return bool(self._ready[rank].poll(0)) and not self.peers[rank].recv(1, socket.MSG_PEEK)
        except ConnectionError:
            return True

    def close(self) -> None:
        """The other ranks then take this one for lost."""
        _close_sockets(self.peers, self.notices)


_open: WeakSet[HostSockets] = WeakSet()


def _close_in_child() -> None:
    # A data loader's worker that kept the sockets open would hide its rank's death.
    for sockets in _open:
        sockets.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
