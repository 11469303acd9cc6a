"""The ranks' timelines side by side, which tells waiting from transfer."""

from __future__ import annotations

import json
import os
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from vendor_layers.core.text_table import aligned
from vendor_layers.diagnostics.profiling.timeline import MOST_EVENTS
from vendor_layers.errors import UsageError

_KINDS = ("compute", "transfer", "waiting")
_LAYERS_SHOWN = 20


class Profile:
    """Prints as tables. `to_dict()` gives the seconds of every layer on every rank.

    A rank waits in a collective until the last of the others has entered it. The rest is transfer.
    """

    def __init__(self) -> None:
        self.ranks: dict[int, dict[str, Any]] = {}
        self._layers: dict[int, dict[str, Counter[str]]] = {}
        self._waited_for: Counter[int] = Counter()
        self._collectives: dict[int, list[tuple[str, str, int, int]]] = defaultdict(list)

    def fill(self, ranks: dict[int, dict[str, Any]]) -> None:
        self.ranks, latest = ranks, dict[str, tuple[int, int]]()
        for rank, timeline in ranks.items():
            for key, (_, _, start, _) in timeline["meetings"].items():
                latest[key] = max(latest.get(key, (0, 0)), (start, rank))
        for rank, timeline in ranks.items():
            layers = self._layers[rank] = defaultdict(Counter)
            for kind, field in (("compute", "compute"), ("transfer", "unmatched")):
                for name, time in timeline[field].items():
                    layers[name][kind] += time
            for key, (name, layer, start, end) in timeline["meetings"].items():
                arrival, last = latest[key]
                arrival = min(arrival, end)
                layers[layer].update(waiting=arrival - start, transfer=end - arrival)
                self._waited_for[last] += arrival - start
                waiting = [(f"waiting for rank {last}", "waiting", start, arrival)] * (last != rank)
                self._collectives[rank] += [*waiting, (name, "transfer", arrival, end)]

    def to_dict(self) -> dict[str, Any]:
        if not self.ranks:
            raise UsageError("A profile is ready after its block has ended without an error.")
        ranks: list[dict[str, Any]] = []
        for rank, layers in self._layers.items():
            seconds = {name: {k: times[k] / 1e9 for k in _KINDS} for name, times in layers.items()}
            totals = {kind: sum(times[kind] for times in seconds.values()) for kind in _KINDS}
            waited = {"waited_for": self._waited_for[rank] / 1e9}
            ranks.append({"rank": rank} | totals | waited | {"layers": seconds})
        slowest = max(ranks, key=lambda entry: entry["waited_for"])
        timelines = self.ranks.values()
        return {
            "ranks": ranks,
            "slowest": slowest["rank"] if slowest["waited_for"] else None,
            "is_cut": any(len(t["spans"]) >= MOST_EVENTS or t["unmatched"] for t in timelines),
        }

    def __str__(self) -> str:
        data, keys = self.to_dict(), (*_KINDS, "waited_for")
        ranks: list[tuple[object, ...]] = [("Rank", *_KINDS, "others waited for it")]
        ranks += [(entry["rank"], *(_ms(entry[key]) for key in keys)) for entry in data["ranks"]]
        by_layer: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        for entry in data["ranks"]:
            for name, times in entry["layers"].items():
                by_layer[re.sub(r"(?<=\.)\d+(?=\.)", "*", name), entry["rank"]].update(times)
        totals = Counter[str]()
        for (name, _), times in by_layer.items():
            totals[name] += sum(times.values())
        layers: list[tuple[object, ...]] = [("Layer, forward and backward", "rank", *_KINDS)]
        for name, _ in totals.most_common(_LAYERS_SHOWN):
            for rank in (rank for rank in self.ranks if (name, rank) in by_layer):
                layers.append((name, rank, *(_ms(by_layer[name, rank][kind]) for kind in _KINDS)))
        lines = [*aligned(ranks), "", *aligned(layers)]
        if data["slowest"] is not None:
            lines += ["", f"The others wait longest for rank {data['slowest']}."]
        if data["is_cut"]:
            lines.append(
                f"Past {MOST_EVENTS:,} events, the trace ends and waiting counts as transfer."
            )
        return "\n".join(lines)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """In the Trace Event format, with a process for each rank."""
        self.to_dict()
        zero, events = min(timeline["start"] for timeline in self.ranks.values()), []
        for rank, timeline in self.ranks.items():
            place: dict[str, Any] = {"pid": rank + 1, "tid": rank + 1}
            events.append(
                place | {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}}
            )
            spans = [*timeline["spans"], *self._collectives[rank]]
            for name, kind, start, end in sorted(spans, key=lambda span: (span[2], -span[3])):
                first, last = (start - zero) // 1000, (end - zero) // 1000
                events.append(
                    place | {"ph": "X", "name": name, "cat": kind, "ts": first, "dur": last - first}
                )
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"
