"""Unscaling, clipping and AdamW in one pass over memory, where the backend has that.

Paddle's optimizer still decides everything and keeps its state. Only its kernel is replaced.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.backend import AdamWStep
from vendor_layers.paddle_internals import group_sharded, optimizers
from vendor_layers.paddle_internals.interception import AdamWCall, can_reroute_adamw, rerouted_adamw
from vendor_layers.paddle_internals.main_grad import uses_main_grad
from vendor_layers.paddle_internals.storage import note_change
from vendor_layers.resolver import resolve
from vendor_layers.training.gradients import scale_gradient


def scale_and_step(optimizer: Any, factors: list[tuple[Tensor, float]]) -> None:
    """Multiply these parameters' gradients, and step. Its global clips must be off."""
    optimizer = group_sharded.updater_of(optimizer)
    is_plain = type(optimizer) is paddle.optimizer.AdamW and "step" not in vars(optimizer)
    is_plain &= not optimizers.clips(optimizer)
    is_plain = is_plain and can_reroute_adamw(optimizer)
    fuses = is_plain and resolve().implementations["adamw"] is not None
    pending: dict[str, tuple[Tensor, float]] = {}
    for parameter, factor in factors:
        # These two read the gradient before the kernel does.
        is_read = getattr(parameter, "regularizer", None) is not None or uses_main_grad(parameter)
        if fuses and not is_read:
            pending[parameter.name] = parameter, factor
        else:
            scale_gradient(parameter, factor)
    if not fuses:
        optimizer.step()
        return

    def update(call: AdamWCall) -> bool:
        # By name, since under sharding the kernel may get a run of the parameter.
        parameter, factor = pending.pop(call.parameter.name, (None, 1.0))
        if _is_usual(call) and _update(call, factor):
            return True
        if factor != 1:
            scale_gradient(parameter, factor)
        return False

    try:
        with rerouted_adamw(optimizer, update):
            optimizer.step()
    finally:
        for parameter, factor in pending.values():  # those of other optimizers
            scale_gradient(parameter, factor)


def _is_usual(call: AdamWCall) -> bool:
    tensors = call.parameter, call.grad, call.moment1, call.moment2
    options = call.is_amsgrad, call.has_master, call.skip is not None, call.rate_ratio != 1
    is_float32 = all(x.is_dense() and x.dtype == paddle.float32 for x in tensors)
    return is_float32 and not any(options) and 0 not in call.parameter.shape


def _update(call: AdamWCall, factor: float) -> bool:
    powers = call.beta1_power, call.beta2_power
    step = AdamWStep(
        factor,
        call.rate.item(),
        float(call.decay) * call.has_decay,
        float(np.float32(call.beta1)),  # as they are in their powers
        float(np.float32(call.beta2)),
        call.beta1_power.item(),
        call.beta2_power.item(),
        float(call.epsilon),
    )
    state = call.parameter, call.grad, call.moment1, call.moment2
    if resolve().attempt("adamw", *state, step) is None:
        return False
    note_change(call.parameter)
    for power, beta in zip(powers, (call.beta1, call.beta2), strict=True):
        power.scale_(beta)
    return True
