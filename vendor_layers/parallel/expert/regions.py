"""Into and out of experts that the tensor group splits.

Inside, every rank has all the group's tokens. Results and gradients there are partial sums.
"""

from __future__ import annotations

from collections.abc import Callable

from paddle import Tensor

from vendor_layers.core.layout import Layout, Shard
from vendor_layers.mesh import collectives
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.tensors.function import Mapping

Leave = Callable[[Tensor], Tensor]


def enter_replicated(x: Tensor, peers: ParallelGroup) -> tuple[Tensor, Leave]:
    if peers.degree == 1:
        return x, lambda out: out
    return collectives.copy_to(x, peers.comm), lambda out: collectives.reduce_from(out, peers.comm)


def enter_from_rows(x: Tensor, peers: ParallelGroup) -> tuple[Tensor, Leave]:
    if peers.degree == 1:
        return x, lambda out: out
    comm, sizes = peers.comm, peers.tell(x.shape[0], "a gather of tokens for experts")
    whole = collectives.all_gather_rows(x, comm, sizes)
    return whole, lambda out: collectives.reduce_scatter_rows(out, comm, sizes)


def enter_from_features(x: Tensor, peers: ParallelGroup, width: int) -> tuple[Tensor, Leave]:
    if peers.degree == 1:
        return x, lambda out: out
    comm, shard = peers.comm, Shard(Layout((width,), 0), peers.degree, peers.rank)

    def gather(part: Tensor) -> Tensor:
        return collectives.gather_shards(part, comm, shard, -1)

    def scatter(partial: Tensor) -> Tensor:
        return collectives.take_shard(comm.all_reduce(partial), shard, -1)

    return Mapping(gather, scatter)(x), lambda out: Mapping(scatter, gather)(out)
