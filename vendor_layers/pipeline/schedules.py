"""Runs fleet's pipeline schedules on our communicator, and ends their step with our reducer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle import Tensor, nn

from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import PIPELINE, SHARDING, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import has_reducer
from vendor_layers.paddle_internals import dualpipe, fleet, pipeline
from vendor_layers.patching.engine import install
from vendor_layers.patching.wrappers import around, wrapping
from vendor_layers.pipeline import empty_optimizers, stages
from vendor_layers.pipeline.transfers import StageLinks
from vendor_layers.training.automatic_sync import sync_of
from vendor_layers.training.gradient_sync import GradientSync
from vendor_layers.training.reducer import GradientReducer
from vendor_layers.training.stepping import Stepper

Function = Callable[..., Any]
_LEAST_INTERLEAVED = 3  # with two stages, a stage's next is also its previous
_steppers: WeakKeyDictionary[nn.Layer, tuple[GradientSync, Stepper]] = WeakKeyDictionary()
_counts: WeakKeyDictionary[nn.Layer, int] = WeakKeyDictionary()  # that all the stages have agreed


def _table_after_construction() -> dict[str, Any]:
    wrappers: dict[str, Function] = {
        pipeline.ENVIRONMENT: pipeline.environment_wrapper,
        pipeline.BUILD_LAYER: stages.build_layer_wrapper,
        pipeline.SEGMENT: stages.segment_wrapper,
        pipeline.FORWARD: stages.forward_wrapper,
        pipeline.RECOMPUTE: stages.recompute_wrapper,
        pipeline.COPY_SHARED: stages.copy_shared_wrapper,
        pipeline.SUM_SHARED: stages.sum_shared_wrapper,
        pipeline.BUILD_CHUNK: around(pipeline.build_chunk),
        pipeline.FIND_STAGE: around(pipeline.find_stage),
        pipeline.START: start_wrapper,
        pipeline.FORWARD_STEP: forward_step_wrapper,
        pipeline.BACKWARD: around(pipeline.backward_step),
        pipeline.START_DUAL: start_dual_wrapper,
        **{name: around(step) for name, step in dualpipe.WRAPPERS.items()},
        **dict.fromkeys(pipeline.RUN, run_wrapper),
        **dict.fromkeys(pipeline.EVALUATE, evaluate_wrapper),
        **dict.fromkeys(pipeline.TRAIN, train_wrapper),
        **dict.fromkeys(pipeline.STEP, step_wrapper),
    }
    replaced = dualpipe.REPLACEMENTS | dict.fromkeys(pipeline.SHARE_LOSS, share_loss)
    table = {name: [{"patch_import": new, "copies": False}] for name, new in replaced.items()}
    return table | wrapping(wrappers)


def patch_table() -> dict[str, Any]:
    table = wrapping({pipeline.CONSTRUCT: stages.construct_wrapper})
    return table | _table_after_construction() | empty_optimizers.patch_table()


def await_first_pipeline() -> None:
    """Patch only the constructor of `PipelineLayer`, which patches the rest when it is called."""
    install("pipeline layer", lambda: wrapping({pipeline.CONSTRUCT: _first_use_wrapper}))
    if current_mesh().is_running(PIPELINE):  # now, since the optimizer may be built first
        install("pipeline optimizers", empty_optimizers.patch_table)


def _first_use_wrapper(construct: Function) -> Function:
    build = stages.construct_wrapper(construct)

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        install("pipeline", _table_after_construction)
        build(self, *args, **kwargs)

    return __init__


def pipeline_schedule(model: nn.Layer, micro_batches: int, micro_batch_size: int = 1) -> Any:
    """Fleet's schedule for a `PipelineLayer`, as `fleet.distributed_model` would choose it.

    Its `forward_backward_pipeline([inputs, labels], scaler)` leaves the gradients to a
    `GradientReducer`, and gives every stage the loss. Each micro-batch may have its own shapes.

    Args:
        micro_batch_size: The rows of each, if the inputs are tensors and not lists of them.
    """
    mesh = current_mesh()
    mesh.require_groups()
    if not isinstance(model, pipeline.PipelineLayer):
        raise UsageError(f"Expected fleet's PipelineLayer, not {type(model).__name__}.")
    count, depth = whole_number("micro_batches", micro_batches), pipeline.stage_count(model)
    if reason := why_unscheduled(depth, model.get_num_virtual_stages(), count):
        raise UsageError(reason)
    if pipeline.is_v_shaped(model) and depth > 1:
        _require_dual_micro_batches(depth, count)
    size = whole_number("micro_batch_size", micro_batch_size)
    return pipeline.build_schedule(model, mesh.hybrid, count, size)


def why_unscheduled(depth: int, virtual: int, count: int) -> str | None:
    """Why fleet has no schedule for `count` micro-batches on these stages, if it has none."""
    if virtual == 1 or (depth >= _LEAST_INTERLEAVED and (count == depth or count >= 2 * depth)):
        return None
    least = max(depth, _LEAST_INTERLEAVED)
    return (
        f"Fleet interleaves {_LEAST_INTERLEAVED} stages or more, with one micro-batch for each or "
        f"at least two. This is {depth} with {count}. Use {least} stages, with {least} "
        f"micro-batches or at least {2 * least}, or leave out the virtual stages."
    )


def _require_dual_micro_batches(depth: int, count: int) -> None:
    if count < 2 * depth:
        raise UsageError(
            f"DualPipeV needs two micro-batches for each of its {depth} stages, and has {count}. "
            f"Use at least {2 * depth}, or leave out use_dualpipev."
        )


def _links_of(schedule: Any) -> StageLinks:
    group = schedule.pp_group
    return StageLinks(lambda: ParallelGroup(group).comm)


@around
def start_wrapper(start: Function, self: Any, layers: Any, *args: Any, **kwargs: Any) -> None:
    """PaddleNLP draws each stage's weights again after fleet has made the tied ones equal."""
    is_staged = isinstance(layers, pipeline.PipelineLayer) and pipeline.stage_count(layers) > 1
    if is_staged and pipeline.is_v_shaped(layers) != isinstance(self, dualpipe.DualPipeV):
        raise UsageError(
            "use_dualpipev is set for only one of the PipelineLayer and the strategy's pp_configs. "
            "Set it for both, or for neither."
        )
    start(self, layers, *args, **kwargs)
    pipeline.connect(self, _links_of(self))
    pipeline.copy_shared_weights(layers)


@around
def start_dual_wrapper(start: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    start(self, *args, **kwargs)
    pipeline.connect(self, _links_of(self))  # again, since fleet has put in its own
    _require_dual_micro_batches(self.num_stages, self.accumulate_steps)
    if pipeline.reduces_by_itself(self):
        raise UnsupportedError(
            "Fleet's DualPipeV never finishes the reductions that dp_comm_overlap and "
            "sharding_comm_overlap begin. Leave those out of pp_configs."
        )


def _compare_counts(schedule: Any) -> None:
    """Stages with different numbers of micro-batches would each wait for the other's next."""
    if _counts.get(schedule) != (count := schedule.accumulate_steps) and schedule.num_stages > 1:
        counts = ParallelGroup(schedule.pp_group).comm.gather_integers(count)
        if len(set(counts)) > 1:
            raise UsageError(
                f"The pipeline's stages, on ranks {schedule.pp_group.ranks}, have {list(counts)} "
                "micro-batches. Give all the stages the same number."
            )
        _counts[schedule] = count


@around
def run_wrapper(run: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A bucket that began after one micro-batch would have to be done again after the rest."""
    if not kwargs.get("static_scheduler"):  # which only lists the passes
        _compare_counts(self)
    sync = _sync_of(self) if self.accumulate_steps > 1 else None
    with nullcontext() if sync is None else sync.deferred():
        result = run(self, *args, **kwargs)
    pipeline.finish_sends(self)
    return result


@paddle.no_grad()
def share_loss(self: Any, return_micro_batch_loss: bool = False) -> Tensor | list[Tensor]:
    """The losses, on every stage, with no wait for a device."""
    pipeline.finish_sends(self)
    peers, (source, count, own) = ParallelGroup(self.pp_group), pipeline.losses_of(self)
    shape = [count, self.accumulate_steps]
    if peers.rank == source and own:
        losses = paddle.concat([loss.astype("float32").reshape([1]) for loss in own]).reshape(shape)
    else:
        losses = paddle.zeros(shape, "float32")
    if peers.degree > 1:
        losses = peers.comm.broadcast(losses, source)
    if not return_micro_batch_loss:
        losses = losses.mean(axis=1) if pipeline.scales_loss_late(self) else losses.sum(axis=1)
    return losses[0] if count == 1 else list(losses)


def _sync_of(schedule: Any) -> GradientSync | None:
    """That of its model's `GradientReducer`."""
    parameters = (p for _, p in pipeline.model_of(schedule).named_parameters())
    return next(filter(None, map(sync_of, filter(has_reducer, parameters))), None)


@around
def forward_step_wrapper(forward: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    with pipeline.multiplying_losses(self):
        return forward(self, *args, **kwargs)


@around
def evaluate_wrapper(evaluate: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    model = pipeline.model_of(self)
    was_training = model.training
    _compare_counts(self)
    try:
        is_dual = isinstance(self, dualpipe.DualPipeV)
        result = (dualpipe.evaluate if is_dual else evaluate)(self, *args, **kwargs)
        pipeline.finish_sends(self)
        return result
    finally:
        if was_training:  # of fleet's two ways to train, only `train_batch` would see to it
            model.train()


@around
def train_wrapper(train: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Fleet's step knows nothing of records, so `train_batch` gets a reducer if it has none.

    Sharding and fleet's overlapped reduction keep their own, cheaper ways.
    """
    mesh = current_mesh()
    is_fleets = mesh.hybrid is None or mesh.size(SHARDING) > 1 or fleet.other_degrees(mesh.hybrid)
    if not (is_fleets or pipeline.reduces_by_itself(self) or _sync_of(self)):
        GradientReducer(pipeline.model_of(self), broadcast=False)  # the model keeps it at work
    return train(self, *args, **kwargs)


class _ThroughReducer:
    """An optimizer whose `step` is a reducer's."""

    def __init__(self, stepper: Stepper, optimizer: Any, scaler: Any) -> None:
        self.step = paddle.no_grad()(lambda: stepper.step(optimizer, None, scaler))
        self.clear_grad = optimizer.clear_grad


@around
def step_wrapper(step: Function, self: Any) -> None:
    if (sync := _sync_of(self)) is None:
        return step(self)
    if _steppers.get(self, [None])[0] is not sync:
        _steppers[self] = sync, Stepper(sync)
    optimizer, scaler = self.optimizer, self.scaler
    self.optimizer, self.scaler = _ThroughReducer(_steppers[self][1], optimizer, scaler), None
    try:
        return step(self)
    finally:
        self.optimizer, self.scaler = optimizer, scaler
