"""Small set-up messages between a group's ranks, through Paddle's TCP store.

The store works whatever device or backend each rank chose, and never waits on a device.
"""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from vendor_layers.comm import calls
from vendor_layers.core import settings
from vendor_layers.errors import CollectiveError
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.stores import STORE_ERRORS, global_store

_STORE_HOST = 0
_PRESENT, _ABSENT = 1, 2
_rounds: Counter[tuple[int, str]] = Counter()


class Board:
    """One message from each rank of a group, on one topic."""

    def __init__(self, group: Group, topic: str) -> None:
        self._store = global_store()
        self._prefix = f"vendor_layers/{group.id}/{topic}"
        self._ranks: list[int] = group.ranks
        self._me: int = group.ranks[group.rank]

    @classmethod
    def next_of(cls, group: Group, topic: str) -> Board:
        """A new one, which pairs with the others' when they have made as many on this topic."""
        _rounds[group.id, topic] += 1
        return cls(group, f"{topic}/{_rounds[group.id, topic]}")

    def post(self, message: Any) -> None:
        self._store.set(f"{self._prefix}/{self._me}", json.dumps(message))
        self._store.add(f"{self._prefix}/{self._me}/posted", 1)

    def silent_ranks(self, among: Sequence[int] | None = None) -> list[int]:
        ranks = self._ranks if among is None else among
        return [rank for rank in ranks if not self._store.add(f"{self._prefix}/{rank}/posted", 0)]

    def wait(self, seconds: float) -> list[int]:
        """Wait for every rank to post. Returns those that have not."""
        deadline = time.monotonic() + seconds
        pause = 0.0002
        silent = self.silent_ranks()
        while silent and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, 0.02)
            silent = self.silent_ranks(silent)
        return silent

    def read(self, rank: int) -> Any:
        return json.loads(self._store.get(f"{self._prefix}/{rank}"))


def exchange(group: Group, topic: str, message: Any) -> list[Any]:
    """Every rank's JSON-serialisable `message`, in rank order. `topic` reads as an activity."""
    _rounds[group.id, topic] += 1
    key = f"{topic}/{_rounds[group.id, topic]}"
    seconds = settings.timeout()
    try:
        board = Board(group, key)
        board.post(message)
        if silent := board.wait(seconds):
            raise calls.rank_stalled(silent, topic, seconds)
        messages = [board.read(rank) for rank in group.ranks]
        receipts = Board(group, f"{key}/read")
        receipts.post(None)
        if group.ranks[group.rank] == _STORE_HOST:
            # The store ends with this process, which may be about to raise on what it read.
            receipts.wait(min(seconds, 10))
    except CollectiveError:
        raise
    except STORE_ERRORS as error:
        raise calls.rank_died([_STORE_HOST], topic) from error
    return messages


def roll_call(group: Group, topic: str, seconds: float) -> list[int]:
    """The ranks that do not answer after a failure. Survivors all call this."""
    try:
        board = Board(group, topic)
        board.post(None)
        silent = board.wait(seconds)
    except STORE_ERRORS:
        return [_STORE_HOST]
    if group.ranks[group.rank] == _STORE_HOST:
        time.sleep(seconds)  # keeps the store up while later survivors finish their own count
    return silent


class Quorum:
    """Tells whether all of a group's ranks have come to one place, without waiting long for them.

    Those that do come get the same answer, however late.
    """

    def __init__(self, group: Group, topic: str) -> None:
        _rounds[group.id, topic] += 1
        self._group, self._topic, self._turn = group, topic, 0
        self._prefix = f"vendor_layers/{group.id}/{topic}/{_rounds[group.id, topic]}"

    def is_complete(self, seconds: float) -> bool:
        """A rank may ask once in each turn. The first to reach a verdict posts it for all."""
        store, key, size = global_store(), f"{self._prefix}/{self._turn % 2}", self._group.nranks
        count, deadline, pause = store.add(f"{key}/present", 1), time.monotonic() + seconds, 0.0002
        while not store.add(f"{key}/verdict", 0) and count < size and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, 0.02)
        if store.add(f"{key}/judges", 1) == 1:
            store.add(f"{key}/verdict", _PRESENT if count == size else _ABSENT)
        deadline = time.monotonic() + settings.timeout()
        while not (verdict := store.add(f"{key}/verdict", 0)):
            if time.monotonic() > deadline:
                raise calls.rank_stalled(self._group.ranks, self._topic, settings.timeout())
        return verdict == _PRESENT

    def next_turn(self) -> None:
        """Every rank calls it once it knows that no other will ask in this turn."""
        for name in ("present", "judges", "verdict") if self._group.rank == 0 else ():
            global_store().set(f"{self._prefix}/{self._turn % 2}/{name}", "0")
        self._turn += 1
