"""The result of `compare()`, as a report and as plain data."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vendor_layers.core.text_table import aligned
from vendor_layers.diagnostics.alignment import drawing
from vendor_layers.diagnostics.alignment.contents import FINISHED, RunRecord, printable
from vendor_layers.diagnostics.alignment.measuring import AGREES, DIFFERS, NOT_COMPARED, Measurement
from vendor_layers.diagnostics.alignment.tolerances import Tolerances
from vendor_layers.errors import UsageError

_MOST_NAMES, _MOST_ROWS = 3, 5


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return ", ".join(names[:_MOST_NAMES]) + more


@dataclass
class FirstDifference:
    """Why two records do not agree.

    Attributes:
        cause: One of models, weights, data, output, gradient, update, incomplete and nothing.
        ran: What ran the layer in A, and in B.
    """

    cause: str
    headline: str
    details: list[str]
    step: int | None = None
    layer: str | None = None
    parameter: str | None = None
    size: float | None = None
    allowed: float | None = None
    ran: list[str] | None = None


@dataclass(repr=False)
class RunComparison:
    """It is true if the records agree. `first` says why they do not."""

    paths: tuple[str, str]
    runs: tuple[RunRecord, RunRecord]
    tolerances: Tolerances
    measurements: list[Measurement]
    first: FirstDifference | None

    def __bool__(self) -> bool:
        return self.first is None

    def _with(self, verdict: str) -> list[Measurement]:
        return [found for found in self.measurements if found.verdict == verdict]

    @property
    def headline(self) -> str:
        if self.first:
            return self.first.headline
        steps = len({found.step for found in self._with(AGREES)})
        return f"The records agree in {steps} step(s), within what {self.tolerances.dtype} allows."

    def _notes(self) -> list[str]:
        a, b = self.runs
        notes = [
            f"{side}: {x}" for side, run in zip("AB", self.runs, strict=True) for x in run.notes
        ]
        for side, run in zip("AB", self.runs, strict=True):
            is_said = self.first is not None and self.first.cause == "incomplete"
            if run.ending != FINISHED and not is_said:
                notes.append(f"{side} is incomplete: {run.ending}.")
        if len(a.steps) != len(b.steps):
            notes.append(f"A has {len(a.steps)} step(s) and B has {len(b.steps)}.")
        if a.first_step != b.first_step:
            notes.append(f"A's step {a.first_step} is compared with B's step {b.first_step}.")
        if (a.job, a.began, a.written) == (b.job, b.began, b.written):
            notes.append("A and B are copies of one record.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with no NaN or infinity in it."""
        records = [
            {"path": path, "steps": len(run.steps)}
            | {name: getattr(run, name) for name in ("script", "device", "ranks", "mesh", "dtypes")}
            | {"paddle": run.paddle, "is_complete": run.ending == FINISHED}
            for path, run in zip(self.paths, self.runs, strict=True)
        ]
        return {
            "agree": bool(self),
            "first": self.first and dataclasses.asdict(self.first),
            "records": records,
            "tolerances": dataclasses.asdict(self.tolerances),
            "notes": self._notes(),
            "measurements": [dict(vars(found)) for found in self.measurements],
        }

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write an SVG image of the differences, by layer and step."""
        if Path(path).suffix.lower() != ".svg":
            raise UsageError(f"The drawing is an SVG image, so {path} must end in .svg.")
        try:
            Path(path).write_bytes(drawing.svg(self.headline, self.runs[0], self.measurements))
        except OSError as error:
            raise UsageError(f"The drawing cannot be written: {error}.") from error

    def __str__(self) -> str:
        lines = [self.headline]
        if self.first:
            lines += [f"  {detail}" for detail in self.first.details]
            lines += [
                f"  {side} ran {x}" for side, x in zip("AB", self.first.ran or (), strict=False)
            ]
        lines += ["", *aligned(list(map(_described, "AB", self.paths, self.runs)))]
        lines += [*self._summary(), *self._differences(), *self._gaps()]
        if notes := self._notes():
            lines += ["", *notes]
        return "\n".join(map(printable, lines))

    __repr__ = __str__

    def _summary(self) -> list[str]:
        rows = []
        for kind in dict.fromkeys(found.kind for found in self.measurements):
            own = [found for found in self.measurements if found.kind == kind]
            counts = Counter(found.verdict for found in own)
            sized = [
                x for x in own if x.size is not None and x.allowed and x.verdict != NOT_COMPARED
            ]
            worst = max(sized, key=lambda x: (x.size or 0) / (x.allowed or 1), default=None)
            largest = f"{worst.size:.2g} of {worst.allowed:.2g} allowed" if worst else ""
            rows.append(
                (f"{kind}s", counts[AGREES], counts[DIFFERS], counts[NOT_COMPARED], largest)
            )
        titles = "", "agree", "differ", "not compared", "largest difference"
        return ["", *aligned([titles, *rows])] if rows else []

    def _differences(self) -> list[str]:
        differing = self._with(DIFFERS)
        rows = [
            (f"  step {x.step}", x.kind, x.name, x.reason if x.size is None else f"{x.size:.2g}")
            for x in differing[:_MOST_ROWS]
        ]
        more = [f"  and {len(differing) - _MOST_ROWS} more"] * (len(differing) > _MOST_ROWS)
        return (
            ["", "Differences, in the order of execution:", *aligned(rows), *more] if rows else []
        )

    def _gaps(self) -> list[str]:
        reasons: dict[tuple[str, str], dict[str, None]] = {}
        for found in self._with(NOT_COMPARED):
            reasons.setdefault((found.kind, found.reason), {})[found.name] = None
        lines = [f"  {kind} of {some_of(list(n))}: {why}" for (kind, why), n in reasons.items()]
        lines = ["", "Not compared:", *lines] if lines else []
        if loose := list(dict.fromkeys(x.name for x in self._with(AGREES) if not x.has_positions)):
            title = "Compared only by norm and sum, since the values' positions are not known:"
            lines += ["", title, f"  {some_of(loose)}"]
        return lines


def _described(side: str, path: str, run: RunRecord) -> tuple[str, ...]:
    mesh = ", ".join(f"{axis} {size}" for axis, size in run.mesh.items())
    ranks = f"{run.ranks} rank(s)" + f": {mesh}" * bool(mesh)
    return side, path, run.device, ranks, ", ".join(run.dtypes)
