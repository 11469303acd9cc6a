"""Draws a comparison: a row for each layer, with its outputs, gradients and updates by step."""

from __future__ import annotations

import math
from collections import defaultdict
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from vendor_layers.diagnostics.alignment.contents import (
    EVALUATION,
    GRADIENT,
    OF_PARAMETERS,
    OUTPUT,
    UPDATE,
    WEIGHT,
    RunRecord,
    printable,
)
from vendor_layers.diagnostics.alignment.measuring import DIFFERS, NOT_COMPARED, Measurement

_KINDS = WEIGHT, EVALUATION + OUTPUT, OUTPUT, GRADIENT, UPDATE
_ROW, _CELL, _GAP, _LETTER, _MARGIN, _TOP = 16, 72, 10, 6.7, 12, 96
# The most that each shade stands for, as a multiple of the tolerance; its fill; and its ink.
_SHADES = (
    (0.1, "#e3eef8", "#222", "under a tenth"),
    (1.0, "#a6cbe8", "#222", "within tolerance"),
    (10.0, "#fdbf86", "#222", "above it"),
    (math.inf, "#b3261e", "#fff", "over ten times, or NaN"),
    (math.nan, "#dddddd", "#555", "not compared"),
)


def _excess(found: Measurement) -> float:
    if found.verdict == NOT_COMPARED:
        return -1.0
    return math.inf if found.size is None or not found.allowed else found.size / found.allowed


def _text(parent: Element, x: float, y: float, text: str, **style: str) -> None:
    attributes = {name.replace("_", "-"): value for name, value in style.items()}
    SubElement(parent, "text", attributes, x=f"{x:g}", y=f"{y:g}").text = printable(text)


def _box(parent: Element, x: float, y: float, width: float, fill: str) -> None:
    size = {"width": f"{width:g}", "height": str(_ROW - 1)}
    SubElement(parent, "rect", size, x=f"{x:g}", y=f"{y:g}", fill=fill)


def _cell(parent: Element, x: float, y: float, members: list[Measurement]) -> None:
    """It shows the worst of a layer's tensors, and lists them all under the pointer."""
    worst, group = max(members, key=_excess), SubElement(parent, "g")
    lines = (
        f"{m.name}: {m.verdict}"
        + ("" if m.size is None else f", {m.size:.2g} of {m.allowed:.2g} allowed")
        + f" ({m.reason})" * bool(m.reason)
        for m in members
    )
    SubElement(group, "title").text = "\n".join(map(printable, lines))
    shades = (shade for shade in _SHADES if 0 <= _excess(worst) <= shade[0])
    _, fill, ink, _ = next(shades, _SHADES[-1])
    _box(group, x, y, _CELL - 1, fill)
    label = f"{worst.size:.1e}" if worst.size else "0"
    if worst.size is None:
        label = "not finite" if worst.verdict == DIFFERS else "-"
    _text(group, x + _CELL / 2, y + _ROW - 5, label, fill=ink, text_anchor="middle")


def svg(headline: str, run: RunRecord, measurements: list[Measurement]) -> bytes:
    cells: defaultdict[tuple[str, int, str], list[Measurement]] = defaultdict(list)
    order = {name: facts.order for name, facts in run.layers.items()}
    for found in measurements:
        facts = run.parameters.get(found.name) if found.kind in OF_PARAMETERS else None
        cells[facts.layer if facts else found.name, found.step, found.kind].append(found)
        if facts:
            order.setdefault(facts.layer, facts.order)
    rows = sorted(dict.fromkeys(key[0] for key in cells), key=lambda n: order.get(n, [math.inf]))
    columns = sorted({key[1:] for key in cells}, key=lambda key: (key[0], _KINDS.index(key[1])))
    left = 2 * _MARGIN + _LETTER * max((len(printable(name)) for name in rows), default=0)
    lefts = [
        left + n * _CELL + (step - columns[0][0]) * _GAP for n, (step, _) in enumerate(columns)
    ]
    width = max(max(lefts, default=0) + _CELL, _LETTER * 1.2 * len(headline), 760) + 2 * _MARGIN
    size = {"width": f"{width:.0f}", "height": str(_TOP + _ROW * len(rows) + _MARGIN)}
    image = Element("svg", size | {"font-family": "monospace", "font-size": "11"})
    image.set("xmlns", "http://www.w3.org/2000/svg")
    SubElement(image, "rect", size, fill="#fff")
    _text(image, _MARGIN, 22, headline, font_size="13", font_weight="bold")
    x = float(_MARGIN)
    for _, fill, _, meaning in _SHADES:
        _box(image, x, 34, _ROW, fill)
        _text(image, x + _ROW + 4, 45, meaning)
        x += _ROW + 20 + _LETTER * len(meaning)
    for number, ((step, kind), x) in enumerate(zip(columns, lefts, strict=True)):
        if not number or columns[number - 1][0] != step:
            _text(image, x, _TOP - 22, f"step {step}", font_weight="bold")
        _text(image, x + _CELL / 2, _TOP - 6, kind.split()[0], text_anchor="middle")
    for number, name in enumerate(rows):
        y = _TOP + number * _ROW
        _text(image, _MARGIN, y + _ROW - 5, name)
        for column, x in zip(columns, lefts, strict=True):
            if members := cells.get((name, *column)):
                _cell(image, x, y, members)
    return ElementTree.tostring(image, "utf-8", xml_declaration=True)
