"""An optimizer's step on complete gradients, which every rank takes or skips alike."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

from paddle import Tensor, nn
from paddle.amp.grad_scaler import OptimizerState

from vendor_layers.errors import UsageError
from vendor_layers.training.clipping import clip_factor, scale_gradients


class ClippedStep:
    """`unscale` is the factor that undoes the scaler's."""

    def __init__(self, optimizer: Any, max_norm: float | None, scaler: Any) -> None:
        self._optimizer = optimizer
        self._inner, self._own_limit = _clipping_optimizer(optimizer)
        self._limits = [limit for limit in (max_norm, self._own_limit) if limit is not None]
        self._scaler = scaler if scaler is not None and scaler.is_enable() else None
        self.unscale = 1.0
        if self._scaler is not None:
            _require_scaled(scaler, optimizer, self._inner)
            self.unscale = 1 / scaler._scale.item()

    def take(self, parameters: Sequence[Tensor], norm: float) -> bool:
        """Step, unless the unscaled global `norm` is not finite."""
        finite = math.isfinite(norm)
        if finite:
            clip = min([1.0, *(clip_factor(norm, limit) for limit in self._limits)])
            scale_gradients(parameters, self.unscale, clip)
            own_clip = self._inner._grad_clip
            self._inner._grad_clip = own_clip if self._own_limit is None else None
            try:
                self._optimizer.step()
            finally:
                self._inner._grad_clip = own_clip
        elif self._scaler is None:
            warnings.warn("A gradient is not finite, so every rank skips this step.", stacklevel=4)
        if self._scaler is not None:
            _update_scaler(self._scaler, overflowed=not finite)
        return finite


def _clipping_optimizer(optimizer: Any) -> tuple[Any, float | None]:
    """The optimizer inside any wrappers, and the limit of its global-norm clip if it has one."""
    while "_inner_opt" in vars(optimizer):
        optimizer = optimizer._inner_opt
    clip = getattr(optimizer, "_grad_clip", None)
    clip = getattr(clip, "_clip", clip)  # fleet's wrapper
    for group in getattr(optimizer, "_param_groups", None) or ():
        own = group.get("grad_clip") if isinstance(group, dict) else None
        if own is not clip and isinstance(own, nn.ClipGradByGlobalNorm):
            raise UsageError(
                "A parameter group has its own ClipGradByGlobalNorm, which would see only this "
                "rank's shards. Give it to the optimizer instead, or pass max_norm."
            )
    return optimizer, clip.clip_norm if isinstance(clip, nn.ClipGradByGlobalNorm) else None


def _require_scaled(scaler: Any, *optimizers: Any) -> None:
    states = [scaler._optimizer_states.get(id(optimizer)) for optimizer in optimizers]
    if any(state and state["state"] is OptimizerState.UNSCALED for state in states):
        raise UsageError(
            "scaler.unscale_ has already run, and reducer.step would unscale again. Leave it "
            "out: step also clips, to max_norm, and keeps the unscaled norm in grad_norm."
        )


def _update_scaler(scaler: Any, overflowed: bool) -> None:
    scaler._cache_found_inf = overflowed
    scaler._scale = scaler._scale.reshape([])  # `update` calls float(), which NumPy 2.4 limits
    scaler.update()
    scaler._scale = scaler._scale.reshape([1])
