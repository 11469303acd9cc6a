"""RMS normalisation."""

from __future__ import annotations

from typing import Any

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


def _check(operation: str, x: Tensor, weight: Tensor, epsilon: float) -> None:
    require_floats(operation, x=x, weight=weight)
    sizes = list(weight.shape)
    if not sizes or list(x.shape)[-len(sizes) :] != sizes:
        raise UsageError(
            f"{operation} normalises the last axes of x, {list(x.shape)}, so the weight must "
            f"have their shape, not {sizes}."
        )
    if not epsilon >= 0:
        raise UsageError(f"epsilon must be 0 or more, not {epsilon!r}.")


def _normalised(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """`x * rstd` and `rstd`. Large rows are scaled down first, or their squares would overflow."""
    x = widened(x)
    shrink = 1 / x.detach().abs().max(-1, keepdim=True).clip(min=1)
    x = x * shrink
    rstd = paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon * shrink * shrink)
    return x * rstd, (rstd * shrink).detach()


def _norm_strategies(ranks: int, x: Tensor, weight: Tensor, epsilon: float = 0) -> list[Strategy]:
    _check("rms_norm", x, weight, epsilon)
    return [Strategy([Shard(a), Replicate()], [Shard(a)]) for a in range(x.ndim - weight.ndim)]


def _portable(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    unit = _normalised(x, epsilon)[0]
    return cast(unit * cast(weight, unit.dtype), x.dtype)


def _sample(variant: str, draw: Draw, inputs: tuple[str, ...] = ("x",)) -> Sample:
    arguments: dict[str, Any] = {name: samples.input_of(variant, draw) for name in inputs}
    arguments["weight"] = draw(*samples.normalised_shape(variant))
    arguments["epsilon"] = samples.epsilon_of(variant)
    wide = {"float32_weight": ("weight",), "float32_addend": ("x2",)}.get(variant, ())
    return Sample(arguments, wide=wide, by_row=variant == "graded")


def _family(*inputs: str) -> Family:
    def sized(draw: Draw, choose: Choose, rows: int, width: int) -> Sample:
        shape = (*leading_axes(choose, rows), width)
        arguments: dict[str, Any] = {name: draw(*shape) for name in inputs}
        arguments |= {"weight": draw(width), "epsilon": samples.choose_epsilon(choose, width)}
        return Sample(arguments, wide=choose((), (), ("weight",)))

    return Family(samples.AXES, sized)


def _reciprocal_rms(x: np.ndarray, axes: int, epsilon: float) -> np.ndarray:
    return ((x * x).mean(tuple(range(-axes, 0)), keepdims=True) + epsilon) ** -0.5


def _reference(x: np.ndarray, weight: np.ndarray, epsilon: float) -> Reference:
    rstd = _reciprocal_rms(x, weight.ndim, epsilon)
    unit = x * rstd

    def gradients(grad: np.ndarray) -> tuple[np.ndarray, ...]:
        along = (grad * weight * unit).mean(tuple(range(-weight.ndim, 0)), keepdims=True)
        return rstd * (grad * weight - unit * along), sum_to(grad * unit, weight)

    return unit * weight, gradients


_VARIANTS = (
    *("plain", "odd_width", "two_axes", "float32_weight", "large", "strided", "empty"),
    *samples.VARIANTS,
)
RMS_NORM = Operation(
    "rms_norm",
    _portable,
    _norm_strategies,
    _VARIANTS,
    _sample,
    _reference,
    family=_family("x"),
    non_finite=("odd_width",),
    may_round=True,
)


@RMS_NORM.entry
def rms_norm(x: Tensor, weight: Tensor, epsilon: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x²) + epsilon) * weight`, over the weight's axes, in the dtype of `x`."""
    _check("rms_norm", x, weight, epsilon)
    if 0 in x.shape:
        return zeros_from(x.shape, x, weight)
    if weight.ndim > 1:
        return rms_norm(x.flatten(-weight.ndim), weight.flatten(), epsilon).reshape(x.shape)
    return RMS_NORM(x, weight, epsilon)


def _check_addends(x1: Tensor, x2: Tensor, weight: Tensor, epsilon: float) -> None:
    _check("add_rms_norm", x1, weight, epsilon)
    require_floats("add_rms_norm", x2=x2)
    if x1.shape != x2.shape:
        raise UsageError(f"x1 and x2 need one shape, not {list(x1.shape)} and {list(x2.shape)}.")


def _add_norm_strategies(
    ranks: int, x1: Tensor, x2: Tensor, weight: Tensor, epsilon: float = 0
) -> list[Strategy]:
    _check_addends(x1, x2, weight, epsilon)
    axes = range(x1.ndim - weight.ndim)
    return [Strategy([Shard(a), Shard(a), Replicate()], [Shard(a)] * 3) for a in axes]


def _add_portable(x1: Tensor, x2: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    total = cast(widened(x1) + cast(x2, widened(x1).dtype), x1.dtype)
    return rms_norm(total, weight, epsilon), _normalised(total.detach(), epsilon)[1], total


def _add_reference(x1: np.ndarray, x2: np.ndarray, weight: np.ndarray, epsilon: float) -> Reference:
    y, of_norm = _reference(x1 + x2, weight, epsilon)

    def gradients(dy: np.ndarray, dtotal: np.ndarray) -> tuple[np.ndarray, ...]:
        dx, dweight = of_norm(dy)
        return dx + dtotal, dx + dtotal, dweight

    return (y, _reciprocal_rms(x1 + x2, weight.ndim, epsilon), x1 + x2), gradients


ADD_RMS_NORM = Operation(
    "add_rms_norm",
    _add_portable,
    _add_norm_strategies,
    (*_VARIANTS, "float32_addend"),
    lambda variant, draw: _sample(variant, draw, ("x1", "x2")),
    _add_reference,
    statistics=(1,),
    family=_family("x1", "x2"),
    non_finite=("odd_width",),
    may_round=True,
)


@ADD_RMS_NORM.entry
def add_rms_norm(
    x1: Tensor, x2: Tensor, weight: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """`(y, rstd, x1 + x2)`, where y is the `rms_norm` of the sum. Both have the dtype of `x1`.

    `rstd` is at least float32, keeps the normalised axes at size 1, and carries no gradient.
    """
    _check_addends(x1, x2, weight, epsilon)
    kept = [*x1.shape[: x1.ndim - weight.ndim], *[1] * weight.ndim]
    if 0 in x1.shape:
        rstd = paddle.zeros(kept, widened(x1).dtype)
        return zeros_from(x1.shape, x1, x2, weight), rstd, zeros_from(x1.shape, x1, x2)
    if weight.ndim > 1:
        rows = x1.flatten(-weight.ndim), x2.flatten(-weight.ndim)
        y, rstd, total = add_rms_norm(*rows, weight.flatten(), epsilon)
        return y.reshape(x1.shape), rstd.reshape(kept), total.reshape(x1.shape)
    return ADD_RMS_NORM(x1, x2, weight, epsilon)
