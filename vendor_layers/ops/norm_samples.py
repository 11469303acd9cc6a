"""What the samples of the normalisations share."""

from __future__ import annotations

import numpy as np

from vendor_layers.ops.declaration import Axis, Choose, Draw, graded

AXES = {"rows": Axis((4, 1, 3, 18)), "width": Axis((64, 5, 24, 130))}
VARIANTS = (
    *("tiny", "tiny_epsilon", "no_epsilon", "graded"),
    *("zero_row", "large_mean", "outlier", "huge"),
)
_EPSILONS = {"tiny": 1e-6, "tiny_epsilon": 1e-12, "no_epsilon": 0.0, "graded": 1e-5}
# The square of a large value overflows float16. Tiny ones are of the size of epsilon's root.
_SCALES = {"large": 2000.0, "tiny": 1e-3, "tiny_epsilon": 5e-4, "no_epsilon": 5e-4}


def normalised_shape(variant: str) -> tuple[int, ...]:
    return {"odd_width": (37,), "two_axes": (3, 16), "huge": (1024,)}.get(variant, (64,))


def epsilon_of(variant: str) -> float:
    return _EPSILONS.get(variant, 1e-2)


def input_of(variant: str, draw: Draw) -> np.ndarray:
    shape = ({"empty": 0, "huge": 2051}.get(variant, 35), 2, *normalised_shape(variant))
    if variant == "graded":
        return graded(draw, *shape)
    x = draw(*shape, scale=_SCALES.get(variant, 1.0))
    if variant == "zero_row":
        x[3] = 0
    elif variant == "outlier":
        x[..., 17] *= 512
    elif variant == "large_mean":  # the mean of squares less the squared mean has no digits left
        x = 4 * x + 8192
    return x


def choose_epsilon(choose: Choose, width: int) -> float:
    """In a very narrow row, the gradient cancels down to what epsilon leaves of it."""
    epsilon = choose(1e-6, 1e-5, 0.25)
    return epsilon if width > 4 else 1.0
