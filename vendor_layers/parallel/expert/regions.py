"""Into and out of experts that the tensor group splits.

Inside, every rank has all the group's tokens. Results and gradients there are partial sums.
"""

from __future__ import annotations

from collections.abc import Callable

from paddle import Tensor

from vendor_layers.layout import Layout, Shard
from vendor_layers.mesh import collectives
from vendor_layers.mesh.team import Team
from vendor_layers.tensors.function import Mapping

Leave = Callable[[Tensor], Tensor]


def enter_replicated(x: Tensor, team: Team) -> tuple[Tensor, Leave]:
    if team.degree == 1:
        return x, lambda out: out
    return collectives.copy_to(x, team.comm), lambda out: collectives.reduce_from(out, team.comm)


def enter_from_rows(x: Tensor, team: Team) -> tuple[Tensor, Leave]:
    if team.degree == 1:
        return x, lambda out: out
    comm, sizes = team.comm, team.tell(x.shape[0], "a gather of tokens for experts")
    whole = collectives.all_gather_rows(x, comm, sizes)
    return whole, lambda out: collectives.reduce_scatter_rows(out, comm, sizes)


def enter_from_features(x: Tensor, team: Team, width: int) -> tuple[Tensor, Leave]:
    if team.degree == 1:
        return x, lambda out: out
    comm, shard = team.comm, Shard(Layout((width,), 0), team.degree, team.rank)

    def gather(part: Tensor) -> Tensor:
        return collectives.gather_shards(part, comm, shard, -1)

    def scatter(partial: Tensor) -> Tensor:
        return collectives.take_shard(comm.all_reduce(partial), shard, -1)

    return Mapping(gather, scatter)(x), lambda out: Mapping(scatter, gather)(out)
