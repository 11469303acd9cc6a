"""One launch of ranks that runs cases on request."""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from vendor_layers.launch import started
from vendor_layers.testing.emulator.variables import emulation_of
from vendor_layers.testing.ranks import mailbox
from vendor_layers.testing.ranks.mark import Launch, RankCase

_START_UP_SECONDS = 300.0
_GRACE_SECONDS = 10.0  # for the other ranks to end a case that one has failed or skipped
_PRECEDENCE = ("failed", "passed", "skipped")
Report = dict[str, Any]


class RankPool:
    """`in_step` turns False once the ranks may be in different collectives."""

    def __init__(self, launch: Launch, config: pytest.Config, files: Sequence[Path]) -> None:
        self.launch, self.in_step, self._turn = launch, True, 0
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ranks-")))
            invocation = config.invocation_params
            plan = {"arguments": invocation.args, "folder": invocation.dir, "files": files}
            mailbox.post(self._folder / "plan", plan | {"path": sys.path})
            job = started(
                [Path(__file__).with_name("worker.py"), self._folder],
                launch.ranks,
                devices=launch.devices,
                emulation=emulation_of(launch.emulate),
                retrofit=launch.retrofit,
                variables=launch.env() if callable(launch.env) else launch.env,
            )
            self._job = stack.enter_context(job)
            self.close = stack.pop_all().close

    def run(self, test: str, case: RankCase, following: str | None) -> Report:
        """The report of the rank that has most to say, with every failure in it."""
        self.in_step = False
        if self._turn == 0 and (trouble := self._collect(_START_UP_SECONDS)[1]):
            return {"outcome": "failed", "longrepr": trouble, "sections": []}
        self._turn += 1
        request = {"test": test, "following": following, "timeout": case.timeout}
        mailbox.post(self._folder / f"{self._turn}.request", request)
        reports, trouble = self._collect(case.timeout)
        failures = {rank: r["longrepr"] for rank, r in reports.items() if r["outcome"] == "failed"}
        everywhere = len(reports) == self.launch.ranks
        self.in_step = everywhere and not failures
        texts = [f"On rank {rank}:\n{text}" for rank, text in _distinct(failures).items()]
        if texts or not everywhere:
            sections = [section for report in reports.values() for section in report["sections"]]
            longrepr = "\n\n".join(filter(None, [*texts, trouble]))
            return {"outcome": "failed", "longrepr": longrepr, "sections": sections}
        return min(reports.values(), key=lambda report: _PRECEDENCE.index(report["outcome"]))

    def _collect(self, timeout: float) -> tuple[dict[int, Report], str]:
        reports: dict[int, Report] = {}
        deadline, waited = time.monotonic() + timeout, f"{timeout:g} s"
        while True:
            is_whole = self._job.is_whole()
            for rank in set(range(self.launch.ranks)) - set(reports):
                if report := mailbox.read(self._folder / f"{self._turn}.{rank}"):
                    reports[rank] = report
                    grace_ends = time.monotonic() + _GRACE_SECONDS
                    if report["outcome"] != "passed" and grace_ends < deadline:
                        deadline = grace_ends
                        waited = f"{_GRACE_SECONDS:g} s after rank {rank} {report['outcome']} it"
            silent = sorted(set(range(self.launch.ranks)) - set(reports))
            if not silent:
                return reports, ""
            if not is_whole:
                outcome = self._job.watch(1.0, 1.0)
                return reports, f"The job ended: {outcome.failure or 'a rank exited'}"
            if time.monotonic() > deadline:
                lines = [f"Rank(s) {silent} were still in this test {waited}."]
                stacks = [self._folder / f"{self._turn}.{rank}.stack" for rank in silent]
                lines += [stack.read_text() for stack in stacks if stack.exists()]
                return reports, "\n".join(filter(None, lines))
            time.sleep(mailbox.POLL_SECONDS)


def _distinct(failures: dict[int, str]) -> dict[str, str]:
    by_text: dict[str, list[int]] = {}
    for rank, text in failures.items():
        by_text.setdefault(text, []).append(rank)
    return {", ".join(map(str, sorted(ranks))): text for text, ranks in by_text.items()}
