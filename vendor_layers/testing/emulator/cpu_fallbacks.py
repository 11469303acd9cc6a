"""Reports the operators that an Ascend card has no kernel for: as they run, and again at exit."""

from __future__ import annotations

import atexit
import sys
from collections import Counter

from vendor_layers.backend.refusal import Refusal
from vendor_layers.core.text_table import aligned
from vendor_layers.testing.emulator import ascend_kernels

# For the summary, and for the refusal.
_WORDS = {
    "cpu": ("falls back to the CPU", "so the card would copy its tensors to the CPU and back"),
    "raises": ("raises: the CPU has no kernel either", "nor has the CPU, so the card would raise"),
}
_seen: Counter[tuple[str, str, str, str]] = Counter()


def note(operator: str, dtype: str, kind: str) -> None:
    from vendor_layers.resolver import origins, resolve  # here, since they import Paddle

    outcome, consequence = _WORDS[kind]
    if not _seen:
        atexit.register(_print_summary)
    _seen[operator, dtype, origins.find().line, outcome] += 1
    others = ascend_kernels.shipped()["kernels"].get(operator)
    remedy = f"Cast to one of {', '.join(others)}." if others else "Use other operators."
    refusal = Refusal(f"Ascend has no such kernel, {consequence}", remedy)
    resolve().fallbacks.record(f"{operator} in {dtype}", refusal)


def _print_summary() -> None:
    rows = [
        (operator, dtype, f"{count}x", line, outcome)
        for (operator, dtype, line, outcome), count in _seen.most_common()
    ]
    title = "vendor_layers: operators without a kernel on an Ascend card (emulated):"
    print(title, *(f"  {line}" for line in aligned(rows)), sep="\n", file=sys.stderr)
