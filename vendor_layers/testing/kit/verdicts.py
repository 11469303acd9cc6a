"""Merges what the ranks report of one case."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vendor_layers.testing.kit.causes import Cause
from vendor_layers.testing.kit.kernel_log import Kernel

STATUSES = PASSED, FELL_BACK, FAILED, UNSUPPORTED, SKIPPED = (
    "passed",
    "fell back",
    "failed",
    "unsupported",
    "skipped",
)


@dataclass
class CaseVerdict:
    """One case, over all the ranks.

    Attributes:
        call: The smallest call that was seen to fail.
        calls: How often the backend's own code ran, by operation or layer.
        sizes: The largest of each axis at which the backend took a call.
        kernels, on_host: Paddle's kernels that ran on the device, and those that it lacks.
    """

    status: str
    reasons: list[str] = field(default_factory=list)
    error: float | None = None
    ran: list[str] = field(default_factory=list)
    call: str | None = None
    calls: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)
    kernels: set[Kernel] = field(default_factory=set)
    on_host: set[Kernel] = field(default_factory=set)
    cause: Cause | None = None


def merge(results: Sequence[dict[str, Any]], groups: Sequence[int]) -> CaseVerdict:
    """`groups` gives the first rank of each rank's tensor group."""
    if all("skipped" in result for result in results):
        return CaseVerdict(SKIPPED, [results[0]["skipped"]])
    lacking = [result["unsupported"] for result in results if "unsupported" in result]
    if lacking and not any(r.get("problems") for r in results if "unsupported" not in r):
        return CaseVerdict(UNSUPPORTED, lacking[:1])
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
    kernels, on_host = (
        {Kernel(*kernel) for result in results for kernel in result.get(key, ())}
        for key in ("kernels", "on_host")
    )
    if problems:
        reasons = [f"rank {','.join(map(str, on))}: {problem}" for problem, on in problems.items()]
        cause = first_cause(results)
        return CaseVerdict(FAILED, reasons, error, ran, call, calls, sizes, kernels, on_host, cause)
    fallbacks = sorted({reason for result in results for reason in result["fallbacks"]})
    status = FELL_BACK if fallbacks or on_host else PASSED
    return CaseVerdict(status, fallbacks, error, ran, None, calls, sizes, kernels, on_host)


def first_cause(results: Iterable[dict[str, Any]]) -> Cause | None:
    """A rank that only lost its peer comes last."""
    ordered = sorted(results, key=lambda result: bool(result.get("collective_failed")))
    return next((Cause(*result["cause"]) for result in ordered if result.get("cause")), None)
