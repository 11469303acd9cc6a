"""Fleet's `PipelineLayer` and schedules: the names that we patch, and the state that we read."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import pipeline_parallel as schedules
from paddle.distributed.fleet.meta_parallel.parallel_layers import pp_layers

from vendor_layers.paddle_internals import dualpipe, p2p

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
BUILD_CHUNK, FIND_STAGE = f"{_MODEL}._build_layer_impl", f"{_MODEL}.get_stage_from_index"
FORWARD_STEP, BACKWARD = f"{_SCHEDULE}._forward_step", f"{_SCHEDULE}._backward_step"
START, START_DUAL = f"{_SCHEDULE}.__init__", f"{dualpipe.CLASS}.__init__"
SHARE_LOSS = [f"{name}._broadcast_final_loss" for name in (_SCHEDULE, dualpipe.CLASS)]
_TRAINERS = [_SCHEDULE, f"{_SCHEDULE}WithInterleave"]
_FORWARD_FIRST = [f"{_TRAINERS[1]}FthenB", f"{schedules.__name__}.VPPFhenBInBalancedMemory"]
RUN = [
    f"{name}.forward_backward_pipeline" for name in (*_TRAINERS, *_FORWARD_FIRST, dualpipe.CLASS)
]
EVALUATE = [f"{name}.eval_batch" for name in _TRAINERS]
TRAIN = [f"{name}.train_batch" for name in (*_TRAINERS, *_SINGLE, dualpipe.CLASS)]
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


def is_v_shaped(model: Any) -> bool:
    """Whether it is cut for DualPipeV, which goes through the stages and then back."""
    return model._use_dualpipev


def find_stage(find: Callable[..., int], model: Any, index: int) -> int:
    """Fleet finds no stage for a layer on DualPipeV's way back."""
    if not is_v_shaped(model):
        return find(model, index)
    chunk = bisect.bisect(model.segment_parts, index) - 1
    return min(chunk, 2 * stage_count(model) - 1 - chunk)


def build_chunk(build: Callable[..., Any], model: Any, start: int, end: int) -> Any:
    """Fleet builds a `SharedLayerDesc` for virtual stages, whose chunks are like DualPipeV's."""
    if not (is_v_shaped(model) and any(map(_key, model._layers_desc[start:end]))):
        return build(model, start, end)
    model._use_dualpipev, model._num_virtual_pipeline_stages = False, 2
    try:
        return build(model, start, end)
    finally:
        model._use_dualpipev, model._num_virtual_pipeline_stages = True, 1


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


def connect(schedule: Any, links: p2p.Links) -> None:
    """Have it use `links`, which need none of its options for shapes."""
    schedule._using_cache, schedule._dynamic_shape = True, False
    if isinstance(schedule, dualpipe.DualPipeV):
        schedule._p2p_helper = dualpipe.Batches(links)
        schedule._overlap_p2p_comm = False  # which would ask for CUDA's streams
    else:
        schedule._p2p_helper = p2p.Neighbours(links, schedule.stage_id, schedule.num_stages)


def finish_sends(schedule: Any) -> None:
    schedule._p2p_helper.links.finish_sends()


def backward_step(
    step: Callable[..., Any], self: Any, inputs: Any, outputs: Any, gradients: Any, **options: Any
) -> Any:
    """Fleet's, from the outputs that have a gradient. It returns a tuple even for one input, so
    that the schedule sends it although that gradient may be None."""
    if options.get("overlap_schedule_mode"):  # the model's own nodes take the gradients
        return step(self, inputs, outputs, gradients, **options)
    if not self.is_pipeline_last_stage():
        outputs, gradients = p2p.with_gradients(outputs, gradients)
        if not outputs:  # Paddle's backward wants one, and the schedule's hooks should still run
            outputs, gradients = (paddle.zeros([1]),), (paddle.zeros([1]),)
            outputs[0].stop_gradient = False
    if inputs is None:
        return step(self, None, outputs, gradients, **options)
    tensors = tuple(x for x in inputs if x is not None) if isinstance(inputs, tuple) else inputs
    step(self, tensors, outputs, gradients, **options)
    return tuple(x.grad for x in p2p.needing_gradients(inputs))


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


def losses_of(schedule: Any) -> tuple[int, int, list[Tensor]]:
    """The stage that has the losses, the number of loss functions, and on that stage each one's
    loss for each micro-batch."""
    if isinstance(schedule, dualpipe.DualPipeV):
        return 0, 1, schedule.loss_tensors
    losses = [loss for row in schedule.total_loss or () for loss in row]
    return schedule.num_stages - 1, len(schedule._layers._loss_fn), losses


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
    strategy.pipeline_configs = {
        "accumulate_steps": micro_batches,
        "micro_batch_size": micro_batch_size,
    }
    if stage_count(model) == 1:
        return _OneStage(model, hybrid, strategy)
    if is_v_shaped(model):
        return dualpipe.DualPipeV(model, hybrid, strategy)
    if model.get_num_virtual_stages() == 1:
        return schedules.PipelineParallel(model, hybrid, strategy)
    if micro_batches >= 2 * stage_count(model):
        return schedules.PipelineParallelWithInterleave(model, hybrid, strategy)
    return schedules.PipelineParallelWithInterleaveFthenB(model, hybrid, strategy)
