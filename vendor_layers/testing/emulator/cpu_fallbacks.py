"""Reports the operators that the card has no kernel for: as they run, and again at exit."""

from __future__ import annotations

import atexit
import sys
from collections import Counter

from vendor_layers.backend.refusal import Refusal
from vendor_layers.core.text_table import aligned

# For the summary, and for the refusal.
_WORDS = {
    "cpu": (
        "falls back to the CPU",
        "has no such kernel, so the card would copy its tensors to the CPU and back",
    ),
    "raises": (
        "raises: the CPU has no kernel either",
        "has no such kernel, nor has the CPU, so the card would raise",
    ),
    "throws": (
        "raises: the kernel is unimplemented",
        "registers this kernel without implementing it, so the card would raise",
    ),
}
_seen: Counter[tuple[str, str, str, str]] = Counter()


def note(title: str, operator: str, dtype: str, kind: str, others: list[str]) -> None:
    """`others` are the dtypes in which the device of this `title` does run the operator."""
    from vendor_layers.resolver import origins, resolve  # here, since they import Paddle

    outcome, reason = _WORDS[kind]
    if not _seen:
        atexit.register(_print_summary, title)
    _seen[operator, dtype, origins.find().line, outcome] += 1
    remedy = f"Cast to one of {', '.join(others)}." if others else "Use other operators."
    fallbacks = resolve().fallbacks
    record = fallbacks.record_host_copy if kind == "cpu" else fallbacks.record
    record(f"{operator} in {dtype}", Refusal(f"{title} {reason}", remedy))


def _print_summary(title: str) -> None:
    rows = [
        (operator, dtype, f"{count}x", line, outcome)
        for (operator, dtype, line, outcome), count in _seen.most_common()
    ]
    card = "an Ascend card" if title == "Ascend" else title
    heading = f"vendor_layers: operators without a kernel on {card} (emulated):"
    print(heading, *(f"  {line}" for line in aligned(rows)), sep="\n", file=sys.stderr)
