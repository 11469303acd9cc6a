"""A backend's whole transformer block as one step of Paddle's graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from vendor_layers.backend import BlockResult, BlockWeights
from vendor_layers.backend.block import InPlace
from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.storage import has_value, is_on_host
from vendor_layers.parallel.tensor.accumulation import Accumulator, watch_backward
from vendor_layers.parallel.tensor.matmuls import Matmuls
from vendor_layers.tensors.function import Function, Saved

_WEIGHTS = len(BlockWeights._fields)


def _form(x: Tensor) -> tuple[Any, ...] | None:
    return (x.dtype, x.shape, x.is_contiguous(), is_on_host(x)) if has_value(x) else None


class BlockFunction(Function):
    """Call it on `x` and the weights, from which the backend has just made `result`."""

    label = "A block of the decoder"

    def __init__(self, result: BlockResult, matmuls: Matmuls) -> None:
        self._result, self._gradients, self._matmuls = result, result.gradients, matmuls

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        out, kept, _ = self._result
        del self._result  # the graph holds this object for long
        self._weights = inputs[1:]
        if any(self.needs[1:]):
            watch_backward()
        self._forms = list(map(_form, (*self._weights, *kept))) if any(self.needs) else []
        return out, (*self._weights, *kept)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        if list(map(_form, saved)) != self._forms:  # `Layer.to` leaves a tensor's version as it was
            raise UsageError(
                f"{self.label} needs its weights and its input for its gradient, but the dtype, "
                "shape or device of one has changed since forward. Call backward before that."
            )
        wanted = list(map(self._wanted, self._weights, self.needs[1:]))
        return self._gradients(saved[_WEIGHTS:], BlockWeights(*saved[:_WEIGHTS]), grads[0], wanted)

    def _wanted(self, weight: Tensor, is_needed: bool) -> bool | InPlace:
        if not is_needed or not weight.is_leaf or weight.ndim != 2:
            return is_needed
        # Or the backend would make two tensors, only to hear that there is nothing to add to.
        grad = weight.grad
        may_add = hasattr(weight, "main_grad") or (grad is not None and has_value(grad))
        return functools.partial(self._add, weight) if may_add else True

    def _add(self, weight: Tensor, inputs: Tensor, grads: Tensor) -> bool:
        try:
            return Accumulator(self._matmuls, list(weight.shape), False).add(weight, inputs, grads)
        finally:
            self._matmuls.forget_operands()  # a backend uses the same memory for the next ones
