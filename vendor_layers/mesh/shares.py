"""When the ranks of an accelerator's group must ask each other for their lengths.

A rank knows only its own length, so all must decide from what all have seen. While splits are even,
a rank asks only if its length is new. After an uneven one they all ask at every gather, until that
batch must be over.
"""

from __future__ import annotations

from dataclasses import dataclass, field

# More than one, since a model may scatter several inputs before it gathers the first.
_EVEN_BATCHES = 3


@dataclass
class Shares:
    """What a group has seen of one kind of split.

    Attributes:
        latest: The length of the latest even split.
        always_ask: Set for good when the lengths may change unseen, as when a user cuts by hand.
        has_idle_ranks: Whether a recent split has left a rank nothing.
    """

    latest: int | None = None
    always_ask: bool = False
    has_idle_ranks: bool = False
    _uneven: set[tuple[int, ...]] = field(default_factory=set)
    _even_batches: int = 0
    _asked: bool = False

    def must_ask(self, mine: int) -> bool:
        return self.always_ask or bool(self._uneven) or mine != self.latest

    def note_split(self, sizes: tuple[int, ...], begins_batch: bool = False) -> None:
        """Of a tensor whose whole length every rank knows."""
        if min(sizes) != max(sizes):
            self._uneven.add(sizes)
            self._even_batches = 0
            self.has_idle_ranks |= 0 in sizes
            return
        self.latest = sizes[0]
        if begins_batch and self._asked:
            self._asked = False
            self._even_batches += 1
            if self._even_batches >= _EVEN_BATCHES and not self.always_ask:
                self._uneven.clear()
                self.has_idle_ranks = False

    def note_answer(self, sizes: tuple[int, ...]) -> None:
        self._asked = True
        self.always_ask |= min(sizes) != max(sizes) and sizes not in self._uneven
        self.note_split(sizes)
