"""How far a result may be from its reference, and what to say when it is further."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from vendor_layers.ops.declaration import TOLERANCES
from vendor_layers.testing.kit.arrays import FORMATS, at_least_float32

_SHORT_SUM = 1024
# A row's largest value is below the whole result's by chance alone, and its errors are not.
_ROW_SLACK = 4


def summing_tolerance(dtype: str, terms: int) -> float:
    """For an accumulator of at least float32, whose roundings add up as a random walk does."""
    return TOLERANCES[at_least_float32(dtype)] * math.sqrt(max(1, terms / _SHORT_SUM))


def largest(values: np.ndarray, by_row: bool = False) -> Any:
    """The largest finite magnitude: of all, or if `by_row` of each row, with some slack."""
    sizes = np.abs(values)
    if not np.isfinite(most := sizes.max(initial=0)):
        sizes = np.where(np.isfinite(sizes), sizes, 0)
        most = sizes.max(initial=0)
    if by_row and values.ndim > 1:
        return np.minimum(most, _ROW_SLACK * sizes.max(-1, keepdims=True, initial=0))
    return most


def mismatch(
    values: np.ndarray, expected: np.ndarray, allowed: Any, dtype: str
) -> tuple[float, str | None]:
    """The worst error over the largest value, and the finding if some error is not `allowed`.

    Integers must be equal. A NaN or an infinity must be where the reference has one.
    """
    if not np.any(allowed) and np.array_equal(values, expected):
        return 0.0, None
    scale = float(largest(expected.astype(np.float64, copy=False))) or 1.0
    errors = np.abs(np.subtract(values, expected, dtype=np.float64))
    wrong = ~(errors <= allowed + FORMATS[dtype].least) if dtype in FORMATS else values != expected
    if not wrong.any():
        return float(errors.max()) / scale, None
    if dtype in FORMATS:
        overflown = np.where(np.abs(expected) > FORMATS[dtype].most, expected * np.inf, expected)
        alike = (values == overflown) | (np.isnan(expected) & ~np.isfinite(values))
        wrong, errors = wrong & ~alike, np.where(alike, 0, errors)
    errors = np.where(np.isnan(errors), np.inf, errors)
    if not wrong.any():
        return float(errors.max()) / scale, None
    place = np.unravel_index(np.where(wrong, errors, -1).argmax(), wrong.shape)
    limit = np.broadcast_to(allowed, wrong.shape)[place] / scale
    return float(errors.max()) / scale, (
        f"is off by {errors[place] / scale:.2g} (allowed: {limit:.2g}) in {wrong.sum()} of "
        f"{wrong.size} values: {list(map(int, place))} is {_shown(values[place])}, "
        f"not {_shown(expected[place])}"
    )


def _shown(value: Any) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)
