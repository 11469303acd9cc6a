"""Layer normalisation."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Replicate, Shard

import vendor_layers.ops.norm_samples as samples
from vendor_layers.errors import UsageError
from vendor_layers.ops.arguments import require_floats, zeros_from
from vendor_layers.ops.declaration import (
    Choose,
    Draw,
    Family,
    Operation,
    Reference,
    Sample,
    leading_axes,
    sum_to,
)
from vendor_layers.ops.sharding import Strategy
from vendor_layers.tensors.dtypes import cast, widened


def _check(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> int:
    """Returns how many axes are normalised."""
    given = {name: t for name, t in (("weight", weight), ("bias", bias)) if t is not None}
    require_floats("layer_norm", x=x, **given)
    shapes = [list(tensor.shape) for tensor in given.values()] or [list(x.shape[-1:])]
    if not shapes[0] or any(shape != list(x.shape)[-len(shapes[0]) :] for shape in shapes):
        raise UsageError(
            f"layer_norm normalises the last axes of x, {list(x.shape)}, so the weight and the "
            f"bias must have their shape, not {' and '.join(map(str, shapes))}."
        )
    if not epsilon >= 0:
        raise UsageError(f"epsilon must be 0 or more, not {epsilon!r}.")
    return len(shapes[0])


def _strategies(
    ranks: int,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 0,
) -> list[Strategy]:
    others = [Replicate() for tensor in (weight, bias) if tensor is not None]
    axes = range(x.ndim - _check(x, weight, bias, epsilon))
    return [Strategy([Shard(axis), *others], [Shard(axis)]) for axis in axes]


def _portable(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    """On the last axis. Paddle's own kernel loses the digits of a row with a large mean, and
    overflows on large values."""
    wide = widened(x)
    wide = wide - wide.detach().mean(-1, keepdim=True)
    shrink = 1 / wide.detach().abs().max(-1, keepdim=True).clip(min=1)
    wide = wide * shrink
    centred = wide - wide.mean(-1, keepdim=True)
    variance = (centred * centred).mean(-1, keepdim=True)
    y = centred * paddle.rsqrt(variance + epsilon * shrink * shrink)
    y = y if weight is None else y * cast(weight, y.dtype)
    return cast(y if bias is None else y + cast(bias, y.dtype), x.dtype)


def _sample(variant: str, draw: Draw) -> Sample:
    sizes = samples.normalised_shape(variant)
    arguments = {
        "x": samples.input_of(variant, draw),
        "weight": None if variant in ("bare", "no_weight") else draw(*sizes),
        "bias": None if variant in ("bare", "no_bias") else draw(*sizes),
        "epsilon": samples.epsilon_of(variant),
    }
    wide = ("weight", "bias") if variant == "float32_weight" else ()
    return Sample(arguments, wide=wide, by_row=variant == "graded")


def _sized(draw: Draw, choose: Choose, rows: int, width: int) -> Sample:
    arguments = {
        "x": draw(*leading_axes(choose, rows), width) + choose(0, 2),
        "weight": choose(draw(width), draw(width), None),
        "bias": choose(draw(width), draw(width), None),
        "epsilon": samples.choose_epsilon(choose, width),
    }
    return Sample(arguments, wide=choose((), (), ("weight", "bias")))


def _reference(
    x: np.ndarray, weight: np.ndarray | None, bias: np.ndarray | None, epsilon: float
) -> Reference:
    count = next((array.ndim for array in (weight, bias) if array is not None), 1)
    axes, gain = tuple(range(-count, 0)), 1.0 if weight is None else weight
    rstd = (x.var(axes, keepdims=True) + epsilon) ** -0.5
    unit = (x - x.mean(axes, keepdims=True)) * rstd

    def gradients(grad: np.ndarray) -> list[np.ndarray]:
        dunit = grad * gain
        along = unit * (dunit * unit).mean(axes, keepdims=True)
        dx = rstd * (dunit - dunit.mean(axes, keepdims=True) - along)
        pairs = (grad * unit, weight), (grad, bias)
        return [dx, *(sum_to(full, like) for full, like in pairs if like is not None)]

    return unit * gain + (0 if bias is None else bias), gradients


_VARIANTS = (
    *("plain", "no_bias", "bare", "odd_width", "two_axes"),
    *("float32_weight", "large", "strided", "empty", "no_weight"),
    *samples.VARIANTS,
)
LAYER_NORM = Operation(
    "layer_norm",
    _portable,
    _strategies,
    _VARIANTS,
    _sample,
    _reference,
    family=Family(samples.AXES, _sized),
    non_finite=("bare", "odd_width"),
)


@LAYER_NORM.entry
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, over the weight's axes or the last.

    The result has the dtype of `x`.
    """
    count = _check(x, weight, bias, epsilon)
    if 0 in x.shape:
        return zeros_from(x.shape, x, weight, bias)
    if count == 1:
        return LAYER_NORM(x, weight, bias, epsilon)
    flat = [None if tensor is None else tensor.flatten() for tensor in (weight, bias)]
    return LAYER_NORM(x.flatten(-count), *flat, epsilon).reshape(x.shape)
