"""Megatron's view of the mesh. Without one, every size is 1 and every rank is 0."""

from __future__ import annotations

import paddle

from vendor_layers import resolver
from vendor_layers.errors import UsageError
from vendor_layers.layout import whole_number
from vendor_layers.mesh.axes import (
    BATCH_AXES,
    PIPELINE,
    TENSOR,
    Mesh,
    current_mesh,
    destroy_mesh,
    start_fleet,
)
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.training import guards


class _Default(int):
    """Tells an omitted size from an explicit 1, when adopting the user's fleet."""


_ONE = _Default(1)


def initialize_model_parallel(
    tensor_model_parallel_size: int = _ONE,
    pipeline_model_parallel_size: int = _ONE,
    virtual_pipeline_model_parallel_size: int | None = None,
) -> None:
    """Create the groups with `fleet.init`, or adopt those of an earlier `fleet.init`.

    The remaining ranks form the data-parallel groups. Every rank must make this call.
    """
    tensor = whole_number("tensor_model_parallel_size", tensor_model_parallel_size)
    pipeline = whole_number("pipeline_model_parallel_size", pipeline_model_parallel_size)
    virtual = virtual_pipeline_model_parallel_size
    mesh = current_mesh()
    if mesh.hybrid is not None:
        have = mesh.group(TENSOR).nranks, mesh.group(PIPELINE).nranks
        tensor = have[0] if tensor_model_parallel_size is _ONE else tensor
        pipeline = have[1] if pipeline_model_parallel_size is _ONE else pipeline
        if (tensor, pipeline) != have:
            raise UsageError(
                f"Asked for tensor size {tensor} and pipeline size {pipeline}, but fleet is "
                f"initialised with {have[0]} and {have[1]}. Pass those, or call "
                "mpu.destroy_model_parallel() first."
            )
    if virtual is not None:
        virtual = whole_number("virtual_pipeline_model_parallel_size", virtual)
        if virtual > 1 and pipeline == 1:
            raise UsageError("Virtual stages need a pipeline_model_parallel_size of at least 2.")
    resolver.resolve()  # moves Paddle to the requested device before any group exists
    if mesh.hybrid is None:
        start_fleet(tensor, pipeline)
    if not (mesh := current_mesh()).is_adopted:
        mesh.sizes, mesh.ranks, mesh.is_adopted = {}, {}, True
        # Now, while every rank is here: fleet does not make these.
        mesh.group(PIPELINE, TENSOR)
        mesh.group(*BATCH_AXES)
        mesh.ends()
    mesh.virtual_stages, mesh.virtual_stage = virtual, None if virtual is None else 0
    guards.install()


def _adopted_mesh() -> Mesh:
    mesh = current_mesh()
    mesh.require_groups()
    if not mesh.is_adopted and mesh.group(PIPELINE).nranks > 1:
        raise UsageError("Call mpu.initialize_model_parallel() on every rank, after fleet.init.")
    return mesh


def model_parallel_is_initialized() -> bool:
    return current_mesh().hybrid is not None


def is_unitialized() -> bool:
    return not model_parallel_is_initialized()


def destroy_model_parallel() -> None:
    """Forget the groups, fleet's included, so that they can be initialised at other sizes."""
    destroy_mesh()


def _override(table: dict[str, int], axis: str, value: int | None, minimum: int) -> None:
    if value is None:
        table.pop(axis, None)
    else:
        table[axis] = whole_number("A world size" if minimum else "A rank", value, minimum)


def _batch_mesh() -> Mesh:
    mesh = current_mesh()
    mesh.require_known_axes("mpu's data group")
    return mesh


def get_data_parallel_group() -> Group:
    """The ranks that train on different samples: fleet's data times sharding."""
    return _batch_mesh().group(*BATCH_AXES)


def get_data_parallel_rank() -> int:
    return _batch_mesh().rank(*BATCH_AXES)


def get_data_parallel_world_size() -> int:
    return _batch_mesh().size(*BATCH_AXES)


def get_model_parallel_group() -> Group:
    """The ranks that together hold one copy of the model: tensor times pipeline."""
    return _adopted_mesh().group(TENSOR, PIPELINE)


def get_embedding_group() -> Group:
    """This rank and its counterpart at the other end of the pipeline."""
    group = _adopted_mesh().ends()
    if group is None:
        raise UsageError("Only the first and last pipeline stages have an embedding group.")
    return group


def get_tensor_model_parallel_group() -> Group:
    return current_mesh().group(TENSOR)


def get_tensor_model_parallel_rank() -> int:
    return current_mesh().rank(TENSOR)


def get_tensor_model_parallel_world_size() -> int:
    return current_mesh().size(TENSOR)


def set_tensor_model_parallel_rank(rank: int | None) -> None:
    """Make layers build this rank's shard, as offline tools do. None restores the real rank."""
    _override(current_mesh().ranks, TENSOR, rank, 0)


def set_tensor_model_parallel_world_size(world_size: int | None) -> None:
    _override(current_mesh().sizes, TENSOR, world_size, 1)


def get_tensor_model_parallel_src_rank() -> int:
    """The global rank of the first member of this tensor group."""
    if is_unitialized():
        return paddle.distributed.get_rank()
    return get_tensor_model_parallel_group().ranks[0]


def get_pipeline_model_parallel_group() -> Group:
    return current_mesh().group(PIPELINE)


def get_pipeline_model_parallel_rank() -> int:
    return current_mesh().rank(PIPELINE)


def get_pipeline_model_parallel_world_size() -> int:
    return current_mesh().size(PIPELINE)


def set_pipeline_model_parallel_rank(rank: int | None) -> None:
    _override(current_mesh().ranks, PIPELINE, rank, 0)


def set_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    _override(current_mesh().sizes, PIPELINE, world_size, 1)


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    return current_mesh().virtual_stage


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    current_mesh().virtual_stage = None if rank is None else whole_number("A rank", rank, 0)


def _global_rank_of_stage(stage: int) -> int:
    if is_unitialized():
        return paddle.distributed.get_rank()
    ranks = get_pipeline_model_parallel_group().ranks
    return ranks[stage % len(ranks)]


def get_pipeline_model_parallel_first_rank() -> int:
    return _global_rank_of_stage(0)


def get_pipeline_model_parallel_last_rank() -> int:
    return _global_rank_of_stage(-1)


def get_pipeline_model_parallel_next_rank() -> int:
    return _global_rank_of_stage(get_pipeline_model_parallel_rank() + 1)


def get_pipeline_model_parallel_prev_rank() -> int:
    return _global_rank_of_stage(get_pipeline_model_parallel_rank() - 1)


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    mesh = current_mesh()
    if not ignore_virtual and mesh.virtual_stages is not None and mesh.virtual_stage != 0:
        return False
    return get_pipeline_model_parallel_rank() == 0


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    size = current_mesh().virtual_stages
    if not ignore_virtual and size is not None and current_mesh().virtual_stage != size - 1:
        return False
    return get_pipeline_model_parallel_rank() == get_pipeline_model_parallel_world_size() - 1
