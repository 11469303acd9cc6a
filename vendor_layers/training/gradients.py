"""Reading and writing a parameter's gradient, and reducing several as one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.comm import Communicator
from vendor_layers.comm.base import Pending
from vendor_layers.core.layout import Shard
from vendor_layers.errors import UnsupportedError
from vendor_layers.mesh.records import portion_of, splits_gradient
from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.autograd import attach_gradient, keep_gradient
from vendor_layers.paddle_internals.main_grad import uses_main_grad
from vendor_layers.paddle_internals.storage import alias, has_value, shared_run
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import cast, widened
from vendor_layers.tensors.views import join, narrow


def gradient_of(parameter: Tensor, skips_sparse: bool = False) -> Tensor | None:
    """`main_grad` where there is one, else `grad`."""
    grad = getattr(parameter, "main_grad", None)
    if grad is None:
        grad = parameter.grad
    if grad is None or not has_value(grad) or (skips_sparse and grad.is_selected_rows()):
        return None
    if grad.is_selected_rows():
        raise UnsupportedError(f"{parameter.name} has a sparse gradient. Pass sparse=False.")
    return grad


def gradient_or_zeros(parameter: Tensor) -> Tensor:
    grad = gradient_of(parameter)
    if grad is not None:
        return grad
    return paddle.zeros(gradient_shape(parameter), gradient_dtype(parameter))


def gradient_dtype(parameter: Tensor) -> Any:
    is_wide = uses_main_grad(parameter) and parameter.element_size() < 4
    return paddle.float32 if is_wide else parameter.dtype


def gradient_shape(parameter: Tensor) -> list[int]:
    """Of what this rank has of it outside backward."""
    portion = portion_of(parameter)
    if portion is None or not portion.splits_gradient or portion.owner == portion.group.rank:
        return parameter.shape
    return [portion.length]


def _excuse(parameter: Tensor) -> None:
    if (portion := portion_of(parameter)) is not None and (sharder := portion.sharder()):
        sharder.excuse_gradients()


def set_gradient(parameter: Tensor, value: Tensor) -> None:
    _excuse(parameter)
    grad = gradient_of(parameter)
    if grad is not None:
        grad.copy_(value if value.dtype == grad.dtype else value.astype(grad.dtype), False)
    elif uses_main_grad(parameter) or splits_gradient(parameter):
        put_gradient(parameter, value.astype(gradient_dtype(parameter)).clone())
    else:
        parameter.grad = value.astype(parameter.dtype)
    keep_gradient(parameter)


def remove_gradient(parameter: Tensor) -> None:
    if uses_main_grad(parameter):
        parameter.main_grad = None
    parameter.clear_gradient(False)


def take_gradient(parameter: Tensor) -> Tensor | None:
    """Remove it from the parameter, and return it."""
    if (grad := gradient_of(parameter)) is not None:
        grad = grad if uses_main_grad(parameter) else alias(grad)
        remove_gradient(parameter)
    return grad


def put_gradient(parameter: Tensor, grad: Tensor | None) -> None:
    """Make this very tensor its gradient."""
    if grad is None:
        remove_gradient(parameter)
    elif uses_main_grad(parameter):
        parameter.main_grad = grad
    else:
        attach_gradient(parameter, grad)


def add_to_gradient(parameter: Tensor, addend: Tensor, before: Callable[[], object]) -> None:
    """`addend` may become the gradient. If there is one already, `before` is called first."""
    if (grad := gradient_of(parameter)) is None:
        put_gradient(parameter, addend)
        return
    before()
    if computable(addend) is addend:
        grad.add_(addend)
        keep_gradient(parameter)
    else:
        set_gradient(parameter, computable(grad) + computable(addend))


def computable(x: Tensor) -> Tensor:
    """`x`, in float32 if it is 16-bit on the CPU, where Paddle has no arithmetic for it."""
    return x.astype(paddle.float32) if x.element_size() < 4 and x.place.is_cpu_place() else x


def scale_gradient(parameter: Tensor, factor: float) -> None:
    _excuse(parameter)
    grad = gradient_of(parameter)
    if grad is not None and grad.element_size() < 4:
        set_gradient(parameter, grad.astype(paddle.float32) * factor)
    elif grad is not None:
        grad.scale_(factor)


def owned_part(grad: Tensor, shard: Shard) -> Tensor:
    """A shard's gradient, with zeros for the heads that an earlier rank holds too."""
    axis, offset, pieces = shard.layout.axis or 0, 0, []
    owns = shard.layout.owns(shard.degree, shard.rank)
    for (start, stop), own in zip(shard.ranges, owns, strict=True):
        piece = narrow(grad, axis, offset, offset + stop - start)
        pieces.append(piece if own else paddle.zeros_like(piece))
        offset += stop - start
    return join(pieces, axis)


def squares(grad: Tensor) -> Tensor:
    """The sum of squares, as one float32."""
    grad = widened(grad)
    is_usual = grad.dtype == paddle.float32 and grad.is_dense() and 0 not in grad.shape
    if is_usual and (total := resolve().attempt("sum_of_squares", grad)) is not None:
        return total
    return cast(operators.squared_l2_norm(grad).reshape([1]), paddle.float32)


@paddle.no_grad()
def squares_of(parameter: Tensor) -> Tensor:
    """Those of its gradient, or 0 if that is absent or sparse."""
    if (grad := gradient_of(parameter, skips_sparse=True)) is None or 0 in grad.shape:
        return paddle.zeros([1], "float32")
    return squares(grad.abs() if grad.is_complex() else grad)


class FusedReduction:
    """An all-reduce of copies of some gradients, which begins at once. They stay as they are."""

    def __init__(self, parameters: Sequence[Tensor], comm: Communicator, average: bool) -> None:
        by_dtype: dict[object, list[tuple[Tensor, Tensor]]] = {}
        for parameter in parameters:
            if 0 not in gradient_shape(parameter):
                grad = operators.reshape(computable(gradient_or_zeros(parameter)), [-1])
                by_dtype.setdefault(grad.dtype, []).append((parameter, grad))
        self._runs: list[tuple[list[Tensor], Pending]] = []
        for pairs in by_dtype.values():
            flat = operators.concat([grad for _, grad in pairs], 0)
            if average:  # before the sum, which might overflow 16 bits
                flat.scale_(1 / comm.size)
            self._runs.append(([parameter for parameter, _ in pairs], comm.start_all_reduce(flat)))

    def wait(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with its reduced gradient."""
        results = []
        for parameters, pending in self._runs:
            flat, start = pending(), 0
            for parameter in parameters:
                shape = gradient_shape(parameter)
                stop = start + math.prod(shape)
                results.append((parameter, operators.reshape(shared_run(flat, start, stop), shape)))
                start = stop
        return results
