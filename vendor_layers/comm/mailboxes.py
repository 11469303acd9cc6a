"""Small JSON messages from host to host, which work on any backend and never wait for a device.

Each rank hosts one of Paddle's TCP stores, and the others post to it. So a message outlives its
sender, and a broken connection means that a rank has gone. The job's store has the addresses.
"""

from __future__ import annotations

import functools
import hashlib
import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paddle

from vendor_layers.comm import calls
from vendor_layers.core import settings
from vendor_layers.errors import CollectiveError
from vendor_layers.paddle_internals import stores
from vendor_layers.paddle_internals.groups import FIRST_PAIR_ID, Group, Library

_BUSY_SECONDS, _LONGEST_PAUSE = 0.002, 0.005
PROBE_SECONDS = 0.05  # between checks that a silent rank is still there
LAST_MESSAGE_SECONDS = 0.5  # for what a rank posted just before it ended
_RECEIPT_SECONDS = 10
_OTHER_FILES = 512
_TURNS = 128  # that a stamp tells apart. With a digest of 7 bytes, it fills a store's int64


def polls(seconds: float) -> Iterator[float]:
    """The time waited so far, until `seconds` have passed. Only a long wait sleeps."""
    start = time.monotonic()
    yield 0
    while (waited := time.monotonic() - start) < seconds:
        if waited > _BUSY_SECONDS:
            time.sleep(min(waited / 10, _LONGEST_PAUSE))
        yield waited


def allow_connections(ranks: int) -> None:
    """Each pair of ranks may connect both ways, which in a large job passes the usual limit."""
    import resource  # Windows has none, and runs no job of several ranks

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OTHER_FILES + 8 * ranks
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


class Mailbox:
    """This rank's store and its connections. Like Paddle's groups, they last as the process does.

    Attributes:
        turns: By topic and by rank, how many messages this rank has exchanged with that one.
    """

    def __init__(self) -> None:
        self.rank: int = paddle.distributed.get_rank()
        allow_connections(paddle.distributed.get_world_size())
        self.store = stores.host_store()
        self.turns: Counter[tuple[str, int]] = Counter()
        self._peers: dict[int, stores.Store] = {}
        self._gloo_pairs: dict[tuple[int, int], Library] = {}
        self._last_pair_id = FIRST_PAIR_ID
        stores.global_store().set(f"vendor_layers/mailbox/{self.rank}", self.store.address)
        stores.global_store().add(f"vendor_layers/mailbox/{self.rank}/ready", 1)

    def peer(self, rank: int) -> stores.Store | None:
        """Another rank's store, or None if it has not opened one yet."""
        if rank not in self._peers:
            shared, key = stores.global_store(), f"vendor_layers/mailbox/{rank}"
            try:
                address = shared.get(key) if shared.add(f"{key}/ready", 0) else None
            except stores.STORE_ERRORS as error:
                raise calls.rank_died([0], f"the first message to rank {rank}") from error
            if address is None:
                return None
            self._peers[rank] = stores.join_store(address)
        return self._peers[rank]

    def numbered(self, group: Group, topic: str) -> str:
        """A new topic, which is the other ranks' too once they have asked for as many."""
        self.turns[key := (f"{group.id}/{topic}", self.rank)] += 1
        return f"{topic}/{self.turns[key]}"

    def gloo_pair(self, group: Group, peer: int) -> Library:
        """A gloo group of this rank and `peer`, the lower first. The two call this together."""
        if (group.id, peer) not in self._gloo_pairs:
            own = stores.host_store() if group.rank < peer else None
            offer, pair = [own and own.address, self._last_pair_id + 1], sorted([group.rank, peer])
            offers = exchange_among(group, pair, "", offer, "the set-up of a transfer")
            pair_id = max(number for _, number in offers)  # equal on both, and new to each
            self._last_pair_id = max(self._last_pair_id, pair_id)
            store = own or stores.join_store(offers[0][0])
            self._gloo_pairs[group.id, peer] = Library.gloo_pair(store, int(own is None), pair_id)
        return self._gloo_pairs[group.id, peer]


@functools.cache
def mailbox() -> Mailbox:
    """This process's one. From the first call on, the other ranks can tell if it dies."""
    return Mailbox()


class Board:
    """One message from each rank of a group, on one topic. Only `wait` waits for the others.

    A message is followed by a stamp, which holds its turn and its digest. Posting needs no reply,
    so hearing a message that equals this rank's own takes one request, to this rank's own store.

    Args:
        turns: The other ranks that take part, each with the number of this message to it. By
            default all take part, and the topic is used once.
    """

    def __init__(self, group: Group, topic: str, turns: Mapping[int, int] | None = None) -> None:
        self._mailbox, self._prefix = mailbox(), f"{group.id}/{topic}"
        self._me = self._mailbox.rank
        self._turns = {r: 1 for r in group.ranks if r != self._me} if turns is None else turns
        self._heard: dict[int, str] = {}
        self._digest: int | None = None
        self._unposted: list[int] = []
        self._gone_since: dict[int, float] = {}

    @classmethod
    def next_of(cls, group: Group, topic: str) -> Board:
        """A new one, which pairs with the others' when they have made as many on this topic."""
        return cls(group, mailbox().numbered(group, topic))

    def post(self, message: Any) -> None:
        """A rank that has no mailbox yet gets it during a later `silent_ranks` or `wait`."""
        self._heard[self._me] = text = json.dumps(message)
        self._digest = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")
        self._unposted = [rank for rank in self._turns if not self._send(rank, text)]

    def silent_ranks(self, among: Sequence[int] | None = None) -> list[int]:
        """The other ranks whose message has not come."""
        self._unposted = [r for r in self._unposted if not self._send(r, self._heard[self._me])]
        return [rank for rank in (self._turns if among is None else among) if not self._has(rank)]

    def wait(self, seconds: float, doing: str | None = None) -> list[int]:
        """The ranks still silent after `seconds`. Given `doing`, it raises if one has ended."""
        probed = 0.0
        for waited in polls(seconds):
            if not (silent := self.silent_ranks()) and not self._unposted:
                break
            if doing is not None and waited > probed + PROBE_SECONDS:
                probed, long_ago = waited, time.monotonic() - LAST_MESSAGE_SECONDS
                for rank in set(silent).difference(self._unposted, self._gone_since):
                    self._send(rank, None)
                if lost := [r for r in silent if self._gone_since.get(r, long_ago) < long_ago]:
                    raise calls.rank_died(lost, doing)
        return silent

    def read(self, rank: int) -> Any:
        """The message of a rank that is no longer silent."""
        return json.loads(self._heard[rank])

    def _slot(self, sender: int, turn: int) -> str:
        return f"{self._prefix}/{sender}/{turn % 2}"  # a rank is never more than one turn ahead

    def _send(self, rank: int, text: str | None) -> bool:
        """False if it must be tried again. Without a text, it only tests the connection."""
        assert self._digest is not None
        slot = self._slot(self._me, turn := self._turns[rank])
        try:
            if (peer := self._mailbox.peer(rank)) is None:
                return False
            if text is not None:
                peer.set(slot, text)
            peer.set(f"{slot}/stamp", str(self._digest * _TURNS + turn % _TURNS))
        except CollectiveError:
            raise
        except stores.STORE_ERRORS:
            self._gone_since[rank] = time.monotonic()
        return True

    def _has(self, rank: int) -> bool:
        if rank not in self._heard:
            store, slot = self._mailbox.store, self._slot(rank, turn := self._turns[rank])
            digest, their_turn = divmod(store.add(f"{slot}/stamp", 0), _TURNS)
            if digest and their_turn == turn % _TURNS:
                is_like_mine = digest == self._digest
                self._heard[rank] = self._heard[self._me] if is_like_mine else store.get(slot)
        return rank in self._heard


def exchange_among(
    group: Group, members: Sequence[int], topic: str, message: Any, doing: str
) -> list[Any]:
    """The message of each of `members`, which are ranks within the group and include this one.

    One thread at a time may use a group's topic. `doing` names the activity in errors.
    """
    own, channel, seconds = mailbox(), f"{group.id}/{topic}", settings.timeout()
    ranks, turns = [group.ranks[member] for member in members], {}
    for rank in ranks:
        if rank != own.rank:
            own.turns[channel, rank] = turns[rank] = own.turns[channel, rank] + 1
    board = Board(group, topic, turns)
    board.post(message)
    if silent := board.wait(seconds, doing):
        raise calls.rank_stalled(silent, doing, seconds)
    return [board.read(rank) for rank in ranks]


def exchange(group: Group, topic: str, message: Any, doing: str | None = None) -> list[Any]:
    """Every rank's JSON-serialisable `message`, in rank order.

    Errors name the activity as `doing`, or else as `topic`.
    """
    messages = exchange_among(group, range(group.nranks), topic, message, doing or topic)
    if 0 in group.ranks:
        # The addresses end with rank 0, which may be about to raise on what it has read.
        receipts = Board(group, f"{topic}/read", {0: 1} if mailbox().rank else None)
        receipts.post(None)
        if mailbox().rank == 0:
            receipts.wait(min(settings.timeout(), _RECEIPT_SECONDS))
    return messages


def meet(
    group: Group, members: Sequence[int], call: bytes, values: Sequence[int]
) -> Sequence[Sequence[int]]:
    """Raise unless all of `members` make this call, and return each one's `values`."""
    shared: list[Sequence[int]] = []

    def compare(mine: bytes) -> list[bytes]:
        heard = exchange_among(group, members, "", [mine.hex(), values], calls.readable(call))
        theirs, shared[:] = zip(*heard, strict=True)
        return list(map(bytes.fromhex, theirs))

    calls.agree([group.ranks[member] for member in members], call, compare)
    return shared
