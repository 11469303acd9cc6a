"""Contestants in processes of their own, which stay alive and are timed in turns.

So a drift in the machine's speed meets all alike, and no two libraries share a thread pool.
"""

from __future__ import annotations

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from harness import CORES, SECONDS, WORKERS, variables

_REST_SECONDS = 0.25  # idle OpenMP threads spin for 0.2 s


class Contestant:
    def __init__(self, name: str, ranks: list[Connection]) -> None:
        self._name, self._ranks = name, ranks

    def run(self, task: str) -> tuple[float, Any]:
        """The seconds that its slowest rank took, and the result of one."""
        return max(self._answers(task), key=lambda answer: answer[0])

    def largest(self, task: str) -> Any:
        return max(result for _, result in self._answers(task))

    def _answers(self, task: str) -> list[tuple[float, Any]]:
        for rank in self._ranks:
            rank.send(task)
        if not all(rank.poll(SECONDS) for rank in self._ranks):
            sys.exit(f"{self._name} gave no answer to {task} in {SECONDS} s.")
        return [rank.recv() for rank in self._ranks]


@contextmanager
def contestant(worker: str, *arguments: object, ranks: int = 1) -> Iterator[Contestant]:
    launcher = ["-m", "vendor_layers", "run", "--ranks", str(ranks)] * (ranks > 1)
    command = [sys.executable, *launcher, *map(str, (WORKERS / worker, *arguments))]
    name = " ".join(map(str, (worker, *arguments)))
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile() as log,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(address := f"{folder}/turns")
        listener.listen()
        listener.settimeout(1)
        environment = os.environ | variables(max(1, CORES // ranks)) | {"TURNS_ADDRESS": address}
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        connections: list[Connection] = []
        try:
            deadline = time.monotonic() + SECONDS
            while len(connections) < ranks:
                try:
                    connections.append(Connection(listener.accept()[0].detach()))
                except TimeoutError:
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise EOFError from None
            yield Contestant(name, connections)
        except EOFError:
            log.seek(0)
            print(f"{name}: {log.read().decode()[-3000:]}", file=sys.stderr)
            raise
        finally:
            process.terminate()
            process.wait(SECONDS)


Entries = Mapping[str, tuple[Contestant, str]]
Times = Mapping[str, Sequence[float]]


def in_turns(entries: Entries, rounds: int) -> Times:
    """Each entry's seconds in each round, after one that warms it up."""
    times: dict[str, list[float]] = {name: [] for name in entries}
    for _ in range(rounds + 1):
        for name, (who, task) in entries.items():
            time.sleep(_REST_SECONDS)
            times[name].append(who.run(task)[0])
    return {name: values[1:] for name, values in times.items()}


def best_in_turns(entries: Entries, rounds: int) -> dict[str, float]:
    return {name: min(values) for name, values in in_turns(entries, rounds).items()}


def median_ratio(times: Times, first: str, second: str) -> float:
    """Of the first's time to the second's in the same round."""
    return statistics.median(a / b for a, b in zip(times[first], times[second], strict=True))
