"""Reading and writing a parameter's gradient, and reducing several as one tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor, _C_ops

from vendor_layers.comm import Communicator
from vendor_layers.comm.base import Pending
from vendor_layers.errors import UnsupportedError
from vendor_layers.layout import Shard
from vendor_layers.mesh.collectives import join, narrow


def gradient_of(parameter: Tensor) -> Tensor | None:
    """`main_grad` where there is one, else `grad`."""
    grad = getattr(parameter, "main_grad", None)
    if grad is None:
        grad = parameter.grad
    if grad is None or not grad._is_initialized():
        return None
    if grad.is_selected_rows():
        raise UnsupportedError(f"{parameter.name} has a sparse gradient. Pass sparse=False.")
    return grad


def nominal_bytes(parameter: Tensor) -> int:
    """A size that is equal on every rank, so that all plan the same buckets."""
    shard = getattr(parameter, "vendor_shard", None)
    count = math.prod(parameter.shape if shard is None else shard.layout.shape)
    return count * parameter.element_size() // (shard.degree if shard and shard.is_split else 1)


def gradient_or_zeros(parameter: Tensor) -> Tensor:
    grad = gradient_of(parameter)
    if grad is not None:
        return grad
    wide = hasattr(parameter, "main_grad") and parameter.element_size() < 4
    return paddle.zeros(parameter.shape, paddle.float32 if wide else parameter.dtype)


def set_gradient(parameter: Tensor, value: Tensor) -> None:
    grad = gradient_of(parameter)
    if grad is not None:
        grad.copy_(value if value.dtype == grad.dtype else value.astype(grad.dtype), False)
    elif hasattr(parameter, "main_grad"):
        parameter.main_grad = value.astype(gradient_or_zeros(parameter).dtype).clone()
    else:
        parameter.grad = value.astype(parameter.dtype)


def computable(x: Tensor) -> Tensor:
    """`x`, in float32 if it is 16-bit on the CPU, where Paddle has no arithmetic for it."""
    return x.astype(paddle.float32) if x.element_size() < 4 and x.place.is_cpu_place() else x


def scale_gradient(parameter: Tensor, factor: float) -> None:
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


def _edition(parameter: Tensor) -> tuple[int, int] | None:
    """Changes when the gradient is replaced, or written in place."""
    grad = gradient_of(parameter)
    return None if grad is None else (grad.data_ptr(), grad.inplace_version)


class FusedReduction:
    """An all-reduce of copies of some gradients, which begins at once. They stay as they are."""

    def __init__(self, parameters: Sequence[Tensor], comm: Communicator, average: bool) -> None:
        self._editions = [(parameter, _edition(parameter)) for parameter in parameters]
        by_dtype: dict[object, list[tuple[Tensor, Tensor]]] = {}
        for parameter in parameters:
            if 0 not in parameter.shape:
                grad = computable(gradient_or_zeros(parameter))
                by_dtype.setdefault(grad.dtype, []).append((parameter, _C_ops.reshape(grad, [-1])))
        self._runs: list[tuple[list[Tensor], Pending]] = []
        for pairs in by_dtype.values():
            flat = _C_ops.concat([grad for _, grad in pairs], 0)
            if average:  # before the sum, which might overflow 16 bits
                flat.scale_(1 / comm.size)
            self._runs.append(([parameter for parameter, _ in pairs], comm.start_all_reduce(flat)))

    def is_outdated(self) -> bool:
        return any(_edition(parameter) != edition for parameter, edition in self._editions)

    def wait(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with its reduced gradient."""
        results = []
        for parameters, pending in self._runs:
            flat, start = pending(), 0
            for parameter in parameters:
                shape = parameter.shape
                stop = start + math.prod(shape)
                results.append((parameter, _C_ops.reshape(flat._slice(start, stop), shape)))
                start = stop
        return results
