"""Into and out of experts that the tensor group splits.

Inside, every rank has all the group's tokens, as one matrix. Results and gradients there are
partial sums.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import paddle
from paddle import Tensor

from vendor_layers.core.layout import Layout, Shard
from vendor_layers.mesh import collectives
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.arguments import zeros_from
from vendor_layers.tensors.dtypes import cast, widened
from vendor_layers.tensors.function import Mapping
from vendor_layers.tensors.substitutes import zero_unless
from vendor_layers.tensors.views import reshape

Leave = Callable[[Tensor], Tensor]


def enter_replicated(x: Tensor, peers: ParallelGroup) -> tuple[Tensor, Leave]:
    if peers.degree == 1:
        return x, lambda out: out
    return collectives.copy_to(x, peers.comm), lambda out: collectives.reduce_from(out, peers.comm)


def enter_from_rows(
    x: Tensor, real: Tensor | None, peers: ParallelGroup
) -> tuple[Tensor, Tensor | None, Leave]:
    """`real` is gathered too. A rank that gives none has no padding."""
    if peers.degree == 1:
        return x, real, lambda out: out
    told = peers.tell(2 * x.shape[0] + (real is not None), "a gather of tokens for experts")
    comm, sizes = peers.comm, [number // 2 for number in told]
    if any(number % 2 for number in told):
        own = paddle.ones(x.shape[:-1], "float32") if real is None else real
        real = comm.all_gather(own, sizes)
    whole = collectives.all_gather_rows(x, comm, sizes)
    return whole, real, lambda out: collectives.reduce_scatter_rows(out, comm, sizes)


def enter_from_features(x: Tensor, peers: ParallelGroup, width: int) -> tuple[Tensor, Leave]:
    if peers.degree == 1:
        return x, lambda out: out
    comm, shard = peers.comm, Shard(Layout((width,), 0), peers.degree, peers.rank)

    def gather(part: Tensor) -> Tensor:
        return collectives.gather_shards(part, comm, shard, -1)

    def scatter(partial: Tensor) -> Tensor:
        return collectives.take_shard(comm.all_reduce(partial), shard, -1)

    return Mapping(gather, scatter)(x), lambda out: Mapping(scatter, gather)(out)


def enter_as_tokens(x: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor | None, Leave]:
    """`[T, hidden]`, and `real` as `[T, 1]`. Padding is zeros on the way in and on the way out.

    A rank with no token gets one of padding, so that it takes the same steps as the others.
    """
    shape, matrix = x.shape, [math.prod(x.shape[:-1]), x.shape[-1]]
    if 0 in shape:
        filler = zeros_from([1, shape[-1]], x)
        return filler, paddle.zeros([1, 1], "float32"), lambda out: zeros_from(shape, out)
    if real is None:  # `Tensor.reshape` would leave out its step where the shape stays
        return reshape(x, matrix), None, lambda out: reshape(out, shape)
    real = real.reshape([matrix[0], 1])
    is_real = real > 0

    def inwards(t: Tensor) -> Tensor:
        wide = widened(t) if t.place.is_cpu_place() else t  # which has no 16-bit `where`
        return cast(zero_unless(is_real, wide.reshape(matrix)), t.dtype)

    def outwards(t: Tensor) -> Tensor:
        return inwards(t).reshape(shape)

    return Mapping(inwards, outwards)(x), real, lambda out: Mapping(outwards, inwards)(out)
