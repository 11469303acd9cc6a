"""How each rank ended, and which of the failures caused the others."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_QUOTED_LINES = 30
_DYING_SECONDS = 1.0
# How we, gloo, Paddle's store and the emulator say that a peer has gone or failed.
_LOST_A_PEER = re.compile(
    r"Lost rank|On rank \d+: |exited or failed"
    r"|Connection (closed|reset) by (remote )?peer|TCP \w+ error"
)


class Ending(NamedTuple):
    """`code` is an exit status, or minus a signal. `error` is what the script raised."""

    when: float
    code: int
    error: str = ""

    @property
    def status(self) -> int:
        return self.code if self.code >= 0 else 128 - self.code

    def __str__(self) -> str:
        if self.code >= 0:
            return f"status {self.code}"
        hint = ", as when memory runs out" if self.code == -signal.SIGKILL else ""
        name = next((known.name for known in signal.Signals if known == -self.code), "a signal")
        return f"{name} (status {self.status}){hint}"


def failures(endings: Mapping[int, Ending]) -> list[int]:
    """The ranks that failed, the cause first.

    The times alone would mislead: a killed rank's sockets close long before its memory is freed.
    """

    any_killed = any(ending.code == -signal.SIGKILL for ending in endings.values())

    def precedence(rank: int) -> tuple[bool, float]:
        when, code, error = endings[rank]
        if code == -signal.SIGKILL:
            return False, when - _DYING_SECONDS
        # A library that loses a peer may abort without a word.
        return bool(_LOST_A_PEER.search(error)) or (any_killed and code < 0), when

    return sorted((rank for rank, ending in endings.items() if ending.code), key=precedence)


def account(endings: Mapping[int, Ending], errors: Sequence[str]) -> str:
    """`errors` is what each rank wrote to its standard error."""
    first, *others = failures(endings)
    text = f"rank {first} failed first, with {endings[first]}."
    if len(errors) > 1 and (lines := errors[first].splitlines()):
        text += " Its last lines:\n" + last_lines(lines)
    for rank in others:
        said = endings[rank].error.strip().partition("\n")[0]
        text += f"\nThen rank {rank} ended with {endings[rank]}" + (f": {said}" if said else ".")
    return text


def last_lines(lines: Sequence[str]) -> str:
    return "\n".join(lines[-_QUOTED_LINES:])
