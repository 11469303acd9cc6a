"""Times several functions in turn, so that a drift in the machine's speed meets all alike."""

from __future__ import annotations

import ctypes
import os
import re
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Client
from pathlib import Path

TOKENS, HIDDEN, HEADS, FFN = 1024, 1024, 16, 2816


def best_seconds(
    functions: Mapping[str, Callable[[], object]],
    rounds: int,
    *,
    calls: int = 1,
    together: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Each function's best round, for one call. `together` is a barrier between the ranks."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            together()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            together()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: min(values[1:]) for name, values in times.items()}


def serve(tasks: Mapping[str, Callable[[], object]]) -> None:
    """Run and time what `turns.py` asks for, until it ends this process."""
    connection = Client(os.environ["TURNS_ADDRESS"])
    while True:
        task = {"peak": peak_bytes, **tasks}[connection.recv()]
        start = time.perf_counter()
        result = task()
        connection.send((time.perf_counter() - start, result))


def resident_bytes(field: str = "VmRSS") -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes() -> int:
    return resident_bytes("VmHWM")


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
