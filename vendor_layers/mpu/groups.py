"""Megatron's view of the mesh. Without one, every size is 1 and every rank is 0."""

from __future__ import annotations

from dataclasses import replace

import paddle

from vendor_layers import resolver
from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import (
    BATCH_AXES,
    CONTEXT,
    DATA,
    EXPERT,
    PIPELINE,
    TENSOR,
    TENSOR_X,
    TENSOR_Y,
    Mesh,
    current_mesh,
    destroy_mesh,
    require_agreement,
    start_fleet,
)
from vendor_layers.mesh.degrees import Degrees
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.groups import Group, group_of_one
from vendor_layers.pipeline import schedules
from vendor_layers.sharding import wrappers as sharding
from vendor_layers.training import optimizer_patches


class _Default(int):
    """Tells an omitted size from an explicit 1, when adopting the user's fleet."""


_ONE = _Default(1)


def initialize_model_parallel(
    tensor_model_parallel_size: int = _ONE,
    pipeline_model_parallel_size: int = _ONE,
    virtual_pipeline_model_parallel_size: int | None = None,
    *,
    context_parallel_size: int | None = None,
    expert_parallel_size: int | None = None,
    sharding_parallel_size: int | None = None,
    tp_x: int | None = None,
    tp_y: int | None = None,
) -> None:
    """Create the groups with `fleet.init`, or adopt those of an earlier `fleet.init`.

    The remaining ranks form the data-parallel groups. Every rank must make this call.

    Args:
        context_parallel_size: How many ranks share each sequence. It is fleet's `sep_degree`.
        expert_parallel_size: How many of the data-parallel ranks share out the experts.
        sharding_parallel_size: How many of the data-parallel ranks `group_sharded_parallel` shares
            the model among. By default it takes them all. It is fleet's `sharding_degree`.
        tp_x, tp_y: The tensor group as a grid, for the 2-D layers. Their product is its size.
    """
    given = {
        "tensor_model_parallel_size": tensor_model_parallel_size,
        "pipeline_model_parallel_size": pipeline_model_parallel_size,
        "context_parallel_size": context_parallel_size,
        "expert_parallel_size": expert_parallel_size,
        "sharding_parallel_size": sharding_parallel_size,
        "tp_x": tp_x,
        "tp_y": tp_y,
    }
    sizes = {
        name: whole_number(name, size)
        for name, size in given.items()
        if size is not _ONE and (size is not None or "model" in name)
    }
    mesh, virtual = current_mesh(), virtual_pipeline_model_parallel_size
    degrees, world = _requested(sizes, mesh), paddle.distributed.get_world_size()
    if virtual is not None:
        virtual = whole_number("virtual_pipeline_model_parallel_size", virtual)
        if virtual > 1 and degrees.pipeline == 1:
            raise UsageError("Virtual stages need a pipeline_model_parallel_size of at least 2.")
    resolver.resolve()  # moves Paddle to the requested device before any group exists
    if not mesh.is_adopted:
        require_agreement(str(degrees))
        degrees.require_fit(world)
    if mesh.hybrid is None:
        start_fleet(degrees)
    if not (mesh := current_mesh()).is_adopted:
        _adopt(mesh, degrees)
    mesh.virtual_stages, mesh.virtual_stage = virtual, None if virtual is None else 0
    optimizer_patches.install()
    schedules.await_first_pipeline()
    sharding.await_first_use()


def _requested(sizes: dict[str, int], mesh: Mesh) -> Degrees:
    """A size that is left out is that of the running mesh."""
    have, x, y = mesh.degrees, sizes.get("tp_x"), sizes.get("tp_y")
    usual = (x or 1) * (y or 1) if mesh.hybrid is None else have.tensor
    tensor = sizes.get("tensor_model_parallel_size", usual)
    y = y or (max(tensor // x, 1) if x else have.tp_y)
    if tensor % y or (x or tensor // y) * y != tensor:
        grids = [f"{n} by {tensor // n}" for n in range(1, tensor + 1) if tensor % n == 0]
        raise UsageError(
            f"tp_x times tp_y must be the tensor size, {tensor}. Use {' or '.join(grids)}."
        )
    asked = Degrees(
        tensor,
        sizes.get("pipeline_model_parallel_size", have.pipeline),
        sizes.get("context_parallel_size", have.context),
        sizes.get("expert_parallel_size", have.expert),
        y,
        sizes.get("sharding_parallel_size", have.sharding),
    )
    settled = asked if mesh.is_adopted else replace(asked, expert=1, tp_y=1)
    if mesh.hybrid is not None and settled != have:
        raise UsageError(
            f"Asked for {asked}, but fleet is initialised with {have}. Pass those, or call "
            "mpu.destroy_model_parallel() first."
        )
    return asked


def _adopt(mesh: Mesh, degrees: Degrees) -> None:
    """Make the groups that fleet does not, now, while every rank is here."""
    data = mesh.group(DATA).nranks
    if data % degrees.expert:
        sizes = [str(size) for size in range(1, data + 1) if data % size == 0]
        raise UsageError(
            f"Experts are shared out among fleet's dp_degree of {data}, so expert_parallel_size "
            f"must be {' or '.join(sizes)}."
        )
    mesh.sizes, mesh.ranks, mesh.is_adopted = {}, {}, True
    if degrees.expert > 1:
        mesh.divide(DATA, data // degrees.expert, degrees.expert)
    if degrees.tp_y > 1:
        mesh.divide(TENSOR, degrees.tp_y, degrees.tensor // degrees.tp_y)
    mesh.group(PIPELINE, TENSOR)
    mesh.group(*BATCH_AXES)
    mesh.group(CONTEXT, TENSOR_Y)
    mesh.ends()
    if resolver.resolve().device != "cpu":
        mesh.background_group()


def _adopted_mesh() -> Mesh:
    mesh = current_mesh()
    mesh.require_groups()
    if not mesh.is_adopted and mesh.group(PIPELINE).nranks > 1:
        raise UsageError("Call mpu.initialize_model_parallel() on every rank, after fleet.init.")
    return mesh


def model_parallel_is_initialized() -> bool:
    """Whether fleet's groups exist, whoever made them."""
    return current_mesh().hybrid is not None


def is_unitialized() -> bool:
    """The opposite of `model_parallel_is_initialized`, in Megatron's spelling."""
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
    """This rank's place in its data group, from 0."""
    return _batch_mesh().rank(*BATCH_AXES)


def get_data_parallel_world_size() -> int:
    """The number of ranks in the data group."""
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
    """The ranks that split each weight of this stage between them."""
    return current_mesh().group(TENSOR)


def get_tensor_model_parallel_rank() -> int:
    """This rank's place in its tensor group, from 0."""
    return current_mesh().rank(TENSOR)


def get_tensor_model_parallel_world_size() -> int:
    """The number of ranks in the tensor group."""
    return current_mesh().size(TENSOR)


def set_tensor_model_parallel_rank(rank: int | None) -> None:
    """Make layers build this rank's shard, as offline tools do. None restores the real rank."""
    _override(current_mesh().ranks, TENSOR, rank, 0)


def set_tensor_model_parallel_world_size(world_size: int | None) -> None:
    """Make layers build shards of this degree, as offline tools do. None restores the real one."""
    _override(current_mesh().sizes, TENSOR, world_size, 1)


def get_tensor_model_parallel_src_rank() -> int:
    """The global rank of the first member of this tensor group."""
    if is_unitialized():
        return paddle.distributed.get_rank()
    return get_tensor_model_parallel_group().ranks[0]


def _group_along(*axes: str) -> Group:
    """This rank alone if there are no groups, so that a model also runs in a plain script."""
    peers = ParallelGroup.along(*axes)
    return peers.group if peers.degree > 1 else group_of_one(paddle.distributed.get_rank())


def get_context_parallel_group() -> Group:
    """The ranks that hold different parts of the same sequences."""
    return _group_along(CONTEXT)


def get_context_parallel_rank() -> int:
    """This rank's place in its context group, from 0."""
    return current_mesh().rank(CONTEXT)


def get_context_parallel_world_size() -> int:
    """The number of ranks in the context group."""
    return current_mesh().size(CONTEXT)


def get_expert_model_parallel_group() -> Group:
    """The data-parallel ranks that together hold one copy of the experts."""
    return _group_along(EXPERT)


def get_expert_model_parallel_rank() -> int:
    """This rank's place in its expert group, from 0."""
    return current_mesh().rank(EXPERT)


def get_expert_model_parallel_world_size() -> int:
    """The number of ranks in the expert group."""
    return current_mesh().size(EXPERT)


def get_tp_x_group() -> Group:
    """The ranks of the tensor group that split heads, and the sequence between blocks."""
    return _group_along(TENSOR_X)


def get_tp_x_rank() -> int:
    """This rank's place in its x group, from 0."""
    return current_mesh().rank(TENSOR_X)


def get_tp_x_world_size() -> int:
    """The number of ranks in the x group."""
    return current_mesh().size(TENSOR_X)


def get_tp_y_group() -> Group:
    """The ranks of the tensor group that split the hidden size between blocks."""
    return _group_along(TENSOR_Y)


def get_tp_y_rank() -> int:
    """This rank's place in its y group, from 0."""
    return current_mesh().rank(TENSOR_Y)


def get_tp_y_world_size() -> int:
    """The number of ranks in the y group."""
    return current_mesh().size(TENSOR_Y)


def get_attention_group() -> Group:
    """The ranks that share a sequence after a 2-D column layer: context times `tp_y`."""
    return _group_along(CONTEXT, TENSOR_Y)


def get_pipeline_model_parallel_group() -> Group:
    """The ranks that hold the same shard of each stage, from the first stage to the last."""
    return current_mesh().group(PIPELINE)


def get_pipeline_model_parallel_rank() -> int:
    """This rank's place in its pipeline group, from 0."""
    return current_mesh().rank(PIPELINE)


def get_pipeline_model_parallel_world_size() -> int:
    """The number of ranks in the pipeline group."""
    return current_mesh().size(PIPELINE)


def set_pipeline_model_parallel_rank(rank: int | None) -> None:
    """Make the getters give this stage. None restores the real one."""
    _override(current_mesh().ranks, PIPELINE, rank, 0)


def set_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    """Make the getters give this number of stages. None restores the real one."""
    _override(current_mesh().sizes, PIPELINE, world_size, 1)


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    """Which of this rank's virtual stages is set as running, or None if it has none."""
    return current_mesh().virtual_stage


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    """Say which of this rank's virtual stages is running."""
    current_mesh().virtual_stage = None if rank is None else whole_number("A rank", rank, 0)


def _global_rank_of_stage(stage: int) -> int:
    if is_unitialized():
        return paddle.distributed.get_rank()
    ranks = get_pipeline_model_parallel_group().ranks
    return ranks[stage % len(ranks)]


def get_pipeline_model_parallel_first_rank() -> int:
    """The global rank of this pipeline's first stage."""
    return _global_rank_of_stage(0)


def get_pipeline_model_parallel_last_rank() -> int:
    """The global rank of this pipeline's last stage."""
    return _global_rank_of_stage(-1)


def get_pipeline_model_parallel_next_rank() -> int:
    """The global rank of the next stage. After the last comes the first."""
    return _global_rank_of_stage(get_pipeline_model_parallel_rank() + 1)


def get_pipeline_model_parallel_prev_rank() -> int:
    """The global rank of the stage before. Before the first comes the last."""
    return _global_rank_of_stage(get_pipeline_model_parallel_rank() - 1)


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    """Whether this is the first stage and, unless `ignore_virtual`, its first virtual one."""
    mesh = current_mesh()
    if not ignore_virtual and mesh.virtual_stages is not None and mesh.virtual_stage != 0:
        return False
    return get_pipeline_model_parallel_rank() == 0


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    """Whether this is the last stage and, unless `ignore_virtual`, its last virtual one."""
    size = current_mesh().virtual_stages
    if not ignore_virtual and size is not None and current_mesh().virtual_stage != size - 1:
        return False
    return get_pipeline_model_parallel_rank() == get_pipeline_model_parallel_world_size() - 1
