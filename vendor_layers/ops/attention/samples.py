"""The calls with which the kit checks `attention`."""

from __future__ import annotations

from typing import Any

import numpy as np

from vendor_layers.ops.declaration import Axis, Choose, Draw, Family, Sample, graded

_PLAIN: dict[str, Any] = {
    "batch": 2,
    "queries": 19,
    "keys": 70,  # more than one block of the CPU kernel
    "heads": 4,
    "key_heads": 2,
    "width": 16,
    "causal": True,
    "scale": None,
}
_SQUARE = {"queries": 70, "batch": 1}
_OPEN = {"causal": False}
# What each variant changes.
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {**_SQUARE, **_OPEN, "batch": 2, "heads": 2, "width": 64},
    "causal": {**_SQUARE, "heads": 2, "width": 64},
    "grouped": {**_SQUARE, "heads": 6},
    "one_key_head": {**_OPEN, "key_heads": 1},
    "wide_head": {"queries": 9, "keys": 9, "width": 128},
    "decoding": {"queries": 3},
    "one_query": {"queries": 1, "width": 64},
    "more_queries": {"queries": 70, "keys": 19},
    "scaled": {**_SQUARE, "scale": 0.4},
    "negative_scale": {"scale": -0.25},
    "zero_scale": {"scale": 0.0},
    "odd_width": {"width": 20},
    "wider_values": {"value_width": 24},
    "narrower_values": {**_OPEN, "value_width": 8},
    "long": {"batch": 1, "queries": 260, "keys": 260, "heads": 1, "key_heads": 1},
    "huge": {"batch": 1, "queries": 2100, "keys": 2100, "heads": 1, "key_heads": 1, "width": 8},
    "boolean_mask": {**_SQUARE, "batch": 2},
    "mask_per_head": {},
    "bias_per_head": {},
    "padding_mask": _OPEN,
    "left_padding": {"keys": 300, "queries": 5},
    "one_query_masked": {"queries": 1},
    "query_mask": _OPEN,
    "additive_mask": {**_SQUARE, **_OPEN},
    "float32_mask": {},
    "finite_mask": _OPEN,
    "trained_mask": {},
    "blind_query": _OPEN,
    "blind_additive": _OPEN,
    "large": {},
    "large_products": {"queries": 9, "keys": 9, "width": 128},
    "very_negative": {},
    "sharp": _OPEN,
    "graded": {**_OPEN, "batch": 6, "queries": 5, "keys": 19, "width": 32},
    "strided": _SQUARE,
}


def _mask(variant: str, draw: Draw, batch: int, heads: int, queries: int, keys: int) -> Any:
    if variant in ("long", "huge"):
        return None
    full = draw(batch, heads, queries, keys)
    seen = full > -0.5
    if "blind" in variant:
        seen[0, :, 5] = False
    masks = {
        "boolean_mask": seen[:, :1] | np.eye(queries, keys, dtype=bool),
        "mask_per_head": seen,
        "bias_per_head": 3 * full[:1],
        "padding_mask": np.arange(keys) < np.linspace(keys, 9, batch).reshape(-1, 1, 1, 1),
        # Whole blocks of keys are hidden before the first that is seen.
        "left_padding": np.arange(keys) >= np.linspace(3, keys - 9, batch).reshape(-1, 1, 1, 1),
        "one_query_masked": seen,
        "query_mask": seen[..., :1],
        "additive_mask": np.where(np.tri(queries, keys, dtype=bool), full[0, 0], -np.inf),
        "float32_mask": full / 3 + 40,
        "finite_mask": np.where(seen, 0.0, -1e4),
        "trained_mask": full[:1],
        "blind_query": seen[:, :1],
        "blind_additive": np.where(seen, full, -np.inf),
        # The exponentials overflow, or vanish, unless each row's own peak is taken out.
        "large": np.full((1, keys), 96.0),
        "very_negative": np.where(seen[..., :1], 0.0, -128.0) + np.zeros(keys),
    }
    return masks.get(variant)


def sample(variant: str, draw: Draw) -> Sample:
    given = _PLAIN | VARIANTS[variant]
    batch, queries, keys, heads = (given[name] for name in ("batch", "queries", "keys", "heads"))
    values = (batch, keys, given["key_heads"], given.get("value_width", given["width"]))
    spread = 30.0 if variant == "sharp" else 1.0
    arguments = {
        "query": draw(batch, queries, heads, given["width"], scale=spread),
        "key": draw(*values[:3], given["width"]),
        "value": graded(draw, *values) if variant == "graded" else draw(*values),
        "causal": given["causal"],
        "mask": _mask(variant, draw, batch, heads, queries, keys),
        "scale": given["scale"],
    }
    if variant == "large_products":  # beyond float16 until they are scaled
        arguments["query"][..., :4] = arguments["key"][..., :4] = 130
    return Sample(
        arguments,
        constant=() if variant == "trained_mask" else ("mask",),
        wide=("mask",) if variant == "float32_mask" else (),
        by_row=variant == "graded",
    )


def _sized(
    draw: Draw,
    choose: Choose,
    batch: int,
    queries: int,
    keys: int,
    key_heads: int,
    group: int,
    width: int,
) -> Sample:
    heads = key_heads * group
    if choose(False, False, True) and batch * heads * max(queries, keys) ** 2 < 300_000:
        queries = keys = max(queries, keys)
    bias = draw(*[choose(size, size, 1) for size in (batch, heads, queries)], keys)
    value_width = choose(width, width, width, width + 3, (width + 1) // 2)
    arguments = {
        "query": draw(batch, queries, heads, width),
        "key": draw(batch, keys, key_heads, width),
        "value": draw(batch, keys, key_heads, value_width),
        "causal": choose(False, True),
        "mask": choose(None, None, bias > -0.7, np.where(bias > -1, bias, -np.inf)),
        "scale": choose(None, None, 0.7 * width**-0.5),
    }
    return Sample(arguments, constant=("mask",), wide=choose((), ("mask",)))


def _elements(batch: int, queries: int, keys: int, key_heads: int, group: int, width: int) -> int:
    return batch * key_heads * group * (queries * keys + (queries + keys) * width)


_AXES = {
    "batch": Axis((1, 2), 4097),
    "queries": Axis((5, 2, 18)),
    "keys": Axis((5, 4, 19)),
    "key_heads": Axis((2, 1, 3), 257),
    "group": Axis((1, 2, 3), 129),
    "width": Axis((64, 8, 4, 20), 1025),
}
FAMILY = Family(_AXES, _sized, _elements)
