"""The kit's samples for quantised weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from vendor_layers.core.quant_formats import BLOCK
from vendor_layers.ops.declaration import Axis, Choose, Draw, Family, Sample, leading_axes

DEQUANTIZE = ("int8", "nf4", "nf4_unaligned", "empty")
PRODUCT = (
    *("int8", "nf4", "bfloat16", "nf4_one_row", "nf4_unaligned", "bfloat16_upright_one_row"),
    "empty",
)


def _weight(draw: Draw, kind: str, rows: int, width: int, is_aligned: bool) -> dict[str, Any]:
    if kind == "bfloat16":
        return {"codes": draw(rows, width), "scales": None, "width": None, "starts": None}
    chance = np.random.default_rng([rows, width])
    if kind == "int8":
        codes, scales = chance.integers(-127, 128, (rows, width), np.int8), draw(rows, 1)
        return {"codes": codes, "scales": np.abs(scales), "width": None, "starts": None}
    offsets = np.array([0, 1, 38, 63, 64, 101], np.int32)
    starts = None if is_aligned else chance.choice(offsets, rows)
    return {
        "codes": chance.integers(0, 256, (rows, (width + 1) // 2), np.uint8),
        "scales": np.abs(draw(rows, -(-width // BLOCK) + 2 * (not is_aligned))),
        "width": width,
        "starts": starts,
    }


def _of_variant(variant: str, draw: Draw) -> dict[str, Any]:
    is_aligned = "unaligned" not in variant
    kind, rows = ("int8", 0) if variant == "empty" else (variant.partition("_")[0], 19)
    return _weight(draw, kind, rows, 128 if is_aligned else 77, is_aligned)


def _call(x: np.ndarray, weight: dict[str, Any], transpose: bool) -> Sample:
    codes, scales = weight.pop("codes"), weight.pop("scales")
    arguments = {"x": x, "codes": codes, "scales": scales, "transpose": transpose} | weight
    return Sample(arguments, ("codes", "scales"), wide=("scales",), bfloat16=("codes",))


def of_dequantize(variant: str, draw: Draw) -> Sample:
    return Sample(_of_variant(variant, draw), ("scales",), wide=("scales",))


def of_product(variant: str, draw: Draw) -> Sample:
    weight, transpose = _of_variant(variant, draw), "upright" not in variant
    width = weight["width"] or weight["codes"].shape[1]
    leading = (1,) if "one_row" in variant else (5, 2)
    return _call(draw(*leading, width if transpose else len(weight["codes"])), weight, transpose)


def _sized_weight(draw: Draw, choose: Choose, rows: int, width: int) -> Sample:
    weight = _weight(draw, choose("nf4", "int8"), rows, width, choose(True, False))
    return Sample(weight, ("scales",), wide=("scales",))


def _sized_product(draw: Draw, choose: Choose, tokens: int, rows: int, width: int) -> Sample:
    weight = _weight(draw, choose("nf4", "int8", "bfloat16"), rows, width, choose(True, False))
    transpose = choose(True, False)
    x = draw(*leading_axes(choose, tokens), width if transpose else rows)
    return _call(x, weight, transpose)


_AXES = {"rows": Axis((24, 9), 9_001), "width": Axis((128, 77), 9_001)}
DEQUANTIZE_FAMILY = Family(_AXES, _sized_weight)
PRODUCT_FAMILY = Family(
    {"tokens": Axis((1, 3, 9), 1_100), **_AXES},
    _sized_product,
    lambda tokens, rows, width: rows * width + tokens * (rows + width),
)
