"""How far apart two right runs may be. The coarsest dtype in either run decides."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from vendor_layers.errors import UsageError

# The distance from 1 to the next number, coarsest first.
SPACING = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "tfloat32": 2.0**-10, "float32": 2.0**-23}
_DRIFT_IN_GRADIENTS = 4.0  # how much more an error of the weights shows there than in the outputs
FOR_VECTORS = 2.0  # a few channels make up most of a norm's or a bias's gradient, and so its error


@dataclass(frozen=True)
class Tolerances:
    """Each bounds |a - b| / max(|a|, |b|).

    Attributes:
        later_outputs: For outputs once an update has magnified the first step's differences.
        updates: For an update whose values are weighted by the size of their gradients.
        plain_updates: For one as it is, in which Adam has magnified the noise of small gradients.
        row_bias: The share of a row's rounding error that all the rows may have in common.
    """

    dtype: str
    outputs: float
    later_outputs: float
    gradients: float
    updates: float
    plain_updates: float
    row_bias: float

    def after(self, drift: float) -> Tolerances:
        """For runs whose weights earlier steps have rightly moved this far apart, or less."""
        more = _DRIFT_IN_GRADIENTS * drift
        return replace(
            self,
            outputs=self.later_outputs + drift,
            gradients=self.gradients + more,
            updates=self.updates + more,
            plain_updates=self.plain_updates + more,
        )


_BY_DTYPE = (
    Tolerances("bfloat16", 0.05, 0.07, 0.15, 0.2, 0.7, 0.05),
    Tolerances("float16", 0.01, 0.02, 0.04, 0.06, 0.7, 0.05),
    Tolerances("tfloat32", 0.01, 0.02, 0.04, 0.06, 0.5, 0.05),
    Tolerances("float32", 1e-4, 1e-3, 2e-3, 4e-3, 0.05, 0.0),
)


def tolerances_for(dtypes: Collection[str], factor: float = 1.0) -> Tolerances:
    """A record keeps seven digits, so float64 is held to float32's."""
    is_number = isinstance(factor, int | float) and not isinstance(factor, bool)
    if not (is_number and 0 < factor < math.inf):
        raise UsageError(f"The tolerances' factor must be a number above 0, not {factor!r}.")
    found = next((row for row in _BY_DTYPE if row.dtype in dtypes), _BY_DTYPE[-1])
    names = "outputs", "later_outputs", "gradients", "updates", "plain_updates"
    return replace(found, **{name: getattr(found, name) * factor for name in names})


def spacing(*dtypes: str) -> float:
    return max(SPACING.get(dtype, SPACING["float32"]) for dtype in dtypes)
