"""Fleet's `PipelineLayer` and schedules: the names that we patch, and the state that we read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import pipeline_parallel as schedules
from paddle.distributed.fleet.meta_parallel.parallel_layers import pp_layers
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication as p2p
from paddle.distributed.fleet.meta_parallel.pp_utils.utils import paddle_2_number

PipelineLayer = pp_layers.PipelineLayer
_MODEL, _SCHEDULE = f"{pp_layers.__name__}.PipelineLayer", f"{schedules.__name__}.PipelineParallel"
# Paddle 3.2 has no class for a pipeline of one stage.
_SINGLE = [f"{schedules.__name__}.NoPipelineParallel"] * hasattr(schedules, "NoPipelineParallel")

ENVIRONMENT = "paddle.distributed.parallel.ParallelEnv.__init__"
CONSTRUCT, FORWARD = f"{_MODEL}.__init__", f"{_MODEL}.forward"
BUILD_LAYER = f"{pp_layers.__name__}.LayerDesc.build_layer"
SEGMENT = f"{pp_layers.__name__}.SegmentLayers.do_segment"
RECOMPUTE = f"{pp_layers.__name__}.recompute_hybrid"
COPY_SHARED = f"{_MODEL}._synchronize_shared_weights"
SUM_SHARED = f"{_MODEL}.allreduce_shared_weight_gradients"
TRANSFERS = f"{p2p.__name__}._batched_p2p_ops", f"{p2p.__name__}._p2p_ops"
SEND_SHAPES = f"{p2p.__name__}.SendRecvMeta.send_meta"
RECEIVE_SHAPES = f"{p2p.__name__}.SendRecvMeta.recv_meta"
SHARE_LOSS, BACKWARD = f"{_SCHEDULE}._broadcast_final_loss", f"{_SCHEDULE}._backward_step"
START, FORWARD_STEP = f"{_SCHEDULE}.__init__", f"{_SCHEDULE}._forward_step"
_TRAINERS = [_SCHEDULE, f"{_SCHEDULE}WithInterleave"]
EVALUATE = [f"{name}.eval_batch" for name in _TRAINERS]
TRAIN = [f"{name}.train_batch" for name in (*_TRAINERS, *_SINGLE)]
STEP = [f"{name}._optimizer_step" for name in (_SCHEDULE, *_SINGLE)]


def environment_wrapper(construct: Callable[[Any], None]) -> Callable[[Any], None]:
    """`PipelineLayer` reads the device's number, which a CPU build leaves unset."""

    @functools.wraps(construct)
    def __init__(self: Any) -> None:
        self._device_id = 0
        construct(self)

    return __init__


def one_stage_topology() -> Any:
    sizes = [paddle.distributed.get_world_size(), 1, 1]
    return fleet.CommunicateTopology(["data", "pipe", "model"], sizes)


def stage_count(model: Any) -> int:
    return model._num_stages


def copy_shared_weights(model: Any) -> None:
    model._synchronize_shared_weights()


def seed_of(model: Any, description: Any, present_seed: int) -> int:
    """Fleet's seed for the entry that it is building; for a shared one, that of its first use."""
    for index, other in enumerate(model._layers_desc if _key(description) is not None else ()):
        if _key(other) == _key(description):
            return model._base_seed + index
    return present_seed


def _key(description: Any) -> str | None:
    return description.layer_name if isinstance(description, pp_layers.SharedLayerDesc) else None


class SharedWeight(NamedTuple):
    """`parameter` is None unless this rank's stage is among `stages`."""

    name: str
    stages: list[int]
    parameter: Tensor | None


def shared_weights(model: Any) -> list[SharedWeight]:
    """All that several stages hold, in one order on every rank."""
    holders: dict[tuple[str, str], set[int]] = {}
    for index, description in enumerate(model._layers_desc):
        if (key := _key(description)) is not None:
            for attribute in description.shared_weight_attr:
                holders.setdefault((key, attribute), set()).add(model.get_stage_from_index(index))
    return [
        SharedWeight(
            f"{key}.{attribute}",
            sorted(stages),
            getattr(model.shared_layers[key], attribute) if model._stage_id in stages else None,
        )
        for (key, attribute), stages in holders.items()
        if len(stages) > 1
    ]


def shared_layers(model: Any) -> list[tuple[nn.Layer, tuple[int, ...]]]:
    """Those that this stage holds, each with the numbers of the entries at which it uses it."""
    uses: dict[str, list[int]] = {key: [] for key in model.shared_layers}
    for index, description in enumerate(model._layers_desc if uses else ()):
        key = _key(description)
        if key in uses and model.get_stage_from_index(index) == model._stage_id:
            uses[key].append(index)
    return [(model.shared_layers[key], tuple(found)) for key, found in uses.items()]


def layers_to_share_out(segmenter: Any) -> tuple[list[int], int]:
    """Under `seg_method="layer:Class"`: the places of such layers, and the number of parts."""
    if not isinstance(segmenter.method, str) or not segmenter.method.startswith("layer:"):
        return [], 1
    parts = segmenter.num_parts * (segmenter.num_virtual_pipeline_stage or 1)
    return segmenter._gen_layer_weight(segmenter.method.split(":")[1]), parts


def shapes_of(tensors: Any) -> dict[str, Any]:
    """What the next stage must know in order to receive these, as JSON data."""
    is_one = isinstance(tensors, Tensor)
    rows = [
        [list(x.shape), paddle_2_number(x.dtype), x.stop_gradient, getattr(x, "key", None)]
        for x in ([tensors] if is_one else tensors)
    ]
    return {"is_one": is_one, "rows": rows}


def expect_shapes(meta: Any, shapes: dict[str, Any]) -> None:
    fields = shapes["rows"][0] if shapes["is_one"] else zip(*shapes["rows"], strict=True)
    names = "recv_shape_message", "recv_dtype_message", "recv_stop_gradient", "recv_key_message"
    vars(meta).update(zip(names, fields, strict=True))


@contextmanager
def forgetting_shapes(schedule: Any) -> Iterator[None]:
    """Under `clear_every_step_cache`, which fleet's evaluation overlooks."""
    yield
    if schedule._clear_every_step_cache:
        schedule._p2p_helper.clear_meta_cache()


@contextmanager
def multiplying_losses(schedule: Any) -> Iterator[None]:
    """Take each micro-batch's share of the loss with a product. Ascend divides by no number."""
    model, share = schedule._layers, 1 / schedule.accumulate_steps
    if schedule._delay_scale_loss or getattr(schedule, "overlap_schedule_mode", False):
        yield
        return

    def scaled(function: Any, *arguments: Any) -> Tensor:
        return function(*arguments) * share

    functions = model._loss_fn
    model._loss_fn = [None if f is None else functools.partial(scaled, f) for f in functions]
    schedule._delay_scale_loss = True
    try:
        yield
    finally:
        model._loss_fn, schedule._delay_scale_loss = functions, False


def model_of(schedule: Any) -> nn.Layer:
    return schedule._layers


def loss_function(model: Any) -> Callable[..., Tensor] | None:
    return model._loss_fn[0]


def loss_count(schedule: Any) -> int:
    return len(schedule._layers._loss_fn)


def scales_loss_late(schedule: Any) -> bool:
    """Whether the micro-batches' losses are yet to be divided by their number."""
    return schedule._delay_scale_loss


def reduces_by_itself(schedule: Any) -> bool:
    """Whether fleet's buffers take the gradients during backward."""
    return schedule._dp_comm_overlap or schedule._sharding_comm_overlap


class _OneStage(schedules.PipelineParallel):
    """The first stage reads a micro-batch for its input, and the last for its labels."""

    def _wrap_data(self, data: Any) -> Iterator[Any]:
        return (item for item in super()._wrap_data(data) for _ in range(1 + self._compute_loss))


def build_schedule(model: Any, hybrid: Any, micro_batches: int, micro_batch_size: int) -> Any:
    """The class that `fleet.distributed_model` would choose."""
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs["pp_configs"].clear_every_step_cache = True
    strategy.pipeline_configs = {
        "accumulate_steps": micro_batches,
        "micro_batch_size": micro_batch_size,
    }
    if stage_count(model) == 1:
        return _OneStage(model, hybrid, strategy)
    if model.get_num_virtual_stages() == 1:
        return schedules.PipelineParallel(model, hybrid, strategy)
    if micro_batches >= 2 * stage_count(model):
        return schedules.PipelineParallelWithInterleave(model, hybrid, strategy)
    return schedules.PipelineParallelWithInterleaveFthenB(model, hybrid, strategy)
