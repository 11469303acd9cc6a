"""A session's failures by cause: the vendor's list of work, in the order of what each unblocks."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from vendor_layers.testing.kit import causes
from vendor_layers.testing.kit.cases import Case
from vendor_layers.testing.kit.causes import Cause
from vendor_layers.testing.kit.session import Session
from vendor_layers.testing.kit.verdicts import FAILED, FELL_BACK, PASSED, UNSUPPORTED

_HEADINGS = {
    causes.NOT_LOADED: "{name}: the vendor's code did not load",
    causes.MISSING: "The kernel {name} is missing{dtypes}, and the CPU has none to stand in",
    causes.KERNEL_RAISED: "The kernel {name} raised{dtypes}",
    causes.NO_RESULT: "The kernel {name} seems to have returned no result{dtypes}",
    causes.RAISED: "{name} raised",
    causes.WRONG: "Wrong results from {name}",
    causes.CRASHED: "A rank crashed in or after {name}{dtypes}",
    causes.HUNG: "A rank hung in or after {name}{dtypes}",
    causes.UNSTABLE: "Earlier cases leave the device or its library in a bad state",
}
_NAMES_SHOWN, _SEVERAL = 6, 3


def to_dict(session: Session) -> dict[str, Any]:
    found = {c: v.cause for c, v in session.verdicts.items() if v.status == FAILED and v.cause}
    groups = defaultdict[object, list[tuple[Case, Cause]]](list)
    for case, cause in (found | _suspects(session, found)).items():
        is_unplaced = cause.kind == causes.RAISED and cause.name == case.subject
        groups[cause._replace(name="" if is_unplaced else cause.name).key].append((case, cause))
    ranked = sorted(groups.values(), key=len, reverse=True)
    entries = [_entry(session, [cause], []) for cause in session.not_loaded]
    entries += [_entry(session, [c for _, c in group], [c for c, _ in group]) for group in ranked]
    if session.unstable:
        message = "These cases failed after others had run, and passed on new ranks."
        unstable = Cause(causes.UNSTABLE, "", "", message)
        entries.append(_entry(session, [unstable], []) | {"passed_alone": session.unstable})
    verdicts = session.verdicts.values()
    lacking = Counter(verdict.reasons[0] for verdict in verdicts if verdict.status == UNSUPPORTED)
    on_host = Counter(kernel for verdict in verdicts for kernel in sorted(verdict.on_host))
    return {
        "causes": entries,
        "unsupported": [{"reason": reason, "cases": count} for reason, count in lacking.items()],
        "on_host": [{**kernel._asdict(), "cases": n} for kernel, n in on_host.most_common()],
    }


def _suspects(session: Session, found: dict[Case, Cause]) -> dict[Case, Cause]:
    """A wrong result is put down to the kernel that is likeliest to have given it."""

    def used(case: Case) -> set[str]:
        verdict = session.verdicts[case]
        return {*map(str, verdict.kernels), *verdict.ran}

    right = [case for case, v in session.verdicts.items() if v.status in (PASSED, FELL_BACK)]
    in_right = Counter(name for case in right for name in used(case))
    wrong = {case: used(case) for case, cause in found.items() if cause.kind == causes.WRONG}
    blamed: dict[Case, Cause] = {}
    while scores := _scores(wrong, in_right):
        likeliest = max(scores, key=scores.__getitem__)
        group = {case: wrong.pop(case) for case in list(wrong) if likeliest in wrong[case]}
        shared = set.intersection(*group.values())
        names = sorted(name for name in shared if scores.get(name) == scores[likeliest])
        name = names[0] if len(names) == 1 else f"one of {', '.join(names)}"
        message = f"It is suspected: all these cases ran it, and {in_right[likeliest]} that passed."
        blamed |= dict.fromkeys(group, Cause(causes.WRONG, name, "", message))
    return blamed


def _scores(wrong: dict[Case, set[str]], in_right: Counter[str]) -> dict[str, tuple[int, float]]:
    """Of the kernels that were wrong more often than right, or wrong in several subjects."""
    scores = {}
    for name in sorted(set[str]().union(*wrong.values())):
        subjects = [case.subject for case, names in wrong.items() if name in names]
        excess = len(subjects) - in_right[name]
        if excess > 0 or len(set(subjects)) >= _SEVERAL:
            scores[name] = max(excess, 0), len(subjects) / (len(subjects) + in_right[name])
    return scores


def _entry(session: Session, alike: list[Cause], cases: list[Case]) -> dict[str, Any]:
    return {
        "kind": alike[0].kind,
        "name": ", ".join(dict.fromkeys(cause.name for cause in alike)),
        "dtypes": sorted({cause.dtype for cause in alike if cause.dtype}),
        "message": alike[0].message,
        "blocks": dict(Counter(case.subject for case in cases).most_common()),
        "cases": list(map(str, cases)),
        "repeat": session.setup.command(cases[0]) if cases else None,
    }


def heading(entry: dict[str, Any]) -> str:
    dtypes = f" in {', '.join(entry['dtypes'])}" if entry["dtypes"] else ""
    return _HEADINGS[entry["kind"]].format(name=entry["name"], dtypes=dtypes)


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)


def render(data: dict[str, Any]) -> list[str]:
    cases = {"-".join(c[part] for part in Case._fields): c for c in data["cases"]}
    sections = ["To mend, in the order of what each unblocks:"] * bool(data["causes"])
    for number, entry in enumerate(data["causes"], 1):
        lines = [f"{number}. {heading(entry)}.", *filter(None, [entry["message"]])]
        if entry["cases"]:
            subjects = _some([f"{name} ({count})" for name, count in entry["blocks"].items()])
            lines.append(f"It blocks {len(entry['cases'])} case(s): {subjects}.")
            first = cases[entry["cases"][0]]
            said = first["reasons"] if entry["kind"] in (causes.WRONG, causes.HUNG) else []
            lines += [*(f"{entry['cases'][0]}: {reason}" for reason in said[:1])]
            lines += [f"Smallest call: {first['call']}"] if first["call"] else []
            lines.append(f"Repeat with: {entry['repeat']}")
        lines += [f"{case}: {how}" for case, how in entry.get("passed_alone", {}).items()][:3]
        sections.append("\n   ".join(lines))
    if data["unsupported"]:
        lines = [f"{entry['reason']} ({entry['cases']} cases)" for entry in data["unsupported"]]
        sections.append("\n  ".join(["Unsupported:", *lines]))
    by_name = defaultdict[str, Counter[str]](Counter)
    for entry in data["on_host"]:
        by_name[entry["name"]][entry["dtype"]] = entry["cases"]
    if by_name:
        title = "Kernels that the device lacks, so that Paddle copies their tensors to the host:"
        rows = sorted(by_name.items(), key=lambda item: -item[1].total())
        lines = [f"{dtypes.total():>4}x {name} in {', '.join(dtypes)}" for name, dtypes in rows]
        sections.append("\n  ".join([title, *lines]))
    return sections
