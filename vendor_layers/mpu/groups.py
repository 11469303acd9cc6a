"""Megatron's view of fleet's groups. Without fleet, every size is 1 and every rank is 0."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.layers.mpu.random import model_parallel_random_seed

from vendor_layers import resolver
from vendor_layers.comm import rendezvous
from vendor_layers.comm.stores import private_gloo_stores
from vendor_layers.errors import BackendError, UsageError
from vendor_layers.layout import whole_number


class _Default(int):
    """Tells an omitted size from an explicit 1, when adopting the user's fleet."""


_ONE = _Default(1)


@dataclass
class _State:
    hybrid: Any = None
    model_group: Group | None = None
    embedding_group: Group | None = None
    virtual_size: int | None = None
    virtual_rank: int | None = None
    overrides: dict[str, int | None] = field(default_factory=dict)


_state = _State()


def hybrid_groups() -> Any:
    """Fleet's HybridCommunicateGroup, or None before `fleet.init`."""
    return topology._HYBRID_PARALLEL_GROUP


def _require_hybrid_groups() -> Any:
    if hybrid_groups() is None:
        raise UsageError("There are no groups yet. Call mpu.initialize_model_parallel() first.")
    return hybrid_groups()


def initialize_model_parallel(
    tensor_model_parallel_size: int = _ONE,
    pipeline_model_parallel_size: int = _ONE,
    virtual_pipeline_model_parallel_size: int | None = None,
) -> None:
    """Create the groups with `fleet.init`, or adopt those of an earlier `fleet.init`.

    The remaining ranks form the data-parallel groups. Every rank must make this call.
    """
    global _state
    tensor = whole_number("tensor_model_parallel_size", tensor_model_parallel_size)
    pipeline = whole_number("pipeline_model_parallel_size", pipeline_model_parallel_size)
    virtual = virtual_pipeline_model_parallel_size
    hybrid = hybrid_groups()
    if hybrid is not None:
        have = hybrid.get_model_parallel_world_size(), hybrid.get_pipe_parallel_world_size()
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
    with private_gloo_stores():
        if hybrid is None:
            hybrid = _initialize_fleet(tensor, pipeline)
        if _state.hybrid is not hybrid:
            _state = _State(hybrid, _new_model_group(hybrid), _new_embedding_group(hybrid))
    _state.virtual_size = virtual
    _state.virtual_rank = None if virtual is None else 0


def _initialize_fleet(tensor: int, pipeline: int) -> Any:
    world = paddle.distributed.get_world_size()
    if world % (tensor * pipeline):
        raise UsageError(
            f"Tensor size {tensor} times pipeline size {pipeline} does not divide the {world} "
            f"running rank(s). Start a multiple: vendor-layers run --ranks {tensor * pipeline} ..."
        )
    fleet.set_log_level("WARNING")
    strategy = fleet.DistributedStrategy()
    if not hasattr(strategy, "hybrid_configs"):
        raise BackendError(
            f"The fleet of Paddle {paddle.__version__} does not work with the installed protobuf. "
            "Run `pip install 'protobuf<7'`."
        )
    strategy.hybrid_configs = {
        "dp_degree": world // (tensor * pipeline),
        "mp_degree": tensor,
        "pp_degree": pipeline,
    }
    seed = core.default_cpu_generator().initial_seed()
    random_state = paddle.get_rng_state()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Currently not a parallel execution environment")
        warnings.filterwarnings("ignore", "Current global rank .* is not in group")
        fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
    hybrid = hybrid_groups()
    if tensor > 1:
        # fleet.init reseeds each rank at random. Shards must be slices of one weight, so keep
        # the user's seed, or else share the first rank's.
        seeds = rendezvous.exchange(hybrid.get_model_parallel_group(), "initialisation", seed)
        model_parallel_random_seed(seeds[0] % 2**31 or 2**31)  # it takes 0 for no seed
        if len(set(seeds)) == 1:
            paddle.set_rng_state(random_state)
    return hybrid


def _new_groups(rank_lists: list[list[int]]) -> Group | None:
    """Create every group, as all ranks must, and return the one that holds this rank."""
    groups = [paddle.distributed.new_group(ranks) for ranks in rank_lists]
    return next((g for g in groups if paddle.distributed.get_rank() in g.ranks), None)


def _new_model_group(hybrid: Any) -> Group | None:
    if hybrid.get_pipe_parallel_world_size() == 1:
        return hybrid.get_model_parallel_group()
    if hybrid.get_model_parallel_world_size() == 1:
        return hybrid.get_pipe_parallel_group()
    return _new_groups(hybrid.topology().get_fused_ranks(["pipe", "model"]))


def _new_embedding_group(hybrid: Any) -> Group | None:
    if hybrid.get_pipe_parallel_world_size() <= 2:
        return hybrid.get_pipe_parallel_group()
    return _new_groups([[line[0], line[-1]] for line in hybrid.topology().get_comm_list("pipe")])


def _own_groups() -> _State:
    """The groups that fleet does not make. Only a pipeline needs new ones."""
    hybrid = _require_hybrid_groups()
    if _state.hybrid is hybrid:
        return _state
    if hybrid.get_pipe_parallel_world_size() > 1:
        raise UsageError("Call mpu.initialize_model_parallel() on every rank, after fleet.init.")
    return _State(hybrid, _new_model_group(hybrid), _new_embedding_group(hybrid))


def model_parallel_is_initialized() -> bool:
    return hybrid_groups() is not None


def is_unitialized() -> bool:
    return not model_parallel_is_initialized()


def destroy_model_parallel() -> None:
    """Forget the groups, fleet's included, so that they can be initialised at other sizes."""
    global _state
    resolver.close_communicators()
    topology._HYBRID_PARALLEL_GROUP = None
    fleet.fleet._hcg = None
    _state = _State()


def _ask(name: str, alone: int) -> int:
    """What a setter has set, or else what fleet says."""
    override = _state.overrides.get(name)
    if override is not None:
        return override
    return alone if hybrid_groups() is None else getattr(hybrid_groups(), name)()


def _override(name: str, value: int | None, minimum: int) -> None:
    what = "A world size" if minimum else "A rank"
    _state.overrides[name] = None if value is None else whole_number(what, value, minimum)


@contextmanager
def at_degree_one() -> Iterator[None]:
    """Make layers and mappings behave as in one process, whatever groups exist."""
    previous = dict(_state.overrides)
    _state.overrides.update(get_model_parallel_world_size=1, get_model_parallel_rank=0)
    _state.overrides.update(get_data_parallel_world_size=1, get_data_parallel_rank=0)
    try:
        yield
    finally:
        _state.overrides = previous


def get_data_parallel_group() -> Group:
    return _require_hybrid_groups().get_data_parallel_group()


def replica_groups() -> list[Group]:
    """The groups, of more than one rank, whose members train copies of the same shards."""
    hybrid = hybrid_groups()
    if hybrid is None or _state.overrides.get("get_data_parallel_world_size") == 1:
        return []
    found = (hybrid.get_data_parallel_group(), hybrid.get_sharding_parallel_group())
    return [group for group in found if group.nranks > 1]


def get_data_parallel_rank() -> int:
    return _ask("get_data_parallel_rank", 0)


def get_data_parallel_world_size() -> int:
    return _ask("get_data_parallel_world_size", 1)


def get_model_parallel_group() -> Group:
    """The ranks that together hold one copy of the model: tensor times pipeline."""
    return _own_groups().model_group


def get_embedding_group() -> Group:
    """This rank and its counterpart at the other end of the pipeline."""
    group = _own_groups().embedding_group
    if group is None:
        raise UsageError("Only the first and last pipeline stages have an embedding group.")
    return group


def get_tensor_model_parallel_group() -> Group:
    return _require_hybrid_groups().get_model_parallel_group()


def get_tensor_model_parallel_rank() -> int:
    return _ask("get_model_parallel_rank", 0)


def get_tensor_model_parallel_world_size() -> int:
    return _ask("get_model_parallel_world_size", 1)


def set_tensor_model_parallel_rank(rank: int | None) -> None:
    """Make layers build this rank's shard, as offline tools do. None restores the real rank."""
    _override("get_model_parallel_rank", rank, 0)


def set_tensor_model_parallel_world_size(world_size: int | None) -> None:
    _override("get_model_parallel_world_size", world_size, 1)


def get_tensor_model_parallel_src_rank() -> int:
    """The global rank of the first member of this tensor group."""
    if hybrid_groups() is None:
        return paddle.distributed.get_rank()
    return get_tensor_model_parallel_group().ranks[0]


def get_pipeline_model_parallel_group() -> Group:
    return _require_hybrid_groups().get_pipe_parallel_group()


def get_pipeline_model_parallel_rank() -> int:
    return _ask("get_stage_id", 0)


def get_pipeline_model_parallel_world_size() -> int:
    return _ask("get_pipe_parallel_world_size", 1)


def set_pipeline_model_parallel_rank(rank: int | None) -> None:
    _override("get_stage_id", rank, 0)


def set_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    _override("get_pipe_parallel_world_size", world_size, 1)


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    return _state.virtual_rank


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    _state.virtual_rank = None if rank is None else whole_number("A rank", rank, 0)


def _global_rank_of_stage(stage: int) -> int:
    if hybrid_groups() is None:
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
    if not ignore_virtual and _state.virtual_size is not None and _state.virtual_rank != 0:
        return False
    return get_pipeline_model_parallel_rank() == 0


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    size = _state.virtual_size
    if not ignore_virtual and size is not None and _state.virtual_rank != size - 1:
        return False
    return get_pipeline_model_parallel_rank() == get_pipeline_model_parallel_world_size() - 1
