"""A vote on whether every rank has come, counted in the job's store."""

from __future__ import annotations

from vendor_layers.comm import calls
from vendor_layers.comm.mailboxes import mailbox, polls
from vendor_layers.core import settings
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.stores import global_store

_PRESENT, _ABSENT = 1, 2


class Quorum:
    """Tells whether all of a group's ranks have come to one place, without waiting long for them.

    Those that do come get the same answer, however late.
    """

    def __init__(self, group: Group, topic: str) -> None:
        self._group, self._topic, self._turn = group, topic, 0
        self._prefix = f"vendor_layers/{group.id}/{mailbox().numbered(group, topic)}"

    def is_complete(self, seconds: float) -> bool:
        """A rank may ask once in each turn. The first to reach a verdict posts it for all."""
        store, key = global_store(), f"{self._prefix}/{self._turn % 2}"
        is_last = store.add(f"{key}/present", 1) == self._group.nranks
        for _ in polls(seconds):
            if is_last or store.add(f"{key}/verdict", 0):
                break
        if store.add(f"{key}/judges", 1) == 1:
            store.add(f"{key}/verdict", _PRESENT if is_last else _ABSENT)
        for _ in polls(settings.timeout()):
            if verdict := store.add(f"{key}/verdict", 0):
                return verdict == _PRESENT
        raise calls.rank_stalled(self._group.ranks, self._topic, settings.timeout())

    def next_turn(self) -> None:
        """Every rank calls it once it knows that no other will ask in this turn."""
        for name in ("present", "judges", "verdict") if self._group.rank == 0 else ():
            global_store().set(f"{self._prefix}/{self._turn % 2}/{name}", "0")
        self._turn += 1
