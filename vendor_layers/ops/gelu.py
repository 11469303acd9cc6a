"""The Gaussian error linear unit."""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Shard

from vendor_layers.errors import UsageError
from vendor_layers.ops.arguments import require_floats, zeros_from
from vendor_layers.ops.declaration import (
    Axis,
    Choose,
    Draw,
    Family,
    Operation,
    Reference,
    Sample,
    graded,
    leading_axes,
)
from vendor_layers.ops.sharding import Strategy
from vendor_layers.tensors.dtypes import cast, widened

# Paddle's spellings, and PyTorch's.
_IS_APPROXIMATE = {False: False, True: True, "none": False, "tanh": True}
_CUBIC = 0.044715
_SATURATED = 20.0  # beyond it, the gate is 0 or 1 even in float64


def _strategies(ranks: int, x: Tensor, approximate: bool | str = False) -> list[Strategy]:
    return [Strategy([Shard(axis)], [Shard(axis)]) for axis in range(x.ndim)]


def _portable(x: Tensor, approximate: bool) -> Tensor:
    wide = widened(x)
    if not approximate:
        return cast(paddle.nn.functional.gelu(wide), x.dtype)
    # Paddle's own cubes x, and has a NaN gradient once that overflows.
    near = wide.clip(-_SATURATED, _SATURATED)
    inner = math.sqrt(2 / math.pi) * (near + _CUBIC * near * near * near)
    return cast(wide * (0.5 + 0.5 * paddle.tanh(inner)), x.dtype)


def _sample(variant: str, draw: Draw) -> Sample:
    shape = {"odd_width": (5, 37), "empty": (0, 8)}.get(variant, (5, 2, 48))
    x = draw(*shape, scale=1000.0 if "large" in variant else 3.0)
    if "graded" in variant:
        x = graded(draw, 16, 48)
    elif "tail" in variant:  # with no large result to hide an error behind
        x = -np.abs(draw(*shape, scale=2.0))
    return Sample({"x": x, "approximate": "tanh" in variant}, by_row="graded" in variant)


def _sized(draw: Draw, choose: Choose, rows: int, width: int) -> Sample:
    x = draw(*leading_axes(choose, rows), width, scale=3.0)
    # A lone value in the tail has no digits left in the usual form, 1 + erf.
    return Sample({"x": x if x.size > 16 else np.abs(x), "approximate": choose(False, True)})


def _reference(x: np.ndarray, approximate: bool = False) -> Reference:
    if approximate:
        bent = np.tanh(math.sqrt(2 / math.pi) * (x + _CUBIC * x**3))
        gate, slope = (1 + bent) / 2, (1 - bent**2) * (1 + 3 * _CUBIC * x**2)
    else:
        gate, slope = np.vectorize(math.erfc, "d")(-x / math.sqrt(2)) / 2, np.exp(-(x**2) / 2)
    return x * gate, lambda grad: (grad * (gate + x * slope / math.sqrt(2 * math.pi)),)


_VARIANTS = (
    *("plain", "tanh", "odd_width", "large", "large_tanh", "strided", "empty"),
    *("graded", "graded_tanh", "tail", "tail_tanh"),
)
GELU = Operation(
    "gelu",
    _portable,
    _strategies,
    _VARIANTS,
    _sample,
    _reference,
    family=Family({"rows": Axis((4, 1, 3, 18)), "width": Axis((64, 2, 7, 40))}, _sized),
    non_finite=("tanh", "odd_width"),
)


@GELU.entry
def gelu(x: Tensor, approximate: bool | str = False) -> Tensor:
    """`x` times the normal distribution function of `x`; with `approximate`, its tanh form.

    `approximate` is a bool as in Paddle, or "none" or "tanh" as in PyTorch.
    """
    require_floats("gelu", x=x)
    if not isinstance(approximate, bool | str) or approximate not in _IS_APPROXIMATE:
        raise UsageError(f'approximate must be True, False, "tanh" or "none", not {approximate!r}.')
    return zeros_from(x.shape, x) if 0 in x.shape else GELU(x, _IS_APPROXIMATE[approximate])
