"""Takes cases through launches of ranks, so that one case's failure never decides another's."""

from __future__ import annotations

import re
import shlex
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vendor_layers.core import settings
from vendor_layers.errors import BackendError, UsageError
from vendor_layers.launch.output import show
from vendor_layers.paddle_internals.installation import has_only_the_cpu
from vendor_layers.testing.emulator.variables import emulation_of
from vendor_layers.testing.kit import kernel_log
from vendor_layers.testing.kit.cases import AXES, USUAL, Case
from vendor_layers.testing.kit.causes import CRASHED, HUNG, MISSING, NOT_LOADED, WRONG, Cause
from vendor_layers.testing.kit.kernel_log import KernelLog
from vendor_layers.testing.kit.verdicts import (
    FAILED,
    FELL_BACK,
    PASSED,
    SKIPPED,
    CaseVerdict,
    first_cause,
    merge,
)
from vendor_layers.testing.ranks.rank_pool import RankPool, Replies

_PROGRESS_SECONDS = 15.0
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


class _Ranks:
    """One launch.

    Attributes:
        has_run, has_failed: Whether any case has, on these ranks.
        is_usable: False after a crash or a hang, and once the ranks are out of step.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.has_run = self.has_failed = False
        self.is_usable = True
        variables = {"VENDOR_LAYERS_BACKEND": setup.backend} if setup.backend else {}
        if setup.emulate or not has_only_the_cpu():
            variables |= kernel_log.VARIABLES
        with ExitStack() as stack:
            self._logs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kit-")))
            plan = {"tensor": setup.tensor, "seed": setup.seed, "effort": setup.effort}
            pool = RankPool(
                Path(__file__).with_name("worker.py"),
                plan | {"logs": str(self._logs)},
                setup.ranks,
                devices=setup.devices,
                emulation=emulation_of(setup.emulate),
                variables=variables,
            )
            self._pool = stack.enter_context(closing(pool))
            greetings = list(pool.greetings.by_rank.values())
            if refusals := [greeting["refused"] for greeting in greetings if "refused" in greeting]:
                raise BackendError(refusals[0])
            if pool.greetings.trouble:
                raise BackendError(f"The ranks did not start. {pool.greetings.trouble}")
            self.greetings = greetings
            self.close = stack.pop_all().close

    def run(self, case: Case) -> CaseVerdict:
        replies = self._pool.ask(case, self._setup.timeout)
        if replies.trouble:
            verdict, self.is_usable = self._unfinished(case, replies), False
        else:
            results, groups = list(replies.by_rank.values()), [g["group"] for g in self.greetings]
            verdict = merge(results, groups)
            self.is_usable = _in_step(
                results, [0] * len(groups) if case.subject in AXES else groups
            )
            self.has_failed |= any(result.get("raised") for result in results)
        if verdict.status == FAILED:
            verdict.cause = verdict.cause or Cause(WRONG, case.subject)
            self.has_failed = True
        self.has_run = True
        return verdict

    def _unfinished(self, case: Case, replies: Replies) -> CaseVerdict:
        reasons = [
            f"rank {rank}: {problem}"
            for rank, result in replies.by_rank.items()
            for problem in result.get("problems", ())
        ]
        if replies.hung:
            reasons.insert(0, f"rank(s) {list(replies.hung)} hung for {self._setup.timeout:g} s")
        reasons = reasons or [replies.trouble]
        died = re.search(r"rank (\d+) failed first, with (\w+( \d+)?)", replies.trouble)
        if died is None and (cause := first_cause(replies.by_rank.values())):
            return CaseVerdict(FAILED, reasons, cause=cause)
        silent = [rank for rank in range(self._setup.ranks) if rank not in replies.by_rank]
        log = KernelLog(self._logs / str(died[1] if died else silent[0]))
        kernel = log.read().last
        # The kernel before a collective is not what its ranks wait for.
        place = kernel if kernel and (died or self._setup.ranks == 1) else (case.subject, "")
        if died is None:
            return CaseVerdict(FAILED, reasons, cause=Cause(HUNG, *place))
        message = f"It ended with {died[2]}. {log.last_words()}".strip()
        return CaseVerdict(FAILED, [message, *reasons], cause=Cause(CRASHED, *place, message))


class Session:
    """One run of the kit. This process never loads Paddle, and so never a plug-in.

    Attributes:
        report: Rank 0's `explain()`, with what its backend claims.
        all_cases: Also those that are left out.
        not_loaded: The vendor's libraries that should have been tested, and were not.
        unstable: How each case failed that then passed on new ranks.
        was_interrupted: Whether a signal ended the run before its last case.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.report: dict[str, Any] = {}
        self.all_cases: list[Case] = []
        self.verdicts: dict[Case, CaseVerdict] = {}
        self.not_loaded: list[Cause] = []
        self.unstable: dict[str, str] = {}
        self.was_interrupted = False
        self._confirmed: set[object] = set()  # the causes that no earlier case can explain

    def run(self, pattern: re.Pattern[str]) -> None:
        _say(f"starting {self.setup.ranks} rank(s)")
        self._ranks = _Ranks(self.setup)
        cases: list[Case] = []
        try:
            cases = self._select(pattern)
            self._run_all(cases)
        except (KeyboardInterrupt, SystemExit, BackendError) as error:
            if isinstance(error, BackendError):  # a crash can leave a card unable to start
                self.not_loaded.append(Cause(NOT_LOADED, "New ranks", "", str(error)))
            # What has been found is still worth a report.
            self.was_interrupted = True
            unfinished = CaseVerdict(SKIPPED, ["the run was interrupted"])
            self.verdicts = {case: self.verdicts.get(case, unfinished) for case in cases}
        finally:
            self._ranks.close()

    def _select(self, pattern: re.Pattern[str]) -> list[Case]:
        greetings = self._ranks.greetings
        self.report = greetings[0]["report"]
        self.all_cases = [Case(*fields) for fields in greetings[0]["cases"]]
        failures = (Cause(*cause) for greeting in greetings for cause in greeting["not_loaded"])
        self.not_loaded = list(dict.fromkeys(failures))
        if cases := [case for case in self.all_cases if pattern.search(str(case))]:
            return cases
        raise UsageError(
            f"No case matches {pattern.pattern!r}. Their names read like {self.all_cases[0]}."
        )

    def _run_all(self, cases: Sequence[Case]) -> None:
        said = time.monotonic()
        for case, following in zip(cases, [*cases[1:], None], strict=True):
            self.verdicts[case] = self._verdict(case)
            is_last = following is None or following.subject != case.subject
            if is_last or time.monotonic() > said + _PROGRESS_SECONDS:
                failed = Counter(verdict.status for verdict in self.verdicts.values())[FAILED]
                done = f"{len(self.verdicts)} of {len(cases)} cases"
                _say(f"{done}, {failed} failed ({case.subject})")
                said = time.monotonic()

    def _verdict(self, case: Case) -> CaseVerdict:
        if not self._ranks.is_usable:
            self._restart(f"for {case}")
        has_run, has_failed = self._ranks.has_run, self._ranks.has_failed
        verdict = self._ranks.run(case)
        if verdict.cause is None:
            return verdict
        # Memory that an earlier case has spoilt can crash this one, even if that case passed.
        may_be_inherited = has_run if verdict.cause.kind == CRASHED else has_failed
        if may_be_inherited and not self._is_its_own(case, verdict.cause):
            self._restart(f"to see whether {case} fails alone")
            first, verdict = verdict, self._ranks.run(case)
            if verdict.cause is None:
                self.unstable[str(case)] = first.reasons[0]
                return verdict
        assert verdict.cause is not None
        self._confirmed.add(verdict.cause.key)
        return verdict

    def _is_its_own(self, case: Case, cause: Cause) -> bool:
        """Whether the failure can be believed without a run on new ranks."""
        if cause.kind == MISSING:
            return True
        if cause.key not in self._confirmed or cause.kind in (CRASHED, HUNG):
            return False
        # A library that stays broken after an error would now fail what it passed before.
        controls = [
            other
            for other, verdict in self.verdicts.items()
            if verdict.status in (PASSED, FELL_BACK)
            if cause.name in (other.subject, *verdict.ran, *(k.name for k in verdict.kernels))
        ]
        if not controls or not self._ranks.is_usable:
            return cause.kind == WRONG
        control = min(controls, key=lambda other: (other.is_slow, other.dtype != case.dtype))
        return self._ranks.run(control).cause is None

    def _restart(self, why: str) -> None:
        _say(f"new ranks, {why}")
        self._ranks.close()
        self._ranks = _Ranks(self.setup)


def _say(progress: str) -> None:
    """In whole lines, so that a log shows it as a terminal does."""
    show(f"conform: {progress}\n", sys.stderr)


def _in_step(results: Sequence[dict[str, Any]], groups: Sequence[int]) -> bool:
    """Whether all or none of each group raised, and no collective was left half done."""
    return not any(
        result.get("collective_failed") or result.get("raised") != results[first].get("raised")
        for result, first in zip(results, groups, strict=True)
    )
