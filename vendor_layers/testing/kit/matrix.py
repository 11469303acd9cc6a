"""A session's results, as plain data and as a table."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from typing import Any

from vendor_layers.core.text_table import aligned
from vendor_layers.testing.kit import coverage, work_list
from vendor_layers.testing.kit.cases import DTYPES
from vendor_layers.testing.kit.session import Session
from vendor_layers.testing.kit.verdicts import FAILED, FELL_BACK, PASSED, STATUSES

_MARKS = {PASSED: "ok", FELL_BACK: "fb", FAILED: "FAILED"}


def to_dict(session: Session) -> dict[str, Any]:
    counts = Counter(verdict.status for verdict in session.verdicts.values())
    return {
        **{key: session.report[key] for key in ("device", "backend", "emulated", "paddle")},
        "notes": session.report["notes"],
        "ranks": session.setup.ranks,
        "tensor": session.setup.tensor,
        "seed": session.setup.seed,
        "effort": session.setup.effort,
        **work_list.to_dict(session),
        "coverage": coverage.to_dict(session),
        "counts": {status: counts[status] for status in STATUSES},
        "cases": [
            {
                **case._asdict(),
                "status": verdict.status,
                "reasons": verdict.reasons,
                "error": verdict.error if math.isfinite(verdict.error or 0) else None,
                "ran": verdict.ran,
                **(
                    {"call": verdict.call, "repeat": session.setup.command(case)}
                    if verdict.status == FAILED
                    else {}
                ),
            }
            for case, verdict in session.verdicts.items()
        ],
    }


def render(data: dict[str, Any]) -> str:
    cases = data["cases"]
    emulated = ", EMULATED: this says nothing about real hardware" if data["emulated"] else ""
    title = (
        f"Backend {data['backend']} on {data['device']}{emulated}. "
        f"{data['ranks']} rank(s), tensor degree {data['tensor']}."
    )
    sections = [title, *work_list.render(data), _table(cases)]
    if lines := _fallbacks(cases):
        sections.append("\n".join(["Fell back (fb), with right results:", *lines]))
    sections += coverage.render(data["coverage"])
    if data["notes"]:
        sections.append("\n  ".join(["Notes:", *data["notes"]]))
    sections.append(", ".join(f"{count} {status}" for status, count in data["counts"].items()))
    return "\n\n".join(sections)


def _fallbacks(cases: list[dict[str, Any]]) -> list[str]:
    """Reasons that differ only in their numbers share a line, since a sweep gives dozens."""
    alike: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        for reason in case["reasons"] if case["status"] == FELL_BACK else ():
            alike[re.sub(r"\b\d+\b", "0", reason)][reason] += 1
    return [
        f"  {reasons.total():>4}x {min(reasons)}" + " (or other numbers)" * (len(reasons) > 1)
        for _, reasons in sorted(alike.items())
    ]


def _table(cases: list[dict[str, Any]]) -> str:
    counts = Counter((case["subject"], case["dtype"], case["status"]) for case in cases)
    judged = {dtype for _, dtype, status in counts if status in _MARKS}
    dtypes = [dtype for dtype in DTYPES if dtype in judged]

    def cell(subject: str, dtype: str) -> str:
        marks = {mark: counts[subject, dtype, status] for status, mark in _MARKS.items()}
        return ", ".join(f"{count} {mark}" for mark, count in marks.items() if count)

    rows = [["", *dtypes]]
    for subject in dict.fromkeys(case["subject"] for case in cases):
        cells = [cell(subject, dtype) for dtype in dtypes]
        if any(cells):
            rows.append([subject, *(text or "-" for text in cells)])
    return "\n".join(aligned(rows))
