"""The state of `auto_cast`, and the inside of `GradScaler`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle import Tensor, _C_ops
from paddle.amp.grad_scaler import OptimizerState
from paddle.base import core

from vendor_layers.paddle_internals.operators import sent_to_device

UNSCALE = "paddle.amp.grad_scaler.AmpScaler._unscale"
UPDATE = "paddle.amp.grad_scaler.AmpScaler._update"
_OFF, _NOTHING = core.AmpLevel.O0, nullcontext()
_scales: WeakKeyDictionary[Any, list[tuple[Any, float]]] = WeakKeyDictionary()


def is_autocasting() -> bool:
    amp = core._get_amp_attrs()
    # The dtype is a string, and so several times quicker to read than the level.
    return amp._amp_dtype != "float32" and amp._amp_level != _OFF


def without_autocast(wanted: bool = True) -> AbstractContextManager[Any]:
    """Keeps `auto_cast` from narrowing what runs inside. Costs little where it is already off."""
    return paddle.amp.auto_cast(enable=False) if wanted and is_autocasting() else _NOTHING


def autocast_dtype() -> Any:
    """The dtype in which `paddle.amp.auto_cast` would run a matmul now, or None if it is off."""
    amp = core._get_amp_attrs()
    if (dtype := amp._amp_dtype) == "float32" or amp._amp_level == _OFF:
        return None
    if "matmul_v2" in core._get_amp_op_list()[1]:
        return paddle.float32
    return getattr(paddle, dtype)


def current_autocast() -> Callable[[], AbstractContextManager[Any]]:
    """A way to enter the present `auto_cast` again."""
    amp = core._get_amp_attrs()
    if amp._amp_level == _OFF:
        return nullcontext
    level, dtype, promote = amp._amp_level.name, amp._amp_dtype, amp._use_promote
    white, black = core._get_amp_op_list()
    return lambda: paddle.amp.auto_cast(True, white, black, level, dtype, promote)


def loss_scale(scaler: Any) -> float:
    return _on_host(scaler, scaler._scale)


def _on_host(scaler: Any, scale: Any) -> float:
    """Reading an accelerator's would wait for it, so we remember those that we have set."""
    known = (value for tensor, value in _scales.get(scaler, ()) if tensor is scale)
    return next(known, None) or scale.item()


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    state = scaler._optimizer_states.get(id(optimizer))
    return bool(state) and state["state"] is OptimizerState.UNSCALED


def unscale_main_gradients(scaler: Any, parameters: Sequence[Tensor]) -> None:
    """After `UNSCALE`, which knows only `grad`."""
    grads = [grad for p in parameters if (grad := getattr(p, "main_grad", None)) is not None]
    if grads := [grad for grad in grads if 0 not in grad.shape]:
        _, found = _C_ops.check_finite_and_unscale_(grads, scaler._scale)
        revise_overflow(scaler, lambda has_overflowed: has_overflowed or bool(found))


def update_wrapper(update: Callable[[Any], None]) -> Callable[[Any], None]:
    """For `UPDATE`, which after an overflow asks NumPy 2.4 for a conversion that it has dropped."""

    def _update(scaler: Any) -> None:
        if not scaler.is_enable():
            return
        scaler._scale = scaler._scale.reshape([])
        try:
            update(scaler)
        finally:
            scaler._scale = scaler._scale.reshape([1])

    return _update


def revise_overflow(scaler: Any, revise: Callable[[bool], bool]) -> None:
    """Change what `UNSCALE` has just found."""
    scaler._found_inf = paddle.to_tensor([revise(bool(scaler._found_inf))])


def scaler_state(scaler: Any) -> tuple[Any, int, int]:
    return scaler._scale, scaler._incr_count, scaler._decr_count


def update_scaler(scaler: Any, state: tuple[Any, int, int], overflowed: bool) -> None:
    """Put the scaler one step on from `state`."""
    scale, scaler._incr_count, scaler._decr_count = state
    scaler._cache_found_inf = overflowed
    before = _on_host(scaler, scale)
    # A scalar, since `update` calls float(), which NumPy 2.4 limits.
    scaler._scale = paddle.to_tensor(before, "float32", paddle.CPUPlace())
    scaler.update()
    after = scaler._scale.item()
    scaler._scale = sent_to_device([after], "float32")
    _scales[scaler] = [(scale, before), (scaler._scale, after)]
