"""Takes each signal from the command to every rank, once, and not to the rank's own children.

The command notes a signal in the job's folder, and each rank's supervisor delivers it. Slurm and
others signal every process of a job, so a supervisor that got the same one itself delivers nothing.
All other processes of ours keep these signals blocked.
"""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
WARNING = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
RELAYED = (*ENDING, *WARNING)
# Signals this close are one: `timeout` signals its command and then its whole process group.
_ECHO_SECONDS = 0.1
_BROADCAST_SECONDS = 2.0
_FILE = "signals"


@contextmanager
def handled(numbers: Collection[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Except those that are ignored, as under `nohup`. Only the main thread can handle any."""
    on_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda number, frame: handler(number))
        for number in numbers
        if on_main and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def blocked() -> Iterator[None]:
    """A process that is started inside inherits the block."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def admit() -> None:
    """In a rank, before its script. A warning ends nothing, even if the script has no handler."""
    for number in WARNING:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED)


class Sender:
    """`endings` has each signal that asked the job to end, with its time."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self._path.touch()
        self._latest: dict[int, float] = {}
        self.endings: list[tuple[signal.Signals, float]] = []

    def send(self, number: int) -> None:
        now = time.monotonic()
        if number in self._latest and now - self._latest[number] < _ECHO_SECONDS:
            return
        self._latest[number] = now
        if number in ENDING:
            self.endings.append((signal.Signals(number), now))
        with self._path.open("a") as file:
            file.write(f"{number} {now}\n")


class SignalRelay:
    """In a rank's supervisor."""

    def __init__(self, folder: Path, rank_process: int) -> None:
        self._path, self._rank_process, self._done = folder / _FILE, rank_process, 0
        self._heard: dict[int, float] = {}
        # These may be older than the rank. It still blocks them, so none can count twice.
        for pending in signal.sigpending() & set(RELAYED):
            os.kill(rank_process, pending)
        for number in RELAYED:
            signal.signal(number, lambda number, _: self._heard.update({number: time.monotonic()}))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED)

    @contextmanager
    def delivering(self) -> Iterator[None]:
        """From a timer, so that the supervisor can sleep until its rank ends."""

        def tick(*_: object) -> None:
            with suppress(ProcessLookupError):  # the rank has just ended
                self._deliver()
            signal.setitimer(signal.ITIMER_REAL, _ECHO_SECONDS)

        signal.signal(signal.SIGALRM, tick)
        tick()
        try:
            yield
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)

    def _deliver(self) -> None:
        for line in self._path.read_text().split("\n")[self._done : -1]:
            number, when = int(line.split()[0]), float(line.split()[1])
            if time.monotonic() < when + _ECHO_SECONDS:
                return
            self._done += 1
            heard = self._heard.pop(number, None)
            if heard is None or heard < when - _BROADCAST_SECONDS:
                os.kill(self._rank_process, number)
