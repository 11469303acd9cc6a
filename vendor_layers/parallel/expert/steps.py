"""Steps of backward that are the same on every rank, whichever tokens and experts it has.

Paddle orders backward by the shape of the graph. That of the experts depends on the routing: a rank
may get no row, or hold no expert. Its collectives would then come earlier than the other ranks' do,
among those of a parallel branch or of the reducer, and the ranks would wait for each other.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.comm.base import Pending
from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, current_mesh
from vendor_layers.tensors.function import Function, Mapping, Saved
from vendor_layers.tensors.views import view

Start = Callable[[Tensor], Pending]


class _Step(Function):
    label = "A mixture of experts"
    remedy = "Use one data-parallel rank and no tensor group for create_graph=True."


def _link() -> Tensor:
    """It stands in the graph for tensors that pass between two steps by another way."""
    return paddle.zeros([], "float32")


class _Inlet(_Step):
    """Where an inner graph begins. Leaves would keep the inputs' memory until backward."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors

    def forward(self, *inputs: Any) -> tuple[tuple[Tensor, ...], Saved]:
        tensors, self.tensors = self.tensors, ()
        return tuple([x.detach() for x in tensors]), ()

    def backward(self, saved: Saved, *grads: Tensor) -> Sequence[Tensor]:
        self.tensors = grads
        return [_link()]


class _Outlet(_Step):
    """Where it ends, so that the output's memory is not kept either."""

    grads: list[Tensor]

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        return _link(), ()

    def backward(self, saved: Saved, *grads: Tensor) -> Sequence[Tensor]:
        return [self.grads.pop()]


class _InnerGraph(_Step):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        self._inlet, self._outlet = _Inlet([*itertools.compress(inputs, self.needs)]), _Outlet()
        start = _link()
        start.stop_gradient = False
        with paddle.enable_grad():
            entered = iter(self._inlet(start))
            pairs = zip(inputs, self.needs, strict=True)
            out = self._function(*[next(entered) if need else x for x, need in pairs])
            self._end = self._outlet(out)
        del self._function
        # Paddle's non-reentrant recompute runs again when a saved tensor is first asked for.
        return out.detach(), (_link(),)

    def backward(self, saved: Saved, *grads: Tensor) -> Sequence[Tensor | None]:
        self._outlet.grads = [*grads]
        paddle.autograd.backward([self._end])
        found, self._inlet.tensors = iter(self._inlet.tensors), ()
        return [next(found) if need else None for need in self.needs]


def as_one_step(function: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """`function(*inputs)`, which must not communicate, nor use another tensor that is trained."""
    is_recorded = paddle.is_grad_enabled() and any(
        x is not None and not x.stop_gradient for x in inputs
    )
    if is_recorded and current_mesh().size(CONTEXT, *BATCH_AXES) > 1:
        return _InnerGraph(function)(*inputs)
    return function(*inputs)


class _Start(_Step):
    """It is where the transfer in backward ends."""

    def __init__(self, there: Start, travelling: list[Pending]) -> None:
        self._there, self._travelling = there, travelling

    def forward(self, *inputs: Any) -> tuple[tuple[Tensor, Tensor], Saved]:
        x, other = inputs
        self._travelling.append(self._there(x))
        return (_link(), view(other)), ()

    def backward(self, saved: Saved, *grads: Tensor) -> Sequence[Tensor]:
        return [self._travelling.pop()(), grads[1]]


class _Wait(_Step):
    def __init__(self, back: Start, travelling: list[Pending]) -> None:
        self._back, self._travelling = back, travelling

    def forward(self, *inputs: Any) -> tuple[tuple[Tensor, Tensor], Saved]:
        return (self._travelling.pop()(), view(inputs[1])), ()

    def backward(self, saved: Saved, *grads: Tensor) -> Sequence[Tensor]:
        self._travelling.append(self._back(grads[0]))
        return [_link(), grads[1]]


def transferred(x: Tensor, there: Start, back: Start) -> Tensor:
    """`there` starts a linear collective, and `back` its transpose."""
    return Mapping(lambda t: there(t)(), lambda t: back(t)())(x)


def transferred_during(
    x: Tensor, there: Start, back: Start, work: Callable[[Tensor], Tensor], other: Tensor
) -> tuple[Tensor, Tensor]:
    """That, and `work(other)`, which runs while `x` travels. So does its gradient in backward."""
    if x.stop_gradient or not paddle.is_grad_enabled():
        pending = there(x)
        result = work(other)
        return pending(), result
    travelling: list[Pending] = []
    link, other = _Start(there, travelling)(x, other)
    arrived, result = _Wait(back, travelling)(link, work(other))
    return arrived, result
