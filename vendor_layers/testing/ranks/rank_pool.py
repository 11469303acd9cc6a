"""One launch of ranks that runs cases on request."""

from __future__ import annotations

import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from vendor_layers.launch import started
from vendor_layers.testing.ranks import mailbox

_START_UP_SECONDS = 300.0
_GRACE_SECONDS = 10.0  # for the other ranks to end a case that one has left early


class Replies(NamedTuple):
    """`trouble` says why a rank's reply is missing. `hung` has those that used up the timeout."""

    by_rank: dict[int, Any]
    trouble: str = ""
    hung: tuple[int, ...] = ()


class RankPool:
    """Each rank runs `script` with a folder as its argument, in which it finds the message "plan".

    The script calls `mailbox.greet` and then `mailbox.serve`. The options are those of `started`.
    """

    def __init__(self, script: Path, plan: Any, ranks: int, **options: Any) -> None:
        self._ranks, self._turn = ranks, 0
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ranks-")))
            mailbox.post(self._folder / "plan", plan)
            self._job = stack.enter_context(started([script, self._folder], ranks, **options))
            self.greetings = self._collect(_START_UP_SECONDS)
            self.close = stack.pop_all().close

    def ask(self, request: Any, timeout: float) -> Replies:
        self._turn += 1
        mailbox.post(self._folder / f"{self._turn}.request", [request, timeout])
        return self._collect(timeout)

    def _collect(self, timeout: float) -> Replies:
        replies: dict[int, Any] = {}
        start, left_early = time.monotonic(), None
        deadline = start + timeout
        while True:
            is_whole = self._job.is_whole()
            for rank in set(range(self._ranks)) - set(replies):
                if message := mailbox.read(self._folder / f"{self._turn}.{rank}"):
                    replies[rank], ran_to_the_end = message
                    if not ran_to_the_end and time.monotonic() + _GRACE_SECONDS < deadline:
                        deadline, left_early = time.monotonic() + _GRACE_SECONDS, rank
            replies = dict(sorted(replies.items()))
            silent = sorted(set(range(self._ranks)) - set(replies))
            if not silent:
                return Replies(replies)
            if not is_whole:
                failure = self._job.watch(1.0, 1.0).failure
                return Replies(replies, f"The job ended: {failure or 'a rank exited'}")
            if time.monotonic() > deadline:
                text = f"Rank(s) {silent} were still in this test"
                if left_early is not None:
                    late = f"{_GRACE_SECONDS:g} s after rank {left_early} failed or skipped it"
                    return Replies(replies, f"{text} {late}.")
                files = [self._folder / f"{rank}.stack" for rank in silent]
                stacks = "".join(f"\n{file.read_text()}" for file in files if file.exists())
                return Replies(replies, f"{text} {timeout:g} s.{stacks}", tuple(silent))
            mailbox.pause(start)
