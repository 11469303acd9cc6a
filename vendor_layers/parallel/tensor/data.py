"""Sharing a batch across the tensor group, and small helpers for splitting."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.core.layout import even_range, whole_number
from vendor_layers.errors import UsageError
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.tensors.dtypes import dtype_name, require_local
from vendor_layers.tensors.views import contiguous, join, narrow, reshape, take_rows

_MOST_AXES = 9  # Paddle's limit
_MISSING, _WRONG_DTYPE = -1, -2


def divide(numerator: int, denominator: int) -> int:
    """The quotient, which must be exact."""
    if denominator == 0 or numerator % denominator:
        raise UsageError(f"{numerator} is not divisible by {denominator}.")
    return numerator // denominator


def split_tensor_along_last_dim(
    tensor: Tensor, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[Tensor, ...]:
    """`num_partitions` equal pieces of the last axis."""
    require_local("split_tensor_along_last_dim", tensor)
    width = divide(tensor.shape[-1], whole_number("num_partitions", num_partitions))
    pieces = [narrow(tensor, -1, i * width, (i + 1) * width) for i in range(num_partitions)]
    return tuple(p.contiguous() if contiguous_split_chunks else p for p in pieces)


@untraced
def split_tensor_into_1d_equal_chunks(tensor: Tensor, new_buffer: bool = False) -> Tensor:
    """This rank's run of the flattened tensor. Earlier ranks take any remainder."""
    require_local("split_tensor_into_1d_equal_chunks", tensor)
    peers, count = ParallelGroup(), math.prod(tensor.shape)
    chunk = take_rows(reshape(tensor, [count]), *even_range(count, peers.degree, peers.rank))
    return join([chunk], 0) if new_buffer else chunk


@untraced
def gather_split_1d_tensor(tensor: Tensor) -> Tensor:
    """The inverse of `split_tensor_into_1d_equal_chunks`, still flat. It records no gradient."""
    require_local("gather_split_1d_tensor", tensor)
    peers, flat = ParallelGroup(), reshape(tensor.detach(), [math.prod(tensor.shape)])
    if peers.degree == 1:
        return flat
    return peers.comm.all_gather(flat, peers.comm.gather_integers(flat.shape[0]))


def _header(data: Mapping[str, Any] | None, key: str, dtype: Any) -> list[int]:
    """The number of axes and then their sizes, or a code for what is wrong."""
    value = data.get(key) if isinstance(data, Mapping) else None
    if not isinstance(value, Tensor) or not value.is_dense():
        header = [_MISSING]
    else:
        header = [value.ndim, *value.shape] if value.dtype == dtype else [_WRONG_DTYPE]
    return header + [0] * (1 + _MOST_AXES - len(header))


@untraced
def broadcast_data(
    keys: Sequence[str], data: Mapping[str, Tensor] | None, datatype: Any
) -> dict[str, Tensor]:
    """The tensor group's first rank's `data[key]` for each key. Other ranks may pass None."""
    peers, keys = ParallelGroup(), list(keys)
    dtype = paddle.empty([0], datatype).dtype
    if not keys:
        return {}
    headers = [_header(data if peers.rank == 0 else None, key, dtype) for key in keys]
    if peers.degree > 1:  # a mistake on the first rank then raises on all, and none hangs
        headers = peers.comm.broadcast(paddle.to_tensor(headers, "int64")).tolist()
    for key, (axes, *_) in zip(keys, headers, strict=True):
        if axes == _MISSING:
            raise UsageError(
                f"The first rank's data has no tensor under the key {key!r}. "
                "Give it one that is neither sparse nor distributed."
            )
        if axes == _WRONG_DTYPE:
            raise UsageError(
                f"The first rank's data[{key!r}] is not {dtype_name(dtype)}. Cast it, or "
                "broadcast it in a call of its own."
            )
    shapes = [header[1 : 1 + header[0]] for header in headers]
    counts = [math.prod(shape) for shape in shapes]
    if peers.rank == 0 and data is not None:
        pieces = [reshape(data[key].detach(), [n]) for key, n in zip(keys, counts, strict=True)]
        flat = join([piece.to(paddle.get_device()) for piece in pieces], 0)
    else:
        flat = paddle.empty([sum(counts)], dtype)
    if peers.degree > 1:
        flat = peers.comm.broadcast(flat)
    starts = [sum(counts[:index]) for index in range(len(keys))]
    return {
        key: reshape(contiguous(take_rows(flat, start, start + count)), shape)
        for key, start, count, shape in zip(keys, starts, counts, shapes, strict=True)
    }
