"""Differentiable moves between replicated and split tensors.

A replicated tensor's gradient is whole on every rank. Each mapping is a pair of linear maps, and
its gradient is the same pair the other way round, so gradients of any order are right.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor

from vendor_layers.comm import Communicator
from vendor_layers.comm.base import contiguous, take_rows
from vendor_layers.errors import UsageError
from vendor_layers.layout import Layout, Shard
from vendor_layers.mesh.team import Team
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.tensors.function import Function, Saved

if TYPE_CHECKING:
    from paddle.distributed.communication.group import Group

Map = Callable[[Tensor], Tensor]


class Mapping(Function):
    label = "A model-parallel mapping"
    twice = True

    def __init__(self, there: Map, back: Map) -> None:
        self._there = there
        self._back = back

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Saved]:
        return self._there(inputs[0]), ()

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor]:
        return (Mapping(self._back, self._there)(grads[0]),)


def view(x: Tensor) -> Tensor:
    """`x` as a new tensor. A PyLayer that returns its own input counts as changing it."""
    return paddle._C_ops.reshape(x, x.shape) if 0 not in x.shape else x.clone()


def narrow(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    if start == stop or 0 in x.shape:
        shape = list(x.shape)
        shape[axis] = stop - start
        return paddle.zeros(shape, x.dtype)
    return paddle.slice(x, [axis % x.ndim], [start], [stop])


def join(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """`pieces` concatenated into memory of their own."""
    filled = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
    return paddle.concat(filled, axis) if len(filled) > 1 else contiguous(filled[0].clone())


def take_shard(whole: Tensor, shard: Shard, axis: int, *, owned_only: bool = False) -> Tensor:
    """This rank's pieces of `whole` along `axis`; if `owned_only`, zeros for its replicas."""
    owns = shard.layout.owns(shard.degree, shard.rank)
    pieces = [narrow(whole, axis, start, stop) for start, stop in shard.ranges]
    if owned_only:
        pieces = [p if own else paddle.zeros_like(p) for p, own in zip(pieces, owns, strict=True)]
    return join(pieces, axis)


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


def copy_to(x: Tensor, comm: Communicator) -> Tensor:
    return Mapping(view, comm.all_reduce)(x)


def reduce_from(x: Tensor, comm: Communicator) -> Tensor:
    return Mapping(comm.all_reduce, view)(x)


def copy_to_replicas(parameter: Tensor, comm: Communicator, shard: Shard) -> Tensor:
    return Mapping(view, lambda grad: sum_replicas(grad, comm, shard))(parameter)


def _feature_maps(comm: Communicator, shard: Shard) -> tuple[Map, Map]:
    return (
        lambda x: gather_shards(x, comm, shard, -1),
        lambda x: take_shard(x, shard, -1, owned_only=True),
    )


def gather_features(x: Tensor, comm: Communicator, shard: Shard) -> Tensor:
    return Mapping(*_feature_maps(comm, shard))(x)


def scatter_features(x: Tensor, comm: Communicator, shard: Shard) -> Tensor:
    return Mapping(*reversed(_feature_maps(comm, shard)))(x)


def _own_share(comm: Communicator, sizes: Sequence[int], axis: int) -> Map:
    start = sum(sizes[: comm.rank])
    return lambda x: join([narrow(x, axis, start, start + sizes[comm.rank])], axis)


def gather_rows(x: Tensor, comm: Communicator, sizes: Sequence[int]) -> Tensor:
    """Gather for work that every rank repeats, so that the gradient arrives whole."""
    return Mapping(lambda t: comm.all_gather(t, sizes), _own_share(comm, sizes, 0))(x)


def all_gather_rows(x: Tensor, comm: Communicator, sizes: Sequence[int]) -> Tensor:
    """Gather for work that the ranks share, so that the gradient arrives in parts."""
    mapping = Mapping(lambda t: comm.all_gather(t, sizes), lambda t: comm.reduce_scatter(t, sizes))
    if 0 in sizes:
        mapping.check_order(comm)
    return mapping(x)


def reduce_scatter_rows(x: Tensor, comm: Communicator, sizes: Sequence[int]) -> Tensor:
    mapping = Mapping(lambda t: comm.reduce_scatter(t, sizes), lambda t: comm.all_gather(t, sizes))
    if 0 in sizes:
        mapping.check_order(comm)
    return mapping(x)


def _length(x: Tensor, axis: int) -> int:
    if x.ndim == 0:
        raise UsageError("A scalar has no axis to split or gather. Reshape it to [1] first.")
    return x.shape[axis]


@untraced
def copy_to_tensor_model_parallel_region(input_: Tensor, group: Group | None = None) -> Tensor:
    """Replicated in, replicated out. The gradient is summed over the ranks."""
    team = Team(group)
    return input_ if team.degree == 1 else copy_to(input_, team.comm)


@untraced
def reduce_from_tensor_model_parallel_region(input_: Tensor, group: Group | None = None) -> Tensor:
    """Partial sums in, their replicated total out."""
    team = Team(group)
    return input_ if team.degree == 1 else reduce_from(input_, team.comm)


@untraced
def scatter_to_tensor_model_parallel_region(input_: Tensor, group: Group | None = None) -> Tensor:
    """Replicated in, this rank's share of the last axis out."""
    team = Team(group)
    if team.degree == 1:
        return input_
    shard = Shard(Layout((_length(input_, -1),), 0), team.degree, team.rank)
    team.note_shares("features", shard.sizes)
    return scatter_features(input_, team.comm, shard)


@untraced
def gather_from_tensor_model_parallel_region(input_: Tensor, group: Group | None = None) -> Tensor:
    """Split along the last axis in, replicated out."""
    team = Team(group)
    if team.degree == 1:
        return input_
    comm, sizes = team.comm, team.shares("features", _length(input_, -1))
    gather: Map = lambda x: join(gather_axis(x, comm, sizes, -1), -1)  # noqa: E731
    return Mapping(gather, _own_share(comm, sizes, -1))(input_)


@untraced
def scatter_to_sequence_parallel_region(input_: Tensor, group: Group | None = None) -> Tensor:
    """Replicated in, this rank's share of axis 0 out."""
    team = Team(group)
    if team.degree == 1:
        return input_
    comm, sizes = team.comm, team.split("sequence", _length(input_, 0))
    return Mapping(_own_share(comm, sizes, 0), lambda x: comm.all_gather(x, sizes))(input_)


@untraced
def gather_from_sequence_parallel_region(
    input_: Tensor,
    tensor_parallel_output_grad: bool = True,
    group: Group | None = None,
    *,
    sequence_length: int | None = None,
) -> Tensor:
    """Split along axis 0 in, whole out.

    Args:
        tensor_parallel_output_grad: True if each rank goes on to compute a different part of
            the result, so that the gradient is summed. False if all ranks repeat the same work.
        sequence_length: The whole length, which saves the ranks asking each other.
    """
    team = Team(group)
    if team.degree == 1:
        return input_
    sizes = team.shares("sequence", _length(input_, 0), sequence_length)
    gather = all_gather_rows if tensor_parallel_output_grad else gather_rows
    return gather(input_, team.comm, sizes)


@untraced
def reduce_scatter_to_sequence_parallel_region(
    input_: Tensor, group: Group | None = None
) -> Tensor:
    """Partial sums in, this rank's share of axis 0 of their total out."""
    team = Team(group)
    if team.degree == 1:
        return input_
    return reduce_scatter_rows(input_, team.comm, team.split("sequence", _length(input_, 0)))
