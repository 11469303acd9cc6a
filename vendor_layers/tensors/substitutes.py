"""Operators for which some vendors have no kernel, written with those that they do have.

Paddle would copy the tensors to the host and back, and say nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.paddle_internals.operators import kernel_dtypes, sent_to_device
from vendor_layers.tensors.dtypes import dtype_name
from vendor_layers.tensors.function import Function, Saved


@functools.cache
def _is_registered(kernel: str, dtype: str, device: str) -> bool:
    return dtype in kernel_dtypes(kernel, device.partition(":")[0])


def has_kernel(kernel: str, x: Tensor) -> bool:
    if not paddle.in_dynamic_mode() or x.place.is_cpu_place():
        return True
    return _is_registered(kernel, dtype_name(x.dtype), paddle.get_device())


def take_columns(x: Tensor, columns: Tensor) -> Tensor:
    """`x[row, columns[row, k]]`, for a matrix and a matrix of indices."""
    if has_kernel("take_along_axis_grad", x):
        return paddle.take_along_axis(x, columns, 1, broadcast=False)
    rows, width = x.shape
    starts = sent_to_device(np.arange(rows)[:, None] * width, "int64")
    places = (columns.detach().astype("int64") + starts).reshape([-1])
    return paddle.gather(x.reshape([-1]), places).reshape(columns.shape)


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    return (paddle.index_select if has_kernel("index_select_grad", x) else paddle.gather)(x, rows)


def add_rows(rows: Tensor, places: Tensor, count: int) -> Tensor:
    """`count` rows, each the sum of those whose place it is."""
    total = paddle.zeros([count, rows.shape[1]], rows.dtype)
    if has_kernel("index_add", rows):
        return paddle.index_add(total, places, 0, rows)
    return paddle.scatter(total, places, rows, overwrite=False)


def minus(integers: Tensor, number: int) -> Tensor:
    if has_kernel("scale", integers):
        return integers - number
    return integers - paddle.full([1] * integers.ndim, number, integers.dtype)


def at_most(integers: Tensor, most: int) -> Tensor:
    if has_kernel("clip", integers):
        return integers.clip(max=most)
    return paddle.minimum(integers, paddle.full(integers.shape, most, integers.dtype))


def is_finite(x: Tensor) -> Tensor:
    return paddle.isfinite(x) if has_kernel("isfinite", x) else x.abs() < float("inf")


def zero_unless(keep: Tensor, x: Tensor) -> Tensor:
    """`keep` may be broadcast. `paddle.where` would then expand `x` too, and its gradient."""
    return paddle.where(keep.expand(x.shape), x, paddle.zeros_like(x))


class _Log(Function):
    label = "A logarithm"
    twice = True

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        return inputs[0].log(), inputs

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor]:
        return [grads[0] / saved[0]]


def log(x: Tensor) -> Tensor:
    return x.log() if has_kernel("log_grad", x) else _Log()(x)
