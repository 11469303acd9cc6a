"""Reshapes, slices and joins that are right for empty tensors too."""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from vendor_layers.paddle_internals import operators, storage


def contiguous(x: Tensor) -> Tensor:
    """`x`, or a detached copy in contiguous memory. `Tensor.contiguous` would change `x` too."""
    return x if x.is_contiguous() else x.detach().clone().contiguous()


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    # Paddle reads a 0 in a shape as "keep this size".
    return paddle.zeros(shape, x.dtype) if 0 in shape else operators.reshape(x, shape)


def as_matrix(x: Tensor) -> Tensor:
    shape = x.shape
    return x if len(shape) == 2 else reshape(x, [math.prod(shape[:-1]), shape[-1]])


def take_rows(x: Tensor, start: int, stop: int) -> Tensor:
    if start == stop:
        return paddle.zeros([0, *x.shape[1:]], x.dtype)
    return x[start:stop]


def view(x: Tensor) -> Tensor:
    """`x` as a new tensor. A PyLayer that returns its own input counts as changing it."""
    return operators.reshape(x, x.shape) if 0 not in x.shape else x.clone()


def hollow_view(x: Tensor) -> Tensor:
    """A tensor that leads to `x` in the graph and has no memory, until `filled` gives it some."""
    with paddle.enable_grad():
        hollow = view(x)
    storage.give_up_memory(hollow)
    return hollow


def filled(hollow: Tensor, values: Tensor) -> Tensor:
    storage.take_over_memory(hollow, values)
    return hollow


def narrow(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    if start == stop or 0 in x.shape:
        shape = list(x.shape)
        shape[axis] = stop - start
        return paddle.zeros(shape, x.dtype)
    return paddle.slice(x, [axis % x.ndim], [start], [stop])


def join(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """`pieces` concatenated into memory of their own."""
    full = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
    return paddle.concat(full, axis) if len(full) > 1 else contiguous(full[0].clone())
