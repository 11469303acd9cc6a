"""The calls with which the kit checks `packed_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vendor_layers.ops.declaration import Axis, Choose, Draw, Family, Sample

# `rows` has the lengths of each row's documents. Their ids alternate, so that ids come again.
_PLAIN: dict[str, Any] = {
    "rows": ((5, 66, 1, 18), (30, 48, 12)),
    "heads": 4,
    "key_heads": 2,
    "width": 16,
    "causal": True,
    "scale": None,
    "window": None,
}
_ONE_HEAD = {"heads": 1, "key_heads": 1}
_WINDOW = {"rows": None, "queries": 90, "keys": 90, "window": 7}
# What each variant changes.
VARIANTS: dict[str, dict[str, Any]] = {
    "documents": {"causal": False, "heads": 2, "width": 64},
    "causal": {},
    "equal_lengths": {"rows": ((16,) * 4,), "key_heads": 1},
    "single_tokens": {"rows": ((1,) * 9, (9,), (1, 7, 1))},
    "block_edges": {**_ONE_HEAD, "rows": ((64, 128, 63, 65),)},
    "scaled": {"scale": 0.4},
    "wider_values": {"width": 20, "value_width": 24},
    "boolean_mask": {},
    "padding_mask": {"causal": False},
    "trained_mask": {"window": 20},
    "window": _WINDOW,
    "window_of_one": {**_WINDOW, "window": 1},
    "wide_window": {**_WINDOW, **_ONE_HEAD, "queries": 330, "keys": 330, "window": 130},
    "window_decoding": {**_WINDOW, "queries": 3},
    "window_more_queries": {**_WINDOW, "keys": 19},
    "window_in_documents": {"window": 20},
    "huge": {**_ONE_HEAD, "rows": ((1100, 3, 997),), "width": 8},
    "strided": {},
}


def _ids(rows: Sequence[Sequence[int]]) -> np.ndarray:
    return np.stack([(np.arange(len(lengths)) % 2).repeat(lengths) for lengths in rows])


def sample(variant: str, draw: Draw) -> Sample:
    given = _PLAIN | VARIANTS[variant]
    ids = None
    if given["rows"] is not None:  # in an order that changes, so that stale offsets show
        ids = _ids([np.take(row, draw(len(row)).argsort()).tolist() for row in given["rows"]])
    batch, queries = (2, given["queries"]) if ids is None else ids.shape
    keys = given["keys"] if ids is None else queries
    heads, width = given["heads"], given["width"]
    mask = None
    if variant == "padding_mask":
        mask = np.arange(keys) < np.linspace(keys, 9, batch).reshape(-1, 1, 1, 1)
    elif variant == "boolean_mask":
        mask = draw(batch, heads, queries, keys) > -0.5
    elif variant == "trained_mask":
        mask = draw(1, heads, queries, keys)
    arguments = {
        "query": draw(batch, queries, heads, width),
        "key": draw(batch, keys, given["key_heads"], width),
        "value": draw(batch, keys, given["key_heads"], given.get("value_width", width)),
        "causal": given["causal"],
        "mask": mask,
        "scale": given["scale"],
        "segment_ids": ids,
        "window": given["window"],
    }
    return Sample(arguments)


def _sized(draw: Draw, choose: Choose, batch: int, documents: int, length: int) -> Sample:
    """`length` is that of the longest document. Each row has its documents in another order."""
    key_heads, group, width = choose(1, 2), choose(1, 2), choose(64, 8, 20)
    lengths = [length, *((length * n * 5 // 8) % length + 1 for n in range(1, documents))]
    ids = _ids([np.roll(lengths, row).tolist() for row in range(batch)])
    tokens, causal = ids.shape[1], choose(True, True, False)
    window = choose(None, None, length // 2 + 1, 3)
    arguments = {
        "query": draw(batch, tokens, key_heads * group, width),
        "key": draw(batch, tokens, key_heads, width),
        "value": draw(batch, tokens, key_heads, width),
        "causal": causal,
        "mask": choose(None, None, None, draw(batch, 1, 1, tokens) > -0.7),
        "scale": choose(None, None, 0.7 * width**-0.5),
        "segment_ids": ids,
        "window": window if causal else None,
    }
    return Sample(arguments)


def _elements(batch: int, documents: int, length: int) -> int:
    tokens = documents * (length + 1) // 2 + length // 2
    return 2 * batch * tokens * (tokens + 64)


_AXES = {
    "batch": Axis((1, 2), 65),
    "documents": Axis((3, 2), 513),
    "length": Axis((5, 2, 19), 513),
}
FAMILY = Family(_AXES, _sized, _elements)
