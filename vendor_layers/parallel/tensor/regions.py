"""Megatron's mappings into and out of tensor- and sequence-parallel regions."""

from __future__ import annotations

from paddle import Tensor

from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import UsageError
from vendor_layers.mesh.collectives import (
    all_gather_rows,
    between,
    copy_to,
    gather_axis,
    gather_rows,
    own_share,
    reduce_from,
    reduce_scatter_rows,
    scatter_features,
)
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.tensors.dtypes import require_local
from vendor_layers.tensors.function import Map, Mapping
from vendor_layers.tensors.placement import FEATURES, TOKENS, WHOLE
from vendor_layers.tensors.views import join


def _peers(group: Group | None, x: Tensor) -> ParallelGroup:
    peers = ParallelGroup(group)
    if peers.degree > 1:
        require_local("A model-parallel mapping", x)
    return peers


def _length(x: Tensor, axis: int) -> int:
    if x.ndim == 0:
        raise UsageError("A scalar has no axis to split or gather. Reshape it to [1] first.")
    return x.shape[axis]


@untraced
def copy_to_tensor_model_parallel_region(input_: Tensor, group: Group | None = None) -> Tensor:
    """Replicated in, replicated out. The gradient is summed over the ranks."""
    peers = _peers(group, input_)
    return input_ if peers.degree == 1 else copy_to(input_, peers.comm)


@untraced
def reduce_from_tensor_model_parallel_region(input_: Tensor, group: Group | None = None) -> Tensor:
    """Partial sums in, their replicated total out."""
    peers = _peers(group, input_)
    return input_ if peers.degree == 1 else reduce_from(input_, peers.comm)


@untraced
def scatter_to_tensor_model_parallel_region(input_: Tensor, group: Group | None = None) -> Tensor:
    """Replicated in, this rank's share of the last axis out."""
    peers = _peers(group, input_)
    if peers.degree == 1:
        return input_
    shard = Shard(Layout((_length(input_, -1),), 0), peers.degree, peers.rank)
    return scatter_features(input_, peers.comm, shard)


@untraced
def gather_from_tensor_model_parallel_region(input_: Tensor, group: Group | None = None) -> Tensor:
    """Split along the last axis in, replicated out."""
    peers = _peers(group, input_)
    if peers.degree == 1:
        return input_
    comm, sizes = peers.comm, peers.shares("features", _length(input_, -1))
    gather: Map = lambda x: join(gather_axis(x, comm, sizes, -1), -1)  # noqa: E731
    return Mapping(gather, own_share(comm, sizes, -1), between(comm, FEATURES, WHOLE))(input_)


@untraced
def scatter_to_sequence_parallel_region(input_: Tensor, group: Group | None = None) -> Tensor:
    """Replicated in, this rank's share of axis 0 out."""
    peers = _peers(group, input_)
    if peers.degree == 1:
        return input_
    comm, sizes = peers.comm, peers.split(_length(input_, 0))
    boundary = between(comm, WHOLE, TOKENS)
    return Mapping(own_share(comm, sizes, 0), lambda x: comm.all_gather(x, sizes), boundary)(input_)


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
    peers = _peers(group, input_)
    if peers.degree == 1:
        return input_
    sizes = peers.shares("sequence", _length(input_, 0), sequence_length)
    gather = all_gather_rows if tensor_parallel_output_grad else gather_rows
    return gather(input_, peers.comm, sizes)


@untraced
def reduce_scatter_to_sequence_parallel_region(
    input_: Tensor, group: Group | None = None
) -> Tensor:
    """Partial sums in, this rank's share of axis 0 of their total out."""
    peers = _peers(group, input_)
    if peers.degree == 1:
        return input_
    return reduce_scatter_rows(input_, peers.comm, peers.split(_length(input_, 0)))
