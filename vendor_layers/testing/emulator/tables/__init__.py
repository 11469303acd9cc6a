"""Each chip's kernels and collectives, as `rebuild_table` read them from its vendor's source."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

Table = dict[str, dict[str, Any]]

# Each table, and what messages call its device.
TITLES = {
    "npu": "Ascend",
    "mlu": "Cambricon's MLU",
    "sdaa": "Tecorigin's SDAA",
    "gcu": "Enflame's GCU",
    "p800": "Kunlunxin's P800",
    "xpu2": "Kunlunxin's XPU2",
}


def path(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.json")


@functools.cache
def shipped(name: str) -> Table:
    return json.loads(path(name).read_text(encoding="utf-8"))


def as_text(table: Table) -> str:
    """JSON with a line for each kernel, so that its changes are easy to read."""

    def lines(part: dict[str, Any]) -> str:
        return ",\n".join(f"{json.dumps(key)}: {json.dumps(part[key])}" for key in sorted(part))

    parts = ",\n".join(f'"{title}": {{\n{lines(part)}\n}}' for title, part in table.items())
    return f"{{\n{parts}\n}}\n"
