"""Times several functions in turn, so that a drift in the machine's speed meets all alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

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
