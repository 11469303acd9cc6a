"""What the checks of layers share: building one, and using it as a training loop does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

import vendor_layers
from vendor_layers.layers import PORTABLE
from vendor_layers.paddle_internals.operators import kernel_dtypes
from vendor_layers.tensors import dtype_name
from vendor_layers.testing.kit.arrays import stored, to_array
from vendor_layers.testing.kit.case_run import CaseRun, Finding, NotApplicable
from vendor_layers.testing.kit.views import overwrite

Parameters = Sequence[tuple[Tensor, np.ndarray]]  # each with the values that it must have


def build(case_run: CaseRun, name: str, dtype: str, *sizes: int, **options: Any) -> Any:
    """The layer that a user gets under this name. One that has sizes starts at zero."""
    shown = [*map(str, sizes), *(f"{key}={value}" for key, value in options.items())]
    case_run.running = f"{name}({', '.join(shown)})"
    initializer = [nn.initializer.Constant(0.0)] if sizes else []
    previous = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        layer = getattr(vendor_layers, name)(*sizes, *initializer, **options)
    finally:
        paddle.set_default_dtype(previous)
    case_run.own_layers[name] += type(layer) is not PORTABLE[name]
    return layer


def require_kernels(case_run: CaseRun) -> None:
    """A vendor's own code is not ours to widen where Paddle lacks a dtype."""
    device = case_run.dispatcher.device
    if device == "cpu" and case_run.dtype not in kernel_dtypes("matmul", device):
        raise NotApplicable(
            f"Paddle has no {case_run.dtype} matmul on the CPU for the vendor's code"
        )


def assign(parameters: Parameters) -> None:
    for parameter, values in parameters:
        if values.size:
            overwrite(parameter, stored(values, dtype_name(parameter.dtype)))


def check_intact(case_run: CaseRun, parameters: Parameters) -> None:
    for parameter, values in parameters:
        if not np.array_equal(to_array(parameter), values):
            case_run.report(Finding(str(case_run.running), ["a parameter has been overwritten"]))


def used(
    case_run: CaseRun, forward: Callable[[Tensor], Tensor], x: Tensor, parameters: Parameters
) -> Tensor:
    """`forward(x)`: after a step with other parameters, or before another input, by variant."""
    if case_run.variant == "updated":
        assign([(parameter, _reversed_inside(values)) for parameter, values in parameters])
        out = forward(_other_than(x))
        out.backward(paddle.ones_like(out))
        for parameter, _ in parameters:
            parameter.clear_gradient(False)
        assign(parameters)
    out = forward(x)
    if case_run.variant == "interleaved":
        forward(_other_than(x))
    return out


def _reversed_inside(values: np.ndarray) -> np.ndarray:
    flat = values.flatten()
    flat[1:-1] = flat[1:-1][::-1].copy()
    return flat.reshape(values.shape)


def _other_than(x: Tensor) -> Tensor:
    values = _reversed_inside(to_array(x))
    return paddle.to_tensor(stored(values, dtype_name(x.dtype)), stop_gradient=x.stop_gradient)
