"""Launches the ranks for a list of cases, and merges what they report into verdicts."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vendor_layers.core import settings
from vendor_layers.errors import BackendError
from vendor_layers.testing.emulator.variables import emulation_of
from vendor_layers.testing.kit.cases import AXES, USUAL, Case
from vendor_layers.testing.ranks.rank_pool import RankPool, Replies

PASSED, FELL_BACK, FAILED, SKIPPED = "passed", "fell back", "failed", "skipped"
_MOST_LAUNCHES = 3  # a backend that keeps killing its ranks has shown enough by then
# They change what is tested, so the command that repeats a case includes them.
_VARIABLES: tuple[str, ...] = ("FLAGS_NPU_MC2", "FLAGS_NPU_MC2_Recompute", "VENDOR_LAYERS_NPU_CHIP")
_VARIABLES += ("VENDOR_LAYERS_EMULATED_CHIP", "VENDOR_LAYERS_DEVICE", "VENDOR_LAYERS_STRICT")


@dataclass(frozen=True)
class Setup:
    ranks: int
    tensor: int
    timeout: float
    backend: str | None = None
    emulate: str | None = None
    devices: Sequence[int] | None = None
    seed: int = 0
    effort: str = USUAL

    def command(self, case: Case) -> str:
        words = [f"{name}={value}" for name in _VARIABLES if (value := settings.text(name))]
        words += ["vendor-layers", "conform", "--ranks", str(self.ranks)]
        optional = {
            "--tensor": self.tensor != self.ranks and str(self.tensor),
            "--backend": self.backend,
            "--emulate": self.emulate,
            "--devices": self.devices and ",".join(map(str, self.devices)),
            "--seed": self.seed,
        }
        words += [word for flag, value in optional.items() if value for word in (flag, str(value))]
        return shlex.join(
            [*words, *[f"--{self.effort}"] * (self.effort != USUAL), "--only", str(case)]
        )


@dataclass
class CaseVerdict:
    """One case, over all the ranks.

    Attributes:
        call: The smallest call that was seen to fail.
        calls: How often the backend's own code ran, by operation or layer.
        sizes: The largest of each axis at which the backend took a call.
    """

    status: str
    reasons: list[str] = field(default_factory=list)
    error: float | None = None
    ran: list[str] = field(default_factory=list)
    call: str | None = None
    calls: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)


def merge(results: Sequence[dict[str, Any]], groups: Sequence[int]) -> CaseVerdict:
    """`groups` gives the first rank of each rank's tensor group."""
    if all("skipped" in result for result in results):
        return CaseVerdict(SKIPPED, [results[0]["skipped"]])
    # Ranks that share the calls out may each find one that fails.
    call = min(filter(None, (result.get("call") for result in results)), key=len, default=None)
    problems: dict[str, list[int]] = {}
    for rank, result in enumerate(results):
        found = list(result.get("problems", ["it skipped what the other ranks ran"]))
        if result.get("call") not in (None, call):
            found = [f"{problem}, in {result['call']}" for problem in found[:1]]
        first = results[groups[rank]].get("digests", {})
        found += [
            f"the {what} differs from that of rank {groups[rank]}"
            for what, digest in result.get("digests", {}).items()
            if first.get(what, digest) != digest
        ]
        for problem in found:
            problems.setdefault(problem, []).append(rank)
    error = max((result["error"] for result in results if "error" in result), default=None)
    ran = sorted({operation for result in results for operation in result.get("ran", ())})
    calls, sizes = Counter[str](), Counter[str]()
    for result in results:
        calls += Counter(result.get("calls"))
        sizes |= Counter(result.get("sizes"))
    if problems:
        reasons = [f"rank {','.join(map(str, on))}: {problem}" for problem, on in problems.items()]
        return CaseVerdict(FAILED, reasons, error, ran, call, calls, sizes)
    fallbacks = sorted({reason for result in results for reason in result["fallbacks"]})
    return CaseVerdict(
        FELL_BACK if fallbacks else PASSED, fallbacks, error, ran, None, calls, sizes
    )


class Session:
    """One run of the kit. `report` is rank 0's `explain()`, with what its backend claims."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.report: dict[str, Any] = {}
        self.verdicts: dict[Case, CaseVerdict] = {}

    def run(self, cases: Sequence[Case]) -> None:
        """After a hang or a crash, new ranks go on from the next case."""
        for _ in range(_MOST_LAUNCHES):
            if remaining := [case for case in cases if case not in self.verdicts]:
                self._launch(remaining)
        gave_up = CaseVerdict(
            FAILED, [f"not run: the ranks hung or crashed {_MOST_LAUNCHES} times"]
        )
        self.verdicts |= {case: gave_up for case in cases if case not in self.verdicts}

    def _launch(self, cases: Sequence[Case]) -> None:
        setup = self.setup
        pool = RankPool(
            Path(__file__).with_name("worker.py"),
            {"tensor": setup.tensor, "seed": setup.seed, "effort": setup.effort},
            setup.ranks,
            devices=setup.devices,
            emulation=emulation_of(setup.emulate),
            variables={"VENDOR_LAYERS_BACKEND": setup.backend} if setup.backend else {},
        )
        with closing(pool):
            greetings = list(pool.greetings.by_rank.values())
            if refusals := [greeting["refused"] for greeting in greetings if "refused" in greeting]:
                raise BackendError(refusals[0])
            if pool.greetings.trouble:
                raise BackendError(f"The ranks did not start. {pool.greetings.trouble}")
            self.report = greetings[0]["report"]
            groups = [greeting["group"] for greeting in greetings]
            for case in cases:
                replies = pool.ask(case, setup.timeout)
                if replies.trouble:
                    self.verdicts[case] = self._unfinished(replies)
                    return
                results = list(replies.by_rank.values())
                self.verdicts[case] = merge(results, groups)
                if not _in_step(results, [0] * setup.ranks if case.subject in AXES else groups):
                    return

    def _unfinished(self, replies: Replies) -> CaseVerdict:
        reasons = [
            f"rank {rank}: {problem}"
            for rank, result in replies.by_rank.items()
            for problem in result.get("problems", ())
        ]
        if replies.hung:
            reasons.insert(0, f"rank(s) {list(replies.hung)} hung for {self.setup.timeout:g} s")
        return CaseVerdict(FAILED, reasons or [replies.trouble])


def _in_step(results: Sequence[dict[str, Any]], groups: Sequence[int]) -> bool:
    """Whether all or none of each group raised, and no collective was left half done."""
    return not any(
        result.get("collective_failed") or result.get("raised") != results[first].get("raised")
        for result, first in zip(results, groups, strict=True)
    )
