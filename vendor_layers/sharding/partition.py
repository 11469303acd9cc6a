"""Which ranks share out a parameter, and who gets what."""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import (
    BATCH_AXES,
    DATA,
    EXPERT,
    EXPERT_DATA,
    SHARDING,
    current_mesh,
    start_fleet,
)
from vendor_layers.mesh.degrees import Degrees
from vendor_layers.mesh.records import Record
from vendor_layers.paddle_internals.groups import Group

_CHOICES = (SHARDING,), (DATA,), BATCH_AXES
_START = "mpu.initialize_model_parallel(sharding_parallel_size=...)"


def sharding_axes(group: Group | None, replicas: Group | None) -> tuple[str, ...]:
    """The axes that `group` spans. By default the sharding axis, or without one the data axis."""
    if current_mesh().hybrid is None:
        _start_mesh(group, replicas)
    mesh, me = current_mesh(), paddle.distributed.get_rank()
    mesh.require_known_axes("group_sharded_parallel")
    if group is None:
        return (SHARDING,) if mesh.is_running(SHARDING) else (DATA,)
    for axes in _CHOICES:
        if list(group.ranks) in mesh.lines(*axes) and me in group.ranks:
            return axes
    raise UsageError(
        f"group_sharded_parallel was given ranks {group.ranks}, which are neither this rank's "
        f"data group nor its sharding group. Leave group= out, and set its size with {_START}."
    )


def _start_mesh(group: Group | None, replicas: Group | None) -> None:
    world = paddle.distributed.get_world_size()
    size = world if group is None else group.nranks
    if size * (1 if replicas is None else replicas.nranks) != world:
        raise UsageError(
            f"group_sharded_parallel was given {size} of the {world} ranks, and cannot tell what "
            f"the others do. Call {_START} first."
        )
    # Neighbours form the sharding axis, and ranks that lie apart the data axis.
    is_apart = group is not None and max(group.ranks) - min(group.ranks) >= size
    start_fleet(Degrees(sharding=world // size if is_apart else size))


def holders(record: Record, axes: Sequence[str]) -> Group | None:
    """The ranks along `axes` that hold copies of such a parameter, if there are several.

    All ranks must ask about the same records, since they make a new group together.
    """
    if record.distinct:
        return None
    if EXPERT in record.axes:
        axes = [EXPERT_DATA if axis == DATA else axis for axis in axes]
    group = current_mesh().group(*axes)
    for split in record.real_splits:
        if split.group is not None and len(set(split.group.ranks) & set(group.ranks)) > 1:
            raise UsageError(
                f"A layer is split over ranks {split.group.ranks}, and those of them in "
                f"{group.ranks} were to share out copies of it. Make the groups with {_START}."
            )
    return group if group.nranks > 1 else None


def nominal_size(parameter: Tensor, record: Record) -> int:
    """Its elements, averaged over its shards, so that ranks with uneven ones decide alike."""
    splits = record.real_splits
    whole = math.prod(splits[0].shard.layout.shape if splits else parameter.shape)
    return whole // math.prod(split.shard.degree for split in splits)


def owners(sizes: Sequence[int], count: int) -> list[int]:
    """Each goes to the rank that has least so far. The libraries' checkpoints rely on that rule."""
    loads, found = [0] * count, []
    for size in sizes:
        found.append(loads.index(min(loads)))
        loads[found[-1]] += size
    return found
