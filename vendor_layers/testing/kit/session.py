"""Launches the ranks for a list of cases, and merges what they report into verdicts."""

from __future__ import annotations

import json
import shlex
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vendor_layers.core import settings
from vendor_layers.errors import BackendError
from vendor_layers.launch import Outcome, launch
from vendor_layers.testing.emulator.variables import emulation_of
from vendor_layers.testing.kit.cases import USUAL, Case

PASSED, FELL_BACK, FAILED, SKIPPED = "passed", "fell back", "failed", "skipped"
_MOST_LAUNCHES = 3  # a backend that keeps killing its ranks has shown enough by then
_START_UP_SECONDS = 300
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
        variables = {"VENDOR_LAYERS_BACKEND": setup.backend} if setup.backend else {}
        with tempfile.TemporaryDirectory(prefix="vendor-layers-") as name:
            plan = {"cases": cases, "tensor": setup.tensor, "timeout": setup.timeout}
            plan |= {"seed": setup.seed, "effort": setup.effort}
            Path(name, "plan.json").write_text(json.dumps(plan))
            outcome = launch(
                [Path(__file__).with_name("worker.py"), name],
                setup.ranks,
                devices=setup.devices,
                emulation=emulation_of(setup.emulate),
                variables=variables,
                timeout=_START_UP_SECONDS + setup.timeout * len(cases),
                grace=1.0,
            )
            files = [Path(name, f"{rank}.jsonl") for rank in range(setup.ranks)]
            logs = [_read_lines(file) for file in files]
        if refusals := [log[0]["refused"] for log in logs if log and "refused" in log[0]]:
            raise BackendError(refusals[0])
        if not all(logs):
            raise BackendError(f"The ranks did not start: {outcome.failure}")
        self.report = logs[0][0]["report"]
        groups = [log[0]["group"] for log in logs]
        for position, case in enumerate(cases, 1):
            if any(len(log) <= position for log in logs):
                self.verdicts[case] = self._unfinished(outcome, logs, position)
                return
            results = [log[position] for log in logs]
            self.verdicts[case] = merge(results, groups)
            if any(len(log) == position + 1 and log[-1].get("raised") for log in logs):
                return  # that rank left on purpose, so the next case is not to blame

    def _unfinished(self, outcome: Outcome, logs: list[list[Any]], position: int) -> CaseVerdict:
        stuck = [rank for rank, log in enumerate(logs) if len(log) <= position]
        reasons = [
            f"rank {rank}: {problem}"
            for rank, log in enumerate(logs)
            for result in log[position : position + 1]
            for problem in result.get("problems", ())
        ]
        if any("Timeout (" in text for text in outcome.stderr):  # faulthandler's heading
            return CaseVerdict(
                FAILED, [f"rank(s) {stuck} hung for {self.setup.timeout:g} s", *reasons]
            )
        return CaseVerdict(FAILED, reasons or [outcome.failure])


def _read_lines(file: Path) -> list[dict[str, Any]]:
    complete = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in complete]
