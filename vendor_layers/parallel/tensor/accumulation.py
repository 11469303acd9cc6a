"""Adds a linear layer's weight gradient straight to the one that the weight already has.

Paddle's step for the weight still runs afterwards, with nothing to add. So whatever waits for a
gradient to be complete, such as a reducer's bucket, is told at the same moment as ever.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.mesh.axes import TENSOR, current_mesh
from vendor_layers.paddle_internals.autograd import BACKWARD, PARTIAL_BACKWARD, keep_gradient
from vendor_layers.paddle_internals.leaf_hooks import LeafHooks, leaf_hooks
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.parallel.tensor.matmuls import Matmuls
from vendor_layers.patching.engine import install
from vendor_layers.patching.wrappers import wrapping
from vendor_layers.resolver.dispatcher import NO_ANSWER
from vendor_layers.tensors.views import as_matrix

OPERATION = "accumulate_weight_gradient"
_NO_KERNEL = Refusal(
    "this device cannot accumulate a weight gradient in place",
    "Leave mp_fused_linear_param_grad_add off here.",
)
_HOOKED = Refusal(
    "a hook on the weight must see each gradient before it is added",
    "To act after the addition, read the weight's grad after backward.",
)
_REPLICATED = Refusal("the weight's copies on the tensor ranks must all round alike")
_OTHER_FORM = Refusal("the weight's gradient is sparse, strided, or in another dtype")
_SLOWER = Refusal("this device would multiply in float32 in order to add to a float32 gradient")
# False under `paddle.grad`, which must leave every `grad` alone, and if our patches are undone.
_is_in_backward: ContextVar[bool] = ContextVar("in backward", default=False)


def _marking(is_backward: bool, run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def marked(*args: Any) -> Any:
        token = _is_in_backward.set(is_backward)
        try:
            return run(*args)
        finally:
            _is_in_backward.reset(token)

    return marked


def backward_wrapper(run: Callable[..., Any]) -> Callable[..., Any]:
    return _marking(True, run)


def grad_wrapper(run: Callable[..., Any]) -> Callable[..., Any]:
    return _marking(False, run)


def watch_backward() -> None:
    """Nothing is added in place in a backward pass that has begun before the first call of this."""
    wrappers = {BACKWARD: backward_wrapper, PARTIAL_BACKWARD: grad_wrapper}
    install("gradient accumulation", lambda: wrapping(wrappers))


class Accumulator:
    """For one layer's trainable weight of this `shape`, and products that are not empty.

    Args:
        is_asked: Fleet's `mp_fused_linear_param_grad_add`. With it, a separate addition is a
            fallback. Without, `explain` lists it among the methods that the core has chosen.
    """

    def __init__(self, matmuls: Matmuls, shape: list[int], is_asked: bool) -> None:
        self._matmuls, self._dispatcher, self._is_asked = matmuls, matmuls.dispatcher, is_asked
        self._kernel = self._dispatcher.kernels.get(OPERATION)
        self._shape, self._takes_batches = shape, self._dispatcher.backend.accumulates_batches
        self._hooks: LeafHooks | None = None
        if self._kernel is not None:
            watch_backward()

    def add(self, weight: Tensor, left: Tensor, right: Tensor) -> bool:
        """Add `left.T @ right` to a leaf's gradient, unless that has to be left to Paddle."""
        if weight.stop_gradient:
            return False
        if self._kernel is None:
            if self._is_asked:
                missing = self._dispatcher.implementations[OPERATION]
                self._decline(missing if isinstance(missing, Refusal) else _NO_KERNEL)
            return False
        matmuls, hooks, shape = self._matmuls, self._hooks, self._shape
        if hooks is None or hooks.leaf() is not weight:
            self._hooks = hooks = leaf_hooks(weight)
        total: Any = getattr(weight, "main_grad", None)
        # Fleet's option fills a `main_grad` that has no hook behind it too.
        if not hooks.fills_main_grad and (total is None or not self._is_asked):
            total = weight.grad
        is_first = total is None or not has_value(total)
        if (is_first and not hooks.fills_main_grad) or not _is_in_backward.get():
            return False
        if hooks.count_others(weight) != hooks.fills_main_grad:
            return self._decline(_HOOKED)
        if matmuls.comm is None and _has_tensor_ranks():
            return self._decline(_REPLICATED)  # one of them may have a hook, and the others none
        if (axes := len(right.shape)) != 2 and not (axes > 2 and self._takes_batches):
            left, right = as_matrix(left), as_matrix(right)
        if matmuls.precision != "float32":
            left, right = matmuls.operand(left), matmuls.operand(right)
        if not (is_first or (total.is_dense() and total.is_contiguous() and total.shape == shape)):
            return self._decline(_OTHER_FORM)
        # `in` tries identity first, which is far quicker than comparing dtypes.
        if right.dtype not in (dtype := paddle.float32 if is_first else total.dtype,):
            if dtype != paddle.float32 or right.element_size() != 2:
                return self._decline(_OTHER_FORM)
            if not (self._is_asked or self._dispatcher.backend.accumulates_wider):
                return self._decline(_SLOWER)
        if is_first:  # or a run would round otherwise in the first step after it is resumed
            total = paddle.zeros(shape, dtype)
            total.name = f"main_grad@{weight.name}"
        elif (prepare := hooks.before_write) is not None:
            hooks.before_write = None
            prepare()
        if (result := self._kernel(left, right, total)) is None or isinstance(result, Refusal):
            return self._decline(result or NO_ANSWER)
        self._dispatcher.calls[OPERATION] += 1
        if is_first:
            weight.main_grad = total
        keep_gradient(weight)
        return True

    def _decline(self, refusal: Refusal) -> bool:
        if self._is_asked:
            self._dispatcher.fallbacks.record(OPERATION, refusal)
        else:
            self._dispatcher.choices[
                "a weight's gradient", "separate addition", refusal.reason
            ] += 1
        return False


def _has_tensor_ranks() -> bool:
    mesh = current_mesh()
    return mesh.is_running(TENSOR) or bool(mesh.own_groups)
