"""A running job, as the command sees it."""

from __future__ import annotations

import json
import math
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from vendor_layers.errors import UsageError
from vendor_layers.launch import endings
from vendor_layers.launch.endings import Ending
from vendor_layers.launch.output import RankOutput, show
from vendor_layers.launch.signals import Sender

TIMED_OUT = 124
_POLL_SECONDS = 0.05
_TIDYING_SECONDS = 5.0


@dataclass
class Outcome:
    """How a job ended.

    Attributes:
        status: 0, or the exit status of the rank that failed first, or 128 plus `signal`.
        failure: Which rank that was, the end of what it wrote, and then the other ranks' errors.
        signal: The one that asked the job to end, if any did.
    """

    status: int
    failure: str
    stdout: list[str]
    stderr: list[str]
    signal: signal.Signals | None = None


class Job:
    def __init__(
        self, launcher: subprocess.Popen, folder: Path, ranks: int, echo: bool, signals: Sender
    ) -> None:
        self._launcher = launcher
        self._folder = folder
        self._outputs = [
            RankOutput(folder, rank, echo, lambda: bool(signals.endings)) for rank in range(ranks)
        ]
        self._endings: dict[int, Ending] = {}
        self._signals = signals

    def _poll(self) -> None:
        for rank, output in enumerate(self._outputs):
            record = self._folder / f"{rank}.exit"
            if rank not in self._endings and record.exists():
                self._endings[rank] = Ending(*json.loads(record.read_text()))
            output.read()

    def _running(self) -> list[int]:
        return [rank for rank in range(len(self._outputs)) if rank not in self._endings]

    def is_whole(self) -> bool:
        """Whether every rank is still running."""
        self._poll()
        return not self._endings and self._launcher.poll() is None

    def watch(self, timeout: float | None, grace: float, signal_grace: float = 0) -> Outcome:
        """Ranks have `grace` seconds after one fails, or `signal_grace` after a signal.

        While they rescue a checkpoint, `grace` begins later, by up to `signal_grace`.
        """
        deadline, asked = time.monotonic() + (timeout or math.inf), self._signals.endings
        failed_at = grace_from = math.inf
        while self._running() and not asked:
            if time.monotonic() >= min(deadline, grace_from + grace) or not self._follow():
                break
            if any(ending.code for ending in self._endings.values()):
                failed_at = min(failed_at, now := time.monotonic())
                markers = (self._folder / f"{rank}.rescuing" for rank in self._running())
                is_rescuing = any(marker.exists() for marker in markers)
                grace_from = failed_at + signal_grace if is_rescuing else min(now, grace_from)
        if asked and self._running():
            self._see_out(signal_grace)
        status, failure = self._verdict_on_signal() if asked else self._verdict(timeout)
        self.stop(at_once=bool(asked))
        stdout, stderr = zip(*(output.texts() for output in self._outputs), strict=True)
        return Outcome(status, failure, list(stdout), list(stderr), asked[0][0] if asked else None)

    def _follow(self) -> bool:
        """For a moment. False if the starter has ended."""
        time.sleep(_POLL_SECONDS)
        is_alive = self._launcher.poll() is None
        self._poll()
        return is_alive

    def _see_out(self, grace: float) -> None:
        asked = self._signals.endings
        number, when = asked[0]
        show(
            f"vendor-layers: passing {number.name} on. The ranks have {grace:g} s to end; a second "
            "signal ends them at once.\n",
            sys.stderr,
        )
        while self._running() and len(asked) == 1 and time.monotonic() < when + grace:
            if not self._follow():
                break

    def _verdict_on_signal(self) -> tuple[int, str]:
        """Never 0, or a scheduler would take the job for finished."""
        number = self._signals.endings[0][0]
        text = f"the job was ended by {number.name}."
        if running := self._running():
            why = "a second signal" if self._signals.endings[1:] else "the end of --grace"
            text += f" Rank(s) {running} were killed at {why}."
        failed = {rank: e for rank, e in self._endings.items() if e.status not in (0, 128 + number)}
        if not failed:
            return 128 + number, text
        status = failed[endings.failures(failed)[0]].status
        return status, f"{text} Meanwhile {endings.account(failed, self._errors())}"

    def _errors(self) -> list[str]:
        return [output.texts()[1] for output in self._outputs]

    def _raised(self) -> dict[int, Ending]:
        """Ranks whose script has raised, and which a thread still keeps alive."""
        found: dict[int, Ending] = {}
        for rank in self._running():
            with suppress(OSError, ValueError):
                when, error = json.loads((self._folder / f"{rank}.raised").read_text())
                found |= {rank: Ending(when, 1, error)} if error else {}
        return found

    def _verdict(self, timeout: float | None) -> tuple[int, str]:
        known = self._raised() | self._endings
        if failed := endings.failures(known):
            return known[failed[0]].status, endings.account(known, self._errors())
        if not (running := self._running()):
            return 0, ""
        if self._launcher.poll() is None:
            return TIMED_OUT, f"rank(s) {running} had not finished after {timeout:g} s."
        if (self._folder / "refusal").exists():
            raise UsageError((self._folder / "refusal").read_text())
        log = (self._folder / "launcher.log").read_text(errors="replace").splitlines()
        return 1, "the launcher ended early:\n" + endings.last_lines(log)

    def stop(self, at_once: bool = False) -> None:
        """End the launcher and everything that it started."""
        if self._launcher.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(self._launcher.pid).children(recursive=True)
                try:
                    if not at_once:
                        _ask_to_end(family)
                finally:  # also on a second Ctrl-C
                    for process in family:
                        with suppress(psutil.NoSuchProcess):
                            process.kill()
                    self._launcher.kill()
        self._launcher.wait(_TIDYING_SECONDS)
        for output in self._outputs:
            output.read(last=True)


def _ask_to_end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    deadline = time.monotonic() + _TIDYING_SECONDS
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
