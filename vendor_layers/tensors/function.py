"""A base for hand-written gradients that steps around the traps of Paddle's PyLayer."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from paddle import Tensor
from paddle.autograd import PyLayer

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.paddle_internals.amp import is_autocasting, without_autocast
from vendor_layers.paddle_internals.autograd import before_gradient, is_recording
from vendor_layers.paddle_internals.storage import version_of
from vendor_layers.tensors.placement import WHOLE, Boundary
from vendor_layers.tensors.views import contiguous

Saved = tuple[Tensor | None, ...]
"""What a `Function` keeps from forward for backward."""

_SEVERAL = tuple, list

# If it is set, it gets the group and the gradient of each boundary's whole output.
whole_gradient_check: ContextVar[Callable[[Any, Tensor], None] | None] = ContextVar(
    "check", default=None
)


class Function:
    """One differentiable call: build an instance, then call it once on tensors or None.

    Unlike a PyLayer, it raises if a saved tensor has been changed in place, if backward runs twice,
    or if a second-order gradient is asked for and it has none.

    Attributes:
        label: What error messages call it.
        twice: Whether `backward` is itself differentiable when Paddle is recording.
        remedy: What to do instead, if it is not.
        remembers_strides: Whether `backward` reads saved memory by strides noted in `forward`.
        needs: For each input, whether it wants a gradient. Set before `forward` runs.
        before_backward: A check to run first in backward.
        boundary: If it communicates, how its inputs and its output are split over the ranks.
    """

    label = "This operation"
    twice = False
    remembers_strides = False
    remedy = "Set VENDOR_LAYERS_BACKEND=native to use create_graph=True."
    needs: tuple[bool, ...]
    before_backward: Callable[[], None] | None = None
    boundary: Boundary | None = None
    _inputs: Saved = ()
    _spent = False
    _is_on_cpu = False  # if that is known. There, auto_cast does nothing

    def forward(self, *inputs: Any) -> tuple[Any, Saved]:
        """Return the output, a new tensor or a tuple of them, and what `backward` needs."""
        raise NotImplementedError

    def backward(self, saved: Any, *grads: Any) -> Sequence[Tensor | None]:
        """Return one gradient for each input. Those not needed are ignored."""
        raise NotImplementedError

    def __call__(self, *inputs: Tensor | None) -> Any:
        needs, trainable = [False] * len(inputs), []
        for index, x in enumerate(inputs) if is_recording() else ():
            if x is not None and not x.stop_gradient:
                needs[index] = True
                trainable.append(x)
        self.needs = tuple(needs)
        if not trainable:
            return self.forward(*inputs)[0]
        self._inputs = inputs
        # Paddle counts a list as one input. Given several, `paddle.grad` on some of them demands
        # None for the others, and does not tell `backward` which those are.
        node = _FunctionNode if self.boundary is None else _boundary_node(self.boundary, self.needs)
        output = node.apply(trainable, self)
        first = output[0] if isinstance(output, _SEVERAL) else output
        before_gradient(first, self._refuse_second_pass)
        return output

    def _refuse_second_pass(self, grad: Tensor) -> None:
        # Paddle frees a PyLayer's context after one pass, even with retain_graph=True, and then
        # crashes the process on the next.
        if self._spent:
            raise UnsupportedError(
                f"{self.label} has already been through backward, and Paddle cannot run a custom "
                "gradient twice, even with retain_graph=True. Add the losses and call backward "
                "once, run forward again, or use paddle.grad(..., create_graph=True)."
            )


class _FunctionNode(PyLayer):
    @staticmethod
    def forward(ctx: Any, trainable: list[Tensor], function: Function) -> Any:
        inputs, function._inputs = function._inputs, ()
        output, saved = function.forward(*inputs)
        ctx.function, ctx.records, tensors = function, [], []
        for x in saved:
            if x is None:
                ctx.records.append(None)
            elif function.remembers_strides or x.is_contiguous():
                ctx.records.append((version_of(x), None))
                tensors.append(x)
            else:  # Paddle's non-reentrant recompute forgets a saved tensor's strides
                ctx.records.append((version_of(x), x.strides))
                tensors += x, contiguous(x)
        ctx.save_for_backward(*tensors)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        function = ctx.function
        if not is_recording():
            function._spent = True
        elif not function.twice:
            raise UnsupportedError(
                f"{function.label} has no second-order gradient here. {function.remedy}"
            )
        if function.before_backward is not None:
            function.before_backward()
        boundary = function.boundary
        if boundary and boundary.output is WHOLE and (check := whole_gradient_check.get()):
            check(boundary.group, grads[0])
        tensors, saved = iter(ctx.saved_tensor() or ()), []
        for record in ctx.records:
            x = None
            if record is not None:
                (version, strides), x = record, next(tensors)
                if x is not None and version_of(x) > version:
                    raise UsageError(
                        f"{function.label} needs a tensor of shape {list(x.shape)} for its "
                        "gradient, but it was changed in place after forward. Change a clone, or "
                        "use the out-of-place operation."
                    )
                if strides is not None:
                    copy = next(tensors)
                    x = x if getattr(x, "strides", None) == strides else copy
            saved.append(x)
        # Like Paddle's own gradients, ours follow the auto_cast of forward and not the caller's.
        if not function._is_on_cpu and is_autocasting():
            with without_autocast():
                results = function.backward(saved, *grads)
        else:
            results = function.backward(saved, *grads)
        return (list(itertools.compress(results, function.needs)),)


# Paddle's graph tells only the name of a node's class, so each kind of boundary gets a class.
node_boundaries: dict[str, Boundary | None] = {_FunctionNode.__name__: None}


@functools.cache
def _boundary_node(boundary: Boundary, needs: tuple[bool, ...]) -> Any:
    inputs = tuple(boundary.of_input(index) for index, need in enumerate(needs) if need)
    name = f"{_FunctionNode.__name__}{len(node_boundaries)}"
    node_boundaries[name] = boundary._replace(inputs=inputs)
    return types.new_class(name, (_FunctionNode,))


Map = Callable[[Tensor], Tensor]


class Mapping(Function):
    """A linear map and its transpose. Each is the other's gradient, to any order."""

    label = "A model-parallel mapping"
    twice = True

    def __init__(self, there: Map, back: Map, boundary: Boundary | None = None) -> None:
        self.boundary = boundary
        self._there = there
        self._back = back

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Saved]:
        return self._there(inputs[0]), ()

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor]:
        if (boundary := self.boundary) is not None:
            boundary = Boundary(boundary.group, (boundary.output,), boundary.inputs[0])
        return (Mapping(self._back, self._there, boundary)(grads[0]),)
