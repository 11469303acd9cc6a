"""Which gradients share an all-reduce. Needs only their sizes."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UsageError

DEFAULT_BUCKET_BYTES = 25 * 2**20


def plan_buckets(
    sizes: Sequence[int],
    bucket_size: int | None = None,
    indices: Sequence[int] | None = None,
    percentages: Sequence[float] | None = None,
) -> list[range]:
    """Runs of parameter indices that cover all of `sizes`, in order. None is empty."""
    if sum(choice is not None for choice in (bucket_size, indices, percentages)) > 1:
        raise UsageError("Give only one of bucket_size, bucket_indices and bucket_percentages.")
    if indices is not None:
        ends = _ends_at_indices(indices, len(sizes))
    elif percentages is not None:
        ends = _ends_at_percentages(percentages, sizes)
    else:
        limit = DEFAULT_BUCKET_BYTES if bucket_size is None else bucket_size
        ends = _ends_at_size(whole_number("bucket_size", limit), sizes)
    bounds = sorted({0, *ends, len(sizes)})
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def _as_list(name: str, values: Any, example: str) -> list[Any]:
    if not isinstance(values, list | tuple | range) or not values:
        raise UsageError(f"{name} must be a non-empty list such as {example}, not {values!r}.")
    return list(values)


def _ends_at_size(limit: int, sizes: Sequence[int]) -> list[int]:
    # Filled from the last parameter, whose gradient comes first.
    ends, filled = [], 0
    for index in reversed(range(len(sizes))):
        if filled and filled + sizes[index] > limit:
            ends.append(index + 1)
            filled = 0
        filled += sizes[index]
    return ends


def _ends_at_indices(indices: Sequence[int], count: int) -> list[int]:
    values = _as_list("bucket_indices", indices, "[3, 11]")
    lasts = [whole_number("Each of bucket_indices", value, 0) for value in values]
    if any(earlier >= later for earlier, later in itertools.pairwise(lasts)):
        raise UsageError(f"bucket_indices must be in increasing order, not {lasts}.")
    if lasts[-1] >= count:
        raise UsageError(
            f"bucket_indices has {lasts[-1]}, but the model's {count} parameters are numbered "
            f"0 to {count - 1}."
        )
    return [last + 1 for last in lasts]


def _ends_at_percentages(percentages: Sequence[float], sizes: Sequence[int]) -> list[int]:
    shares = _as_list("bucket_percentages", percentages, "[60, 30, 10]")
    for share in shares:
        if isinstance(share, bool) or not isinstance(share, numbers.Real) or not float(share) > 0:
            raise UsageError(f"Each of bucket_percentages must be above 0, not {share!r}.")
    if not math.isclose(sum(shares), 100, abs_tol=0.1):
        raise UsageError(f"bucket_percentages must add up to 100, not {sum(shares):g}.")
    totals = [0, *itertools.accumulate(sizes)]
    targets = [totals[-1] * share / 100 for share in itertools.accumulate(shares[:-1])]
    return [min(range(len(totals)), key=lambda end: abs(totals[end] - at)) for at in targets]
