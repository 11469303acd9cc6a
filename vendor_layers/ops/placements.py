"""Moves a rank's piece of a distributed tensor between placements, on our own collectives.

Paddle's `reshard` lacks some moves on the CPU. Nothing here records a gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Partial, ProcessMesh, ReduceType, Replicate, Shard

from vendor_layers.comm import Communicator
from vendor_layers.errors import UnsupportedError
from vendor_layers.mesh import collectives
from vendor_layers.mesh.axes import current_mesh
from vendor_layers.resolver import resolve
from vendor_layers.tensors.views import join, narrow

Placements = Sequence[Any]
_REDUCTIONS = {
    ReduceType.kRedSum: "sum",
    ReduceType.kRedAvg: "sum",
    ReduceType.kRedMax: "max",
    ReduceType.kRedMin: "min",
}


# A tensor's `process_mesh` and `placements` point into it, and dangle once it is freed.


def mesh_of(x: Tensor) -> ProcessMesh:
    mesh = x.process_mesh
    return ProcessMesh(np.reshape(mesh.process_ids, mesh.shape), list(mesh.dim_names))


def placements_of(x: Tensor) -> Placements:
    def copy(placement: Any) -> Any:
        if placement.is_shard():
            return Shard(placement.get_dim())
        return Partial(placement.reduce_type()) if placement.is_partial() else Replicate()

    return list(map(copy, x.placements))


def shard_sizes(length: int, ranks: int) -> list[int]:
    """Paddle's split of a distributed tensor: full shares first, then what is left."""
    share = -(-length // ranks)
    return [max(0, min(share, length - rank * share)) for rank in range(ranks)]


def same(first: Any, second: Any) -> bool:
    return repr(first) == repr(second)  # Paddle's == takes any two Partials for equal


def gradient_placement(placement: Any) -> Any:
    return Replicate() if placement.is_partial() else placement


def move_cost(source: Any, target: Any, ranks: int) -> float:
    """What a rank receives, as a fraction of the tensor."""
    if same(source, target) or source.is_replicated():
        return 0.0
    return (2 if source.is_partial() and not target.is_shard() else 1) * (ranks - 1) / ranks


class MeshAxis:
    """The ranks that differ from this one only along one axis of a mesh."""

    def __init__(self, mesh: ProcessMesh, axis: int) -> None:
        ids = np.array(mesh.process_ids).reshape(mesh.shape)
        self._lines = np.moveaxis(ids, axis, -1).reshape(-1, ids.shape[axis]).tolist()
        me = paddle.distributed.get_rank()
        if sorted(mesh.process_ids) != list(range(paddle.distributed.get_world_size())):
            raise UnsupportedError(
                f"The mesh has ranks {mesh.process_ids}, and these operations need one of all "
                "the running ranks. On a smaller mesh, call them on local tensors."
            )
        self._line = next(line for line in self._lines if me in line)
        self.size, self.position = len(self._line), self._line.index(me)
        # Of every line, since ranks that meet along another axis must have moved alike.
        self.is_sorted = all(line == sorted(line) for line in self._lines)

    @property
    def comm(self) -> Communicator:
        return resolve().communicator(current_mesh().partition(self._lines))

    def gather(self, x: Tensor, axis: int, length: int) -> Tensor:
        ranks = sorted(self._line)  # a group's order, which a mesh need not follow
        sizes = dict(zip(self._line, shard_sizes(length, self.size), strict=True))
        pieces = collectives.gather_axis(x, self.comm, [sizes[rank] for rank in ranks], axis)
        return join([pieces[ranks.index(rank)] for rank in self._line], axis)

    def take(self, x: Tensor, axis: int) -> Tensor:
        sizes = shard_sizes(x.shape[axis], self.size)
        start = sum(sizes[: self.position])
        return join([narrow(x, axis, start, start + sizes[self.position])], axis)

    def reduce(self, x: Tensor, partial: Any) -> Tensor:
        kind = partial.reduce_type()
        if kind not in _REDUCTIONS:
            raise UnsupportedError(f"Cannot reduce {partial}. Reshard it to Replicate() first.")
        total = self.comm.all_reduce(x, _REDUCTIONS[kind])
        return total / self.size if kind == ReduceType.kRedAvg else total

    def reduce_scatter(self, x: Tensor, axis: int) -> Tensor:
        order = list(range(x.ndim))
        order[0], order[axis] = axis, 0
        sizes = shard_sizes(x.shape[axis], self.size)
        return self.comm.reduce_scatter(x.transpose(order), sizes).transpose(order).contiguous()


def move(
    x: Tensor,
    shape: Sequence[int],
    axes: Sequence[MeshAxis],
    source: Placements,
    target: Placements,
) -> Tensor:
    """This rank's piece under `target`, from its piece `x` under `source`."""
    now = list(source)
    changing = [i for i, axis in enumerate(axes) if axis.size > 1 and not same(now[i], target[i])]
    for i in changing:
        if now[i].is_shard():
            dim = now[i].get_dim()
            x, now[i] = axes[i].gather(x, dim, shape[dim]), Replicate()
    for i in changing:
        if now[i].is_partial():
            summed = now[i].reduce_type() == ReduceType.kRedSum
            if summed and target[i].is_shard() and axes[i].is_sorted and math.prod(x.shape):
                x, now[i] = axes[i].reduce_scatter(x, target[i].get_dim()), target[i]
            else:
                x, now[i] = axes[i].reduce(x, now[i]), Replicate()
    for i in changing:
        if now[i].is_replicated() and target[i].is_shard():
            x = axes[i].take(x, target[i].get_dim())
        elif now[i].is_replicated() and same(target[i], Partial()) and axes[i].position:
            x = paddle.zeros_like(x)
    return x
