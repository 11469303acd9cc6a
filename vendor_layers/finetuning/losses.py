"""A run's losses: a file of JSON lines, and its plot."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

_SERIES = {"loss": ("training", "#1f77b4"), "held_out_loss": ("held out", "#d95f02")}
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 690, 40, 350
_MOST_POINTS = 1000


def read(path: Path) -> list[dict[str, Any]]:
    """Without a last line that a kill has cut short."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def append(path: Path, entry: dict[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(entry) + "\n")


def forget_after(path: Path, step: int) -> None:
    """The steps since the last checkpoint are taken again."""
    lines = path.read_bytes().split(b"\n")[:-1]
    os.truncate(path, sum(len(line) + 1 for line in lines if json.loads(line)["step"] <= step))


def _ticks(low: float, high: float, least_gap: float) -> np.ndarray:
    """Round numbers, from `low` or below to `high` or above."""
    rough = max((high - low) / 6, least_gap)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return np.arange(first, max(math.ceil(high / gap), first + 1) + 1) * gap


def plot(entries: list[dict[str, Any]]) -> str:
    """As SVG. A long run is drawn as the means of runs of steps."""
    series = {}
    for key in _SERIES:
        if points := [(entry["step"], entry[key]) for entry in entries if key in entry]:
            runs = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
            series[key] = np.array([run.mean(0) for run in runs])
    values = np.concatenate(list(series.values()))[:, 1]
    steps, levels = _ticks(0, entries[-1]["step"], 1), _ticks(values.min(), values.max(), 1e-3)

    def x_of(step: float) -> float:
        return round(float(np.interp(step, steps[[0, -1]], [_LEFT, _RIGHT])), 1)

    def y_of(loss: float) -> float:
        return round(float(np.interp(loss, levels[[0, -1]], [_BOTTOM, _TOP])), 1)

    def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#333") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = ['<rect width="720" height="400" fill="white"/>']
    parts += [text((_LEFT + _RIGHT) / 2, 390, "Step"), text(_LEFT, 22, "Loss per token", "start")]
    parts += [text(x_of(step), _BOTTOM + 20, f"{step:.0f}") for step in steps]
    for level in levels:
        parts.append(f'<path d="M{_LEFT} {y_of(level)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(text(_LEFT - 8, y_of(level) + 4, f"{level:g}", "end"))
    for index, (key, means) in enumerate(series.items()):
        (name, colour), places = _SERIES[key], [(x_of(x), y_of(y)) for x, y in means]
        line = " ".join(f"{x},{y}" for x, y in places)
        parts.append(
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        )
        if len(places) <= 50:
            parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in places]
        parts.append(text(_RIGHT - 90 * index, 22, name, "end", colour))
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="720" height="400" viewBox="0 0 720 400" '
        'font-family="sans-serif" font-size="13">\n' + "\n".join(parts) + "\n</svg>\n"
    )
