"""Messages between the ranks that go on when any of them has died, rank 0 included.

As with mailboxes, each rank hosts one of Paddle's stores, and the others post to it. But all the
connections are made at the start, and they are not those that a stuck collective may be holding.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Collection
from typing import Any

from vendor_layers.comm import calls, mailboxes
from vendor_layers.comm.mailboxes import LAST_MESSAGE_SECONDS, PROBE_SECONDS, polls
from vendor_layers.paddle_internals import stores
from vendor_layers.paddle_internals.groups import all_ranks


class Peers:
    """All ranks make it together. Any thread may use it, and no call waits for a dead rank.

    Attributes:
        hosts: Each rank's address, without the port.
    """

    def __init__(self, doing: str) -> None:
        everyone = all_ranks()
        self.rank: int = everyone.rank
        self.size: int = everyone.nranks
        self._stores = {self.rank: stores.host_store()}
        self._gone_since: dict[int, float] = {}
        addresses = [self._stores[self.rank].address]
        if self.size > 1:
            addresses = mailboxes.exchange(everyone, "peers", addresses[0], doing)
        self.hosts = [address.rpartition(":")[0] for address in addresses]
        for rank in self._others(range(self.size)):
            try:
                self._stores[rank] = stores.join_store(addresses[rank])
            except stores.STORE_ERRORS as error:
                raise calls.rank_died([rank], doing) from error

    def close(self) -> None:
        """To the others, this rank has then gone."""
        self._stores = {}

    def _others(self, ranks: Collection[int]) -> list[int]:
        return [rank for rank in ranks if rank != self.rank]

    def _set(self, rank: int, key: str, text: str) -> None:
        if rank not in self._gone_since and (store := self._stores.get(rank)):
            try:
                store.set(key, text)
            except stores.STORE_ERRORS:
                self._gone_since.setdefault(rank, time.monotonic())

    def set_count(self, ranks: Collection[int], topic: str, count: int = 1) -> None:
        for rank in ranks:
            self._set(rank, f"{topic}/count", str(count))

    def count(self, topic: str) -> int:
        """The last that was set on this rank, or 0."""
        return self._stores[self.rank].add(f"{topic}/count", 0)

    def post(self, ranks: Collection[int], topic: str, message: Any) -> None:
        """It replaces an earlier message on that topic."""
        text = json.dumps(message)
        for rank in ranks:
            self._set(rank, topic, text)
            self.set_count([rank], topic)

    def read(self, topic: str) -> Any:
        """What was last posted to this rank, or None."""
        return json.loads(self._stores[self.rank].get(topic)) if self.count(topic) else None

    def has_gone(self, rank: int) -> bool:
        """Whether its process has ended, and all that it posted has come. Ask until it is true."""
        self._set(rank, "probe", "")
        now = time.monotonic()
        return now - self._gone_since.get(rank, now) > LAST_MESSAGE_SECONDS

    def barrier(self, turn: int, seconds: float, gives_up: Callable[[], bool]) -> bool:
        """Whether all ranks have come to it. If one is told so, they have, whatever others hear.

        Each rank tells only one other in each of log2(size) rounds.
        """
        for level in range((self.size - 1).bit_length()):
            self.set_count([(self.rank + 2**level) % self.size], f"barrier/{level}", turn)
            for _ in polls(seconds):
                if self.count(f"barrier/{level}") >= turn:
                    break
                if gives_up():
                    return False
            else:
                return False
        return True

    def gather(
        self,
        ranks: Collection[int],
        topic: str,
        message: Any,
        seconds: float,
        gives_up: Callable[[], bool] = bool,
    ) -> dict[int, Any]:
        """The messages of those of `ranks` that are alive and answer in time. Use a topic once."""
        self.post(ranks, f"{topic}/{self.rank}", message)
        awaited, probed = set(ranks), 0.0
        for waited in polls(seconds):
            awaited = {rank for rank in awaited if not self.count(f"{topic}/{rank}")}
            if waited > probed + PROBE_SECONDS:
                probed = waited
                awaited -= {rank for rank in self._others(awaited) if self.has_gone(rank)}
            if not awaited or gives_up():
                break
        heard = [rank for rank in sorted(ranks) if self.count(f"{topic}/{rank}")]
        return {rank: self.read(f"{topic}/{rank}") for rank in heard}


class Regroup(Exception):
    """A survivor has died or failed, so the others must begin their work again."""


class Survivors:
    """The ranks that still answer. They work in rounds, in each of which all tell all.

    A rank that dies while it posts is heard by only some. Those go on, meet the others' fresh start
    in the next round, and then all begin again together.

    Attributes:
        fault: Why a step of this rank's has failed, if one has. It should then only take part.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers, self._round = peers, 0
        self.ranks, self.fault = list(range(peers.size)), ""

    def together(self, activity: str, step: Callable[[], Any], seconds: float) -> dict[int, Any]:
        """Each survivor's result of `step`, as JSON data. Raises `Regroup`."""
        self._round += 1
        try:
            message = [activity, self.ranks, step()]
        except Exception as error:  # another survivor may be able to do it
            self.fault, message = str(error) or repr(error), [None, self.ranks, None]
        heard = self._peers.gather(self.ranks, f"round/{self._round}", message, seconds)
        expected, self.ranks = self.ranks, list(heard)
        if self.ranks != expected or any(m[:2] != [activity, expected] for m in heard.values()):
            raise Regroup
        return {rank: result for rank, (_, _, result) in heard.items()}
