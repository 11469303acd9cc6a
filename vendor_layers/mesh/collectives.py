"""Differentiable moves between replicated and split tensors.

A replicated tensor's gradient is whole on every rank. Each mapping is a pair of linear maps, and
its gradient is the same pair the other way round, so gradients of any order are right.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from vendor_layers.comm import Communicator
from vendor_layers.core.layout import Shard
from vendor_layers.errors import UnsupportedError
from vendor_layers.mesh.axes import current_mesh
from vendor_layers.tensors.dtypes import cast, widened
from vendor_layers.tensors.function import Function, Map, Mapping, Saved
from vendor_layers.tensors.placement import FEATURES, TOKENS, WHOLE, Boundary, Placement
from vendor_layers.tensors.views import join, narrow, take_rows, view


def check_order(function: Function, comm: Communicator) -> None:
    """Have backward confirm that every rank is at this call. Use it where a share is empty.

    Paddle orders backward by the shape of the graph, which an empty tensor can change. Two
    collectives of one size would then swap their gradients unnoticed.
    """
    turns = current_mesh().turns
    turns[comm.group] += 1
    turn = turns[comm.group]

    def check() -> None:
        if len(set(comm.gather_integers(turn))) > 1:
            raise UnsupportedError(
                "The sequence is shorter than the tensor degree, and a rank with no tokens "
                "runs this model's branches backward in another order. Pad the sequence to "
                f"at least {comm.size}."
            )

    function.before_backward = check


def take_shard(whole: Tensor, shard: Shard, axis: int, *, owned_only: bool = False) -> Tensor:
    """This rank's pieces of `whole` along `axis`; if `owned_only`, zeros for its replicas."""
    owns = shard.layout.owns(shard.degree, shard.rank)
    pieces = [narrow(whole, axis, start, stop) for start, stop in shard.ranges]
    if owned_only:
        pieces = [p if own else paddle.zeros_like(p) for p, own in zip(pieces, owns, strict=True)]
    return join(pieces, axis)


def take_shards(whole: Tensor, shards: Sequence[Shard]) -> Tensor:
    """What is left of `whole` after splits of several of its axes."""
    for shard in shards:
        whole = take_shard(whole, shard, shard.layout.axis or 0) if shard.is_split else whole
    return whole


def gather_axis(x: Tensor, comm: Communicator, sizes: Sequence[int], axis: int) -> list[Tensor]:
    """Every rank's `x`, whose lengths along `axis` are `sizes`."""
    axis %= x.ndim
    before, after = list(x.shape[:axis]), list(x.shape[axis + 1 :])
    others = math.prod(before + after)
    flat = comm.all_gather(x.reshape([others * x.shape[axis]]), [others * n for n in sizes])
    starts = [others * sum(sizes[:rank]) for rank in range(comm.size)]
    return [
        take_rows(flat, start, start + others * size).reshape([*before, size, *after])
        if others * size
        else paddle.zeros([*before, size, *after], x.dtype)
        for start, size in zip(starts, sizes, strict=True)
    ]


def gather_shards(x: Tensor, comm: Communicator, shard: Shard, axis: int) -> Tensor:
    """The whole of a tensor that is split along `axis`. Of replicas, the first counts."""
    shards = gather_axis(x, comm, shard.sizes, axis)
    layout = shard.layout
    if len(layout.parts) == 1 and not shard.has_replicas:
        return join(shards, axis)
    pieces = {}
    for rank, tensor in enumerate(shards):
        offset = 0
        for start, stop in layout.ranges(shard.degree, rank):
            if (start, stop) not in pieces:
                pieces[start, stop] = narrow(tensor, axis, offset, offset + stop - start)
            offset += stop - start
    return join([pieces[span] for span in sorted(pieces)], axis)


def sum_replicas(x: Tensor, comm: Communicator, shard: Shard) -> Tensor:
    """A shard in which each replicated range holds the sum over the ranks that share it."""
    layout, axis = shard.layout, shard.layout.axis or 0
    pieces = []
    offset = part_start = 0
    for index, (start, stop) in enumerate(shard.ranges):
        piece = narrow(x, axis, offset, offset + stop - start)
        if not all(layout.owns(shard.degree, rank)[index] for rank in range(shard.degree)):
            before, after = list(x.shape), list(x.shape)
            before[axis] = start - part_start
            after[axis] = part_start + layout.parts[index] - stop
            part = join([paddle.zeros(before, x.dtype), piece, paddle.zeros(after, x.dtype)], axis)
            total = comm.all_reduce(part, overwrite=True)
            piece = narrow(total, axis, before[axis], before[axis] + stop - start)
        pieces.append(piece)
        offset += stop - start
        part_start += layout.parts[index]
    return join(pieces, axis)


def between(comm: Communicator, before: Placement, after: Placement) -> Boundary:
    return Boundary(comm.group, (before,), after)


def copy_to(x: Tensor, comm: Communicator) -> Tensor:
    return Mapping(view, comm.all_reduce, between(comm, WHOLE, FEATURES))(x)


def reduce_from(x: Tensor, comm: Communicator) -> Tensor:
    return Mapping(comm.all_reduce, view, between(comm, FEATURES, WHOLE))(x)


class _ScaledGradient(Function):
    label = "A mixture of experts"
    remedy = "Use one data-parallel rank and no tensor group for create_graph=True."

    def __init__(self, factor: float) -> None:
        self._factor = factor

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Saved]:
        return view(inputs[0]), ()

    def backward(self, saved: Saved, *grads: Tensor) -> Sequence[Tensor]:
        (grad,) = grads
        return [grad if 0 in grad.shape else cast(widened(grad) * self._factor, grad.dtype)]


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """`x` as it is, with `factor` times the gradient."""
    return x if factor == 1 else _ScaledGradient(factor)(x)


def sum_among(x: Tensor, comm: Communicator) -> Tensor:
    """A total with which each rank goes on to do different work."""
    return Mapping(comm.all_reduce, comm.all_reduce)(x)


def copy_to_replicas(parameter: Tensor, comm: Communicator, shard: Shard) -> Tensor:
    return Mapping(view, lambda grad: sum_replicas(grad, comm, shard))(parameter)


def _feature_maps(comm: Communicator, shard: Shard) -> tuple[Map, Map]:
    return (
        lambda x: gather_shards(x, comm, shard, -1),
        lambda x: take_shard(x, shard, -1, owned_only=True),
    )


def gather_features(x: Tensor, comm: Communicator, shard: Shard) -> Tensor:
    return Mapping(*_feature_maps(comm, shard), between(comm, FEATURES, WHOLE))(x)


def scatter_features(x: Tensor, comm: Communicator, shard: Shard) -> Tensor:
    gather, scatter = _feature_maps(comm, shard)
    return Mapping(scatter, gather, between(comm, WHOLE, FEATURES))(x)


def own_share(comm: Communicator, sizes: Sequence[int], axis: int) -> Map:
    start = sum(sizes[: comm.rank])
    return lambda x: join([narrow(x, axis, start, start + sizes[comm.rank])], axis)


def gather_rows(
    x: Tensor, comm: Communicator, sizes: Sequence[int], rows: Placement = TOKENS
) -> Tensor:
    """Gather for work that every rank repeats, so that the gradient arrives whole."""
    boundary = between(comm, rows, WHOLE)
    return Mapping(lambda t: comm.all_gather(t, sizes), own_share(comm, sizes, 0), boundary)(x)


def all_gather_rows(x: Tensor, comm: Communicator, sizes: Sequence[int]) -> Tensor:
    """Gather for work that the ranks share, so that the gradient arrives in parts."""
    mapping = Mapping(
        lambda t: comm.all_gather(t, sizes),
        lambda t: comm.reduce_scatter(t, sizes),
        between(comm, TOKENS, FEATURES),
    )
    if 0 in sizes:
        check_order(mapping, comm)
    return mapping(x)


def reduce_scatter_rows(x: Tensor, comm: Communicator, sizes: Sequence[int]) -> Tensor:
    mapping = Mapping(
        lambda t: comm.reduce_scatter(t, sizes),
        lambda t: comm.all_gather(t, sizes),
        between(comm, FEATURES, TOKENS),
    )
    if 0 in sizes:
        check_order(mapping, comm)
    return mapping(x)
