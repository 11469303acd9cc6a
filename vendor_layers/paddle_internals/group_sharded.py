"""The classes behind `group_sharded_parallel`, and the fields by which others know them.

Their constructors refuse the CPU, and install hooks that `vendor_layers.sharding` must replace. So
these functions fill in what their other methods, and PaddleNLP's and PaddleFormers' trainers, read.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage2,
    group_sharded_stage3,
)
from paddle.optimizer import Optimizer

from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.optimizers import nesting, parameters_of
from vendor_layers.paddle_internals.runs import run_of

ShardedOptimizer = group_sharded_optimizer_stage2.GroupShardedOptimizerStage2
Stage2 = group_sharded_stage2.GroupShardedStage2
Stage3 = group_sharded_stage3.GroupShardedStage3
OPTIMIZER, STAGE_2, STAGE_3 = (
    f"{kind.__module__}.{kind.__name__}" for kind in (ShardedOptimizer, Stage2, Stage3)
)
FUNCTION = "paddle.distributed.sharding.group_sharded.group_sharded_parallel"
ITS_PADDLE = "paddle.distributed.sharding.group_sharded.paddle"
SCALER = "paddle.distributed.fleet.meta_parallel.sharding.group_sharded_utils.GroupShardedScaler"
SET_VALUE = "paddle.Tensor.set_value"
READ_ATTRIBUTE = "paddle.nn.layer.layers.Layer.__getattr__"
TO_ARRAY = "paddle.base.framework.EagerParamBase.numpy"
CONVERT = "paddle.nn.layer.layers.Layer._transform"  # behind `to`, `astype` and `amp.decorate`
ASK_FOR_MASTERS = "paddle.amp.auto_cast._set_multi_precision"
_HAS_FLEX = hasattr(Stage3, "_sharded_state_dict")  # Paddle 3.2's last level has no such checkpoint
# Each asks for an overlap, or prepares for a load, that needs no asking here.
NEEDLESS = (
    f"{OPTIMIZER}._set_broadcast_overlap",
    f"{STAGE_2}._set_reduce_overlap",
    *([f"{STAGE_3}.init_optimizer_for_slice_param"] if _HAS_FLEX else []),
)


class _PaddleOnAnyDevice:
    """`FUNCTION` asks for the device only to refuse the CPU, and to tell the constructors."""

    def __getattr__(self, name: str) -> Any:
        return getattr(paddle, name)

    @staticmethod
    def get_device() -> str:
        return "gpu"


def paddle_wrapper(module: Any) -> Any:
    """For a copy of `FUNCTION` that no patch can reach, as in a local variable."""
    return _PaddleOnAnyDevice()


def is_plain_optimizer(optimizer: Any) -> bool:
    """One of Paddle's own, perhaps in the wrapper that gives it float32 gradients."""
    *wrappers, inner = nesting(optimizer)
    are_known = all(type(wrapper).__name__ == "MixPrecisionOptimizer" for wrapper in wrappers)
    return are_known and isinstance(inner, Optimizer)


def updater_of(optimizer: Any) -> Any:
    """Without the wrapper of the first two levels, whose `step` adds nothing to it."""
    return optimizer._optim if type(optimizer) is ShardedOptimizer else optimizer


def fill_optimizer(wrapper: Any, optimizer: Any, group: Group) -> None:
    parameters = parameters_of(optimizer)
    # Given the groups, it would turn AdamW's weight decay into a penalty as well.
    Optimizer.__init__(wrapper, optimizer._learning_rate, parameters)
    vars(wrapper).update(
        _parameter_list=optimizer._parameter_list,
        _param_groups=optimizer._param_groups,
        _optim=optimizer,
        _group=group,
        _rank=group.rank,
        world_size=group.nranks,
        _local_params=parameters,
        _broadcast_overlap=False,
        use_main_grad=any(hasattr(parameter, "main_grad") for parameter in parameters) or None,
        param_storages={},  # so that its own step sends nothing
        offload=False,  # or that step would move the update to the host
        # The inherited ones would change only the wrapper, which updates nothing.
        load_state_dict=lambda state_dict: optimizer.set_state_dict(state_dict),
        set_lr_scheduler=functools.partial(_set_scheduler, weakref.proxy(wrapper)),
        minimize=lambda *args, **kwargs: optimizer.minimize(*args, **kwargs),
    )


def _set_scheduler(wrapper: Any, scheduler: Any) -> None:
    wrapper._optim.set_lr_scheduler(scheduler)
    wrapper._learning_rate = scheduler


def name_owners(wrapper: Any, owner_of: Callable[[Tensor], int]) -> None:
    """The libraries' checkpoints ask which rank has each parameter's state."""
    wrapper._param2rank = {p.name: owner_of(p) for p in wrapper._local_params}
    wrapper._GroupShardedOptimizerStage2__segment_params = [
        [p for p in wrapper._local_params if wrapper._param2rank[p.name] == rank]
        for rank in range(wrapper.world_size)
    ]


def fill_model(wrapper: Any, layer: nn.Layer, group: Group) -> None:
    nn.Layer.__init__(wrapper)
    wrapper._layer, wrapper._offload = layer, False
    wrapper._group, wrapper._rank = group, group.rank


def wrapped_layer(wrapper: Any) -> nn.Layer:
    return wrapper._layer


def name_runs(wrapper: Any, optimizer: Any, lengths: Sequence[tuple[Tensor, list[int]]]) -> None:
    """For the last level, whose optimizer has no wrapper. `lengths` has each rank's run's."""
    wrapper._trainable_params = {id(wrapper._layer): [p for p, _ in lengths]}
    wrapper._param2buffer = {
        parameter.name: [(rank * size, (rank + 1) * size) for rank, size in enumerate(sizes)]
        for parameter, sizes in lengths
    }
    wrapper._optim, inner = optimizer, nesting(optimizer)[-1]
    wrapper._ori_parameter_list = parameters_of(optimizer)
    optimizer._optim = optimizer
    inner._create_accumulators = MethodType(_create_for_runs, inner)
    if _HAS_FLEX:
        optimizer.sharded_state_dict = wrapper._sharded_state_dict


def _create_for_runs(optimizer: Any, block: Any, parameters: Any) -> Any:
    """A flex checkpoint has the state made before the first step, and names whole parameters."""

    def runs(members: Sequence[Tensor]) -> list[Tensor]:
        return [parameter if (run := run_of(parameter)) is None else run for parameter in members]

    is_group = isinstance(parameters, dict)
    request = parameters | {"params": runs(parameters["params"])} if is_group else runs(parameters)
    return type(optimizer)._create_accumulators(optimizer, block, request)


def watch_clearing(optimizer: Any, notice: Callable[[], None]) -> None:
    """A wrapper inherits a `clear_grad` that knows nothing of `main_grad`."""
    clear = optimizer._optim.clear_grad

    @functools.wraps(clear)
    def clear_grad(*args: Any, **kwargs: Any) -> None:
        notice()
        clear(*args, **kwargs)

    optimizer.clear_grad = clear_grad


def watch_loading(optimizer: Any, check: Callable[[Any], None]) -> None:
    load = optimizer.set_state_dict

    @functools.wraps(load)
    def set_state_dict(state_dict: Any) -> None:
        check(state_dict)
        load(state_dict)

    optimizer.set_state_dict = optimizer.load_state_dict = set_state_dict
