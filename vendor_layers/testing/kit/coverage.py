"""What a session has shown about the backend's own code, and what it has not."""

from __future__ import annotations

from collections import Counter
from typing import Any

from vendor_layers.core.text_table import aligned
from vendor_layers.testing.kit.cases import DTYPES, QUICK, RANDOM
from vendor_layers.testing.kit.session import Session
from vendor_layers.testing.kit.verdicts import SKIPPED


def to_dict(session: Session) -> dict[str, Any]:
    covered, gaps = {}, []
    everything = session.all_cases
    swept = {case.subject for case in everything if case.variant == RANDOM}
    for name in session.report["claims"]:
        calls, sizes = Counter[str](), Counter[str]()
        for case, verdict in session.verdicts.items():
            calls[case.dtype] += verdict.calls[name]
            if case.subject == name:
                sizes |= verdict.sizes
        if not calls.total():
            gaps.append(f"{name}: {_why_it_never_ran(session, name)}")
            continue
        dtypes = [dtype for dtype in DTYPES if calls[dtype]]
        covered[name] = {"calls": calls.total(), "dtypes": dtypes, "largest": dict(sizes)}
        if name not in swept:
            gaps.append(f"{name} at every size: it ran only at those of its variants")
    for name, found in session.report["operations"].items():
        if found["reason"]:
            gaps.append(f"{name}: it is unavailable: {found['reason']}. {found['remedy']}".strip())
    verdicts = session.verdicts.values()
    skips = Counter(verdict.reasons[0] for verdict in verdicts if verdict.status == SKIPPED)
    gaps += [f"{count} skipped case(s): {reason}" for reason, count in skips.items()]
    if left_out := len(everything) - len(verdicts):
        gaps.append(f"{left_out} case(s) that --only left out")
    if session.setup.effort == QUICK:
        gaps.append("most views, state between calls and non-finite values: --quick is on")
    if not session.report["views"]:
        gaps.append("views: FLAGS_use_stride_kernel is off, so Paddle makes none")
    gaps.append(f"tensor degrees other than {session.setup.tensor}")
    gaps.append("second-order gradients, and tensors of more than a few million values")
    return {"covered": covered, "not_covered": gaps}


def _why_it_never_ran(session: Session, name: str) -> str:
    reasons = Counter(
        reason.removeprefix(f"{name}: ")
        for verdict in session.verdicts.values()
        for reason in verdict.reasons
        if reason.startswith(f"{name}: ")
    )
    if reasons:
        return f"the backend refused every call, mostly because {reasons.most_common(1)[0][0]}"
    return "no case that ran has reached it"


def render(coverage: dict[str, Any]) -> list[str]:
    rows = [["The backend's own", "calls", "dtypes", "largest sizes"]]
    for name, found in coverage["covered"].items():
        sizes = ", ".join(f"{axis} {size}" for axis, size in found["largest"].items())
        rows.append([name, str(found["calls"]), ", ".join(found["dtypes"]), sizes or "-"])
    table = ["\n".join(aligned(rows))] if coverage["covered"] else []
    return [*table, "\n  ".join(["Not covered:", *coverage["not_covered"]])]
