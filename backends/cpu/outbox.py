"""Transfers between the ranks of one host that never wait for their receiver.

The sender copies its bytes into an anonymous file of its own, and tells the receiver where they
are. The receiver copies them out when it needs them, and answers with a receipt, which frees the
place. No thread is needed, and what was sent outlives its sender.
"""

from __future__ import annotations

import math
import os
import select
import socket
import struct
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from vendor_layers import toolkit
from vendor_layers.backends.cpu.connections import Connections
from vendor_layers.errors import CollectiveError

TENSOR, NOTE, _RECEIPT = range(3)  # each kind has a queue of its own
_FORMAT = struct.Struct(f"{toolkit.CALL_BYTES}sqqq")
_ALIGNMENT = 64
_POLL_SECONDS = 0.2


class Notice(NamedTuple):
    call: bytes
    kind: int
    offset: int
    size: int


class Outbox:
    """One rank's file, and the notices that have come from the other ranks of its group."""

    def __init__(self, connections: Connections, ranks: list[int]) -> None:
        self._sockets, self._ranks, self._timeout = connections.notices, ranks, toolkit.timeout()
        self._waiting_call = connections.waiting_call
        self._file: int | None = None
        self._has_my_file: set[int] = set()
        self._their_files: dict[int, int] = {}
        self._taken: dict[int, tuple[int, int]] = {}  # by offset: the size, and the receiver
        self._unread: defaultdict[tuple[int, int], deque[Notice]] = defaultdict(deque)
        self._receipts: defaultdict[int, deque[Notice]] = defaultdict(deque)  # yet to be sent
        self._gone: set[int] = set()

    def send(self, peer: int, kind: int, call: bytes, data: memoryview) -> None:
        for receiver in {receiver for _, receiver in self._taken.values()}:
            self._listen(receiver)
        notice = Notice(call, kind, self._reserve(len(data), peer), len(data))
        try:
            if self._file is None:
                self._file = os.memfd_create("vendor_layers")
            _copy(os.pwritev, self._file, data, notice.offset)
        except OSError as error:
            raise CollectiveError(
                f"There is no room for the {len(data)} bytes of {toolkit.readable(call)}: "
                f"{error.strerror}. Free some memory, or send smaller tensors."
            ) from error
        # The socket is full only if the peer is hundreds of transfers behind.
        for _ in self._attempts(peer, call, select.POLLIN | select.POLLOUT):
            if self._tell(peer, notice):
                return
            self._listen(peer)

    def next_notice(self, peer: int, kind: int, call: bytes) -> Notice:
        """It waits for one. `call` is for errors."""
        unread = self._unread[peer, kind]
        for _ in self._attempts(peer, call, select.POLLIN):
            if not unread:
                theirs = self._waiting_call(peer)  # first, so that all it sent before is heard
                self._listen(peer)
            if unread:
                break
            if theirs:
                raise CollectiveError(
                    f"This rank waits for {toolkit.readable(call)}, but rank {self._ranks[peer]} "
                    f"has gone on to {toolkit.readable(theirs)} without it. All the stages of a "
                    "pipeline must run the same schedule, with as many micro-batches."
                )
        return unread.popleft()

    def fetch(self, peer: int, notice: Notice, out: memoryview) -> None:
        if notice.size:
            _copy(os.preadv, self._their_files[peer], out, notice.offset)
            receipts = self._receipts[peer]
            receipts.append(notice._replace(kind=_RECEIPT))
            while receipts and self._tell(peer, receipts[0]):
                receipts.popleft()

    def close(self) -> None:
        files = [self._file, *self._their_files.values()]
        self._file, self._their_files = None, {}
        for file in files:
            if file is not None:
                os.close(file)

    def _reserve(self, size: int, peer: int) -> int:
        """The first gap that is large enough, so the file grows only with what is under way."""
        offset = 0
        for start, (length, _) in sorted(self._taken.items()):
            if start - offset >= size:
                break
            offset = start + math.ceil(length / _ALIGNMENT) * _ALIGNMENT
        if size:
            self._taken[offset] = size, peer
        return offset

    def _tell(self, peer: int, notice: Notice) -> bool:
        """False if the socket is full, or the peer has gone."""
        message, connection = _FORMAT.pack(*notice), self._sockets[peer]
        try:
            if self._file is None or peer in self._has_my_file:
                connection.send(message, socket.MSG_NOSIGNAL)
            else:
                socket.send_fds(connection, [message], [self._file], socket.MSG_NOSIGNAL)
                self._has_my_file.add(peer)
        except (BlockingIOError, ConnectionError):
            return False
        return True

    def _listen(self, peer: int) -> None:
        """Take in all that has come from `peer`."""
        while peer not in self._gone:
            try:
                message, files, _, _ = socket.recv_fds(self._sockets[peer], _FORMAT.size, 1)
            except BlockingIOError:
                return
            except ConnectionError:
                message, files = b"", []
            if files:
                os.set_inheritable(files[0], False)
                self._their_files[peer] = files[0]
            if not message:
                self._gone.add(peer)
            elif (notice := Notice(*_FORMAT.unpack(message))).kind == _RECEIPT:
                del self._taken[notice.offset]
            else:
                self._unread[peer, notice.kind].append(notice)

    def _attempts(self, peer: int, call: bytes, events: int) -> Iterator[None]:
        """One at once, and then one whenever the socket is ready or a while has passed.

        It ends only by raising.
        """
        yield
        start, poll = time.monotonic(), select.poll()
        poll.register(self._sockets[peer], events)
        while peer not in self._gone:
            if (waited := time.monotonic() - start) > self._timeout:
                raise toolkit.rank_stalled(
                    [self._ranks[peer]], toolkit.readable(call), self._timeout
                )
            spins = waited < Connections.spin_seconds
            if poll.poll(0 if spins else 1000 * min(_POLL_SECONDS, self._timeout)) or not spins:
                yield
            else:
                os.sched_yield()
        raise toolkit.rank_died([self._ranks[peer]], toolkit.readable(call))


def _copy(move: Callable[..., int], file: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):  # one call moves 2 GB at most
        done += move(file, [data[done:]], offset + done)
