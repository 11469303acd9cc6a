"""What was chosen, and why."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import paddle

from vendor_layers import __version__, patching
from vendor_layers.backend import OPERATIONS, Refusal
from vendor_layers.core import settings
from vendor_layers.core.text_table import aligned
from vendor_layers.layers import PORTABLE
from vendor_layers.mesh.axes import DATA, EXPERT_DATA, TENSOR, TENSOR_X, current_mesh
from vendor_layers.offload import ledger
from vendor_layers.paddle_internals import loopback
from vendor_layers.paddle_internals.layers import MISSING_SEQUENCE_LAYERS
from vendor_layers.resolver import resolve
from vendor_layers.resolver.dispatcher import Dispatcher

_ORIGINS_SHOWN = 4
_MESH_ROWS_SHOWN = 17


class Report:
    """Prints as tables; `to_dict()` gives the same as plain data."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data
        self.device: str = data["device"]
        self.backend: str = data["backend"]

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._data)

    def __str__(self) -> str:
        data = self._data
        emulated = " (emulated: this says nothing about real hardware)" if data["emulated"] else ""
        sections = [
            f"vendor_layers {data['version']} on Paddle {data['paddle']}\n"
            f"device   {data['device']}{emulated}\nbackend  {data['backend']}",
            _table("Mesh", _mesh_rows(data["mesh"])),
            _table("Backends", [(b["name"], b["status"], _why(b)) for b in data["backends"]]),
            _table("Patches", _patch_rows(data["patches"])),  # long, so above what readers seek
            _table("Layers", [_row(*item) for item in data["layers"].items()]),
            _table("Operations", [_row(*item) for item in data["operations"].items()]),
            _table("Methods", list(map(_method_row, data["methods"]))),
            _table("Collectives", [(c["ranks"], c["transport"]) for c in data["collectives"]]),
            _table("Offloading", [(name, o["summary"]) for name, o in data["offload"].items()]),
            _table("Fallbacks", [row for f in data["fallbacks"] for row in _fallback_rows(f)]),
            _table("Notes", [(note,) for note in data["notes"]]),
        ]
        return "\n\n".join(filter(None, sections))

    __repr__ = __str__


def _mesh_rows(mesh: dict[str, Any]) -> list[tuple[str, ...]]:
    """The ranks as a table: across, the axis along which they are neighbours; down, the others."""
    if not mesh["axes"]:
        return []
    *down, (across, width) = mesh["axes"].items()
    rows = [("", *(f"{across} {place}" for place in range(width)))]
    for row, places in enumerate(itertools.product(*[range(size) for _, size in down])):
        label = ", ".join(f"{axis} {place}" for (axis, _), place in zip(down, places, strict=True))
        ranks = range(row * width, (row + 1) * width)
        rows.append((label, *(f"rank {n}" + " (this)" * (n == mesh["rank"]) for n in ranks)))
    if (hidden := len(rows) - _MESH_ROWS_SHOWN) > 1:
        rows[_MESH_ROWS_SHOWN:] = [(f"and {hidden} more rows", *[""] * width)]
    return rows


def _mesh() -> dict[str, Any]:
    """Only axes of several ranks. One that is not divided keeps its own name."""
    mesh = current_mesh()
    whole = {EXPERT_DATA: DATA} | ({TENSOR_X: TENSOR} if mesh.degrees.tp_y == 1 else {})
    axes = {whole.get(axis, axis): size for axis, size in mesh.dimensions().items() if size > 1}
    return {"axes": axes, "rank": paddle.distributed.get_rank()}


def _why(entry: dict[str, Any]) -> str:
    return f"{entry['reason']}. {entry['remedy']}".strip() if entry["reason"] else ""


def _row(name: str, entry: dict[str, Any]) -> tuple[str, ...]:
    calls = f"{count} call{'s' * (count > 1)}" if (count := entry.get("calls")) else ""
    return name, entry["implementation"], calls or _why(entry)


def _method_row(entry: dict[str, Any]) -> tuple[str, ...]:
    return entry["subject"], entry["method"], f"{entry['count']}x", f"because {entry['reason']}."


def _fallback_rows(entry: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [(entry["subject"], f"{entry['count']}x", _why(entry))]
    for word, counts in (("in", entry["layers"]), ("from", entry["lines"])):
        rows += [("", f"{n}x", f"{word} {name}") for name, n in [*counts.items()][:_ORIGINS_SHOWN]]
        if (more := len(counts) - _ORIGINS_SHOWN) > 0:
            rows.append(("", "", f"and {word} {more} more, which to_dict() lists"))
    return rows


def _patch_rows(patches: list[dict[str, str]]) -> list[tuple[str, str]]:
    """Those in force one by one, and those that wait by library: most are never imported."""
    waiting = Counter(p["target"].partition(".")[0] for p in patches if p["status"] == "pending")
    return [(p["status"], p["target"]) for p in patches if p["status"] != "pending"] + [
        ("pending", f"{count} in {library}, until their modules are imported")
        for library, count in waiting.items()
    ]


def _table(title: str, rows: Sequence[Sequence[object]]) -> str:
    lines = [f"  {line}" for line in aligned(rows)]
    return "\n".join([title, *lines]) if lines else ""


def _refusal(refusal: object) -> dict[str, str]:
    known = refusal if isinstance(refusal, Refusal) else Refusal("")
    return {"reason": known.reason, "remedy": known.remedy}


def _layer(dispatcher: Dispatcher, name: str) -> dict[str, str]:
    answer = dispatcher.backend.layer(name, PORTABLE[name])
    chosen = PORTABLE[name] if isinstance(answer, Refusal) else answer
    return {"implementation": f"{chosen.__module__}.{chosen.__qualname__}", **_refusal(answer)}


def _operation(dispatcher: Dispatcher, name: str) -> dict[str, Any]:
    answer = dispatcher.implementations[name]
    chosen = answer if isinstance(answer, str) else "portable"
    return {"implementation": chosen, "calls": dispatcher.calls[name], **_refusal(answer)}


def explain() -> Report:
    """The device, the mesh, each backend's verdict, what runs each operation, and every fallback.

    Call it after a training step to see the fallbacks of that step's own calls too.
    """
    dispatcher = resolve()
    notes = list(dispatcher.backend.notes())
    if refusal := dispatcher.training_refusal:
        notes.append(f"This device cannot train: {refusal.reason}.")
    notes += [f"{name} is set, but nothing reads it." for name in settings.unread_variables()]
    if not loopback.is_one_host():
        notes.append(
            "The job may span hosts, so its TCP stores listen on every interface, with no "
            "authentication. Keep it on a network that you trust."
        )
    if MISSING_SEQUENCE_LAYERS:
        notes.append(
            f"Paddle's sequence-parallel module is missing ({MISSING_SEQUENCE_LAYERS}). Our "
            "sequence layers work, but are not subclasses of its classes."
        )
    return Report(
        {
            "version": __version__,
            "paddle": paddle.__version__,
            "device": dispatcher.device,
            "device_index": dispatcher.device_index,
            "emulated": settings.emulated() is not None,
            "backend": dispatcher.backend.name,
            "mesh": _mesh(),
            "backends": [
                {"name": verdict.name, "status": verdict.status, **_refusal(verdict.refusal)}
                for verdict in dispatcher.verdicts
            ],
            "layers": {name: _layer(dispatcher, name) for name in PORTABLE},
            "operations": {name: _operation(dispatcher, name) for name in OPERATIONS},
            "methods": [
                {"subject": subject, "method": method, "count": count, "reason": reason}
                for (subject, method, reason), count in dispatcher.choices.items()
            ],
            "collectives": [
                {"ranks": list(group.ranks), "transport": comm.transport}
                for group, comm in dispatcher.communicators.items()
            ],
            "fallbacks": [
                {
                    "subject": subject,
                    "count": count,
                    **_refusal(refusal),
                    "layers": dict(dispatcher.fallbacks.layers[subject, refusal]),
                    "lines": dict(dispatcher.fallbacks.lines[subject, refusal]),
                }
                for (subject, refusal), count in dispatcher.fallbacks.counts.items()
            ],
            "offload": ledger.entries(),
            "patches": patching.applied(),
            "notes": notes,
        }
    )
