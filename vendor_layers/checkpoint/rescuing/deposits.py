"""What a rank leaves with other ranks at each step, and who keeps it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from vendor_layers.comm.peers import Peers

Values = dict[str, str]  # JSON texts, so that they can be compared
EXTRA, OPTIMIZER, SCALER = "extra", "the learning rate", "the loss scale"
STREAM, TENSOR = "the random stream ", "the tensor "  # and then its name


class Holding(NamedTuple):
    """A part of a tensor, or the optimizer's state for it. Replicas have equal holdings.

    Attributes:
        run: The shard's number, and the start and end of the part.
        tag: It differs between ranks whose values do.
        is_needed: False if the part is empty.
    """

    section: str
    name: str
    stage: int
    run: tuple[int, ...]
    tag: str
    is_needed: bool


class Deposit(NamedTuple):
    """A rank's own state at one step.

    Attributes:
        before: Its values just before the update.
        changes: Those that were different after it, or None if it has not said.
    """

    step: int
    place: dict[str, int]
    holdings: Sequence[Holding]
    before: Values
    changes: Values | None = None

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> Deposit:
        found = cls(*data)
        holdings = [Holding(*h)._replace(run=tuple(h[3])) for h in found.holdings]
        return found._replace(holdings=holdings)


def keepers(rank: int, hosts: Sequence[str]) -> set[int]:
    """Itself and a few others, which are unlikely all to die with it. One is on another host."""
    size = len(hosts)
    ring = [(rank + distance) % size for distance in range(size)]
    elsewhere = [other for other in ring if hosts[other] != hosts[rank]] or [rank]
    place_on_host = hosts[:rank].count(hosts[rank])  # so that no rank keeps a whole host's
    far = elsewhere[place_on_host % len(elsewhere)]
    return {rank, ring[1 % size], ring[-1], ring[size // 2], far}


class Depot:
    """It keeps two steps, since some ranks may have gone on to the next."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self._keepers = peers, keepers(peers.rank, peers.hosts)

    def leave(self, deposit: Deposit) -> None:
        self._peers.post(self._keepers, f"before/{self._peers.rank}/{deposit.step % 2}", deposit)

    def amend(self, step: int, changes: Values) -> None:
        self._peers.post(self._keepers, f"after/{self._peers.rank}/{step % 2}", [step, changes])

    def find(self, rank: int, step: int) -> Deposit | None:
        """Among those that this rank keeps."""
        before, after = (self._peers.read(f"{k}/{rank}/{step % 2}") for k in ("before", "after"))
        if before is None or before[0] != step:
            return None
        changes = after[1] if after and after[0] == step else None
        return Deposit.from_json(before)._replace(changes=changes)
