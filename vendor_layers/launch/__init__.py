"""Runs ranks on this host through `paddle.distributed.launch`, and reports how they ended.

Paddle's launcher assigns ranks, ports and devices. It shows only rank 0's log and polls slowly, so
each rank starts under `rank.py`, which records its output and its exit in a temporary folder.
"""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from vendor_layers import settings
from vendor_layers.errors import UsageError
from vendor_layers.launch.cores import usable_cores
from vendor_layers.launch.emulation import environment
from vendor_layers.launch.output import RankOutput
from vendor_layers.layout import whole_number

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 5.0  # for the other ranks to report a failure, or to tidy up after a signal
_QUOTED_LINES = 30
TIMED_OUT = 124


@dataclass
class Outcome:
    """How a job ended.

    Attributes:
        status: 0, or the exit status of the rank that failed first.
        failure: Which rank that was, and the end of what it wrote.
    """

    status: int
    failure: str
    stdout: list[str]
    stderr: list[str]


def launch(
    command: Sequence[object],
    ranks: int,
    *,
    timeout: float | None = None,
    grace: float = _GRACE_SECONDS,
    **options: Any,
) -> Outcome:
    """Run a script and its arguments on every rank, with the options of `started`."""
    with started(command, ranks, **options) as job:
        return job.watch(timeout, grace)


@contextmanager
def started(
    command: Sequence[object],
    ranks: int,
    *,
    devices: Sequence[int] | None = None,
    emulate: str | None = None,
    retrofit: bool = False,
    variables: Mapping[str, str] | None = None,
    echo: bool = False,
) -> Iterator[Job]:
    """A running job. No process or file outlives the block."""
    ranks = whole_number("The number of ranks", ranks)
    if devices is not None and not len(set(devices)) == len(devices) == ranks:
        raise UsageError(f"{ranks} rank(s) need as many different devices, not {list(devices)}.")
    if importlib.util.find_spec("paddle") is None:
        raise ModuleNotFoundError("No module named 'paddle'", name="paddle")
    given = {**settings.inherited(), **(variables or {})}
    if emulate is not None:
        given = _emulating(given, emulate, max(devices) + 1 if devices else ranks)
    given |= {key: value for key, value in _defaults(ranks).items() if not given.get(key)}
    with tempfile.TemporaryDirectory(prefix="vendor-layers-") as name, _signals_raise():
        folder = Path(name)
        request = {"ranks": ranks, "devices": devices, "retrofit": retrofit, "front": os.getpid()}
        (folder / "request.json").write_text(json.dumps(request))
        starter = [sys.executable, "-m", f"{__name__}.starter", name, *map(str, command)]
        with (folder / "launcher.log").open("wb") as log:
            launcher = subprocess.Popen(
                starter,
                env=given,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        job = Job(launcher, folder, ranks, echo)
        try:
            yield job
        finally:
            job.stop()


def _emulating(given: dict[str, str], device: str, count: int) -> dict[str, str]:
    emulated = environment(device, count)
    if "PYTHONPATH" in emulated:
        paths = emulated["PYTHONPATH"].split(os.pathsep)[0], given.get("PYTHONPATH")
        emulated["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if given.get("VENDOR_LAYERS_BACKEND", "").strip():
        emulated.pop("VENDOR_LAYERS_BACKEND", None)
    return given | emulated


def _defaults(ranks: int) -> dict[str, str]:
    threads = str(max(1, usable_cores() // ranks))
    return {
        "OMP_NUM_THREADS": threads,
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "GLOG_minloglevel": "1",
        "PYTHONUNBUFFERED": "1",
    }


@contextmanager
def _signals_raise() -> Iterator[None]:
    """Let a termination clean up, as Ctrl-C does."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    on_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGTERM, signal.SIGHUP] if on_main else []
    previous = {
        n: signal.signal(n, leave) for n in numbers if signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Job:
    def __init__(self, launcher: subprocess.Popen, folder: Path, ranks: int, echo: bool) -> None:
        self._launcher = launcher
        self._folder = folder
        self._outputs = [RankOutput(folder, rank, echo) for rank in range(ranks)]
        self._exits: dict[int, tuple[float, int]] = {}

    def _poll(self) -> None:
        for rank, output in enumerate(self._outputs):
            record = self._folder / f"{rank}.exit"
            if rank not in self._exits and record.exists():
                self._exits[rank] = tuple(json.loads(record.read_text()))
            output.read()

    def is_whole(self) -> bool:
        """Whether every rank is still running."""
        self._poll()
        return not self._exits and self._launcher.poll() is None

    def watch(self, timeout: float | None, grace: float) -> Outcome:
        deadline = time.monotonic() + (timeout or float("inf"))
        while len(self._exits) < len(self._outputs) and time.monotonic() < deadline:
            launcher_ended = self._launcher.poll() is not None
            self._poll()
            if launcher_ended:
                break
            if any(status for _, status in self._exits.values()):
                deadline = min(deadline, time.monotonic() + grace)
            time.sleep(_POLL_SECONDS)
        status, failure = self._verdict(timeout)
        self.stop()
        stdout, stderr = zip(*(output.texts() for output in self._outputs), strict=True)
        return Outcome(status, failure, list(stdout), list(stderr))

    def _verdict(self, timeout: float | None) -> tuple[int, str]:
        failed = sorted((when, rank, code) for rank, (when, code) in self._exits.items() if code)
        if failed:
            _, rank, code = failed[0]
            how = f"status {code}" if code > 0 else signal.Signals(-code).name
            failure = f"rank {rank} failed first, with {how}."
            if len(self._outputs) > 1 and (lines := self._outputs[rank].texts()[1].splitlines()):
                failure += " Its last lines:\n" + "\n".join(lines[-_QUOTED_LINES:])
            return code if code > 0 else 128 - code, failure
        running = [rank for rank in range(len(self._outputs)) if rank not in self._exits]
        if not running:
            return 0, ""
        if self._launcher.poll() is None:
            return TIMED_OUT, f"rank(s) {running} had not finished after {timeout:g} s."
        if (self._folder / "refusal").exists():
            raise UsageError((self._folder / "refusal").read_text())
        log = (self._folder / "launcher.log").read_text(errors="replace").splitlines()
        return 1, "Paddle's launcher ended early:\n" + "\n".join(log[-_QUOTED_LINES:])

    def stop(self) -> None:
        """End the launcher and everything that it started."""
        if self._launcher.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(self._launcher.pid).children(recursive=True)
                try:
                    for process in family:
                        with suppress(psutil.NoSuchProcess):
                            process.terminate()
                    deadline = time.monotonic() + _GRACE_SECONDS
                    while any(map(_is_running, family)) and time.monotonic() < deadline:
                        time.sleep(_POLL_SECONDS)
                finally:  # also on a second Ctrl-C
                    for process in family:
                        with suppress(psutil.NoSuchProcess):
                            process.kill()
                    self._launcher.kill()
        self._launcher.wait(_GRACE_SECONDS)
        for output in self._outputs:
            output.read(last=True)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
