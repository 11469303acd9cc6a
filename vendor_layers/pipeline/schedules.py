"""Runs fleet's pipeline schedules on our communicator, and ends their step with our reducer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle import Tensor, nn

from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import SHARDING, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import has_reducer
from vendor_layers.paddle_internals import fleet, pipeline
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.patching.engine import install
from vendor_layers.patching.wrappers import around, wrapping
from vendor_layers.pipeline import stages, transfers
from vendor_layers.pipeline.transfers import Tensors
from vendor_layers.training.automatic_sync import sync_of
from vendor_layers.training.gradient_sync import GradientSync
from vendor_layers.training.reducer import GradientReducer
from vendor_layers.training.stepping import Stepper

Function = Callable[..., Any]
_LEAST_INTERLEAVED = 3  # with two stages, a stage's next is also its previous
_steppers: WeakKeyDictionary[nn.Layer, tuple[GradientSync, Stepper]] = WeakKeyDictionary()


def _table_after_construction() -> dict[str, Any]:
    patches: dict[str, Function] = {
        pipeline.ENVIRONMENT: pipeline.environment_wrapper,
        pipeline.BUILD_LAYER: stages.build_layer_wrapper,
        pipeline.SEGMENT: stages.segment_wrapper,
        pipeline.FORWARD: stages.forward_wrapper,
        pipeline.RECOMPUTE: stages.recompute_wrapper,
        pipeline.COPY_SHARED: stages.copy_shared_wrapper,
        pipeline.SUM_SHARED: stages.sum_shared_wrapper,
        **dict.fromkeys(pipeline.TRANSFERS, transfer),
        pipeline.SEND_SHAPES: send_shapes_wrapper,
        pipeline.RECEIVE_SHAPES: receive_shapes_wrapper,
        pipeline.SHARE_LOSS: share_loss,
        pipeline.START: start_wrapper,
        pipeline.FORWARD_STEP: forward_step_wrapper,
        pipeline.BACKWARD: backward_wrapper,
        **dict.fromkeys(pipeline.EVALUATE, evaluate_wrapper),
        **dict.fromkeys(pipeline.TRAIN, train_wrapper),
        **dict.fromkeys(pipeline.STEP, step_wrapper),
    }
    return {name: [{"patch_import": new, "copies": False}] for name, new in patches.items()}


def patch_table() -> dict[str, Any]:
    return wrapping({pipeline.CONSTRUCT: stages.construct_wrapper}) | _table_after_construction()


def await_first_pipeline() -> None:
    """Patch only the constructor of `PipelineLayer`, which patches the rest when it is called."""
    install("pipeline layer", lambda: wrapping({pipeline.CONSTRUCT: _first_use_wrapper}))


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
    `GradientReducer`, and gives every stage the loss. Shapes may change from batch to batch.

    Args:
        micro_batch_size: The rows of each, if the inputs are tensors and not lists of them.
    """
    mesh = current_mesh()
    mesh.require_groups()
    if not isinstance(model, pipeline.PipelineLayer):
        raise UsageError(f"Expected fleet's PipelineLayer, not {type(model).__name__}.")
    count, depth = whole_number("micro_batches", micro_batches), pipeline.stage_count(model)
    if model.get_num_virtual_stages() > 1 and not _LEAST_INTERLEAVED <= depth <= count:
        raise UsageError(
            f"Fleet interleaves {_LEAST_INTERLEAVED} stages or more, with a micro-batch for each. "
            f"This is {depth} with {count}. Use {max(depth, _LEAST_INTERLEAVED)} stages and at "
            "least as many micro-batches, or leave out the virtual stages."
        )
    size = whole_number("micro_batch_size", micro_batch_size)
    return pipeline.build_schedule(model, mesh.hybrid, count, size)


@around
def start_wrapper(start: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """PaddleNLP draws each stage's weights again after fleet has made the tied ones equal."""
    start(self, *args, **kwargs)
    pipeline.copy_shared_weights(pipeline.model_of(self))


@untraced
def transfer(
    to_previous: Tensors, from_previous: Tensors, to_next: Tensors, from_next: Tensors, hybrid: Any
) -> list[Any]:
    """Each rank sends all of its tensor. Fleet's way, in parts, is wrong for split activations."""
    transfers.exchange(
        ParallelGroup(hybrid.get_pipe_parallel_group()).comm,
        to_previous=to_previous,
        from_previous=from_previous,
        to_next=to_next,
        from_next=from_next,
    )
    return []  # nothing is left to wait for


@around
def send_shapes_wrapper(
    send: Function,
    self: Any,
    tensor: Any,
    group: Group,
    reverse: bool = False,
    broadcast: bool = False,
) -> None:
    if broadcast:
        return send(self, tensor, group, reverse, broadcast)
    peer = (group.rank + (-1 if reverse else 1)) % group.nranks
    transfers.pass_note(ParallelGroup(group).comm, group.rank, peer, pipeline.shapes_of(tensor))
    return None


@around
def receive_shapes_wrapper(
    receive: Function, self: Any, group: Group, reverse: bool = False, broadcast: bool = False
) -> None:
    if broadcast:
        return receive(self, group, reverse, broadcast)
    peer = (group.rank + (1 if reverse else -1)) % group.nranks
    return pipeline.expect_shapes(
        self, transfers.pass_note(ParallelGroup(group).comm, peer, group.rank)
    )


@paddle.no_grad()
def share_loss(self: Any, return_micro_batch_loss: bool = False) -> Tensor | list[Tensor]:
    """The last stage's losses, on every stage, with no wait for a device."""
    peers, shape = ParallelGroup(self.pp_group), [pipeline.loss_count(self), self.accumulate_steps]
    if peers.rank == peers.degree - 1:
        parts = [loss.astype("float32").reshape([1]) for row in self.total_loss for loss in row]
        losses = paddle.concat(parts).reshape(shape)
    else:
        losses = paddle.zeros(shape, "float32")
    if peers.degree > 1:
        losses = peers.comm.broadcast(losses, peers.degree - 1)
    if not return_micro_batch_loss:
        losses = losses.mean(axis=1) if pipeline.scales_loss_late(self) else losses.sum(axis=1)
    return losses[0] if shape[0] == 1 else list(losses)


def _sync_of(schedule: Any) -> GradientSync | None:
    """That of its model's `GradientReducer`."""
    parameters = (p for _, p in pipeline.model_of(schedule).named_parameters())
    return next(filter(None, map(sync_of, filter(has_reducer, parameters))), None)


@around
def forward_step_wrapper(forward: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    with pipeline.multiplying_losses(self):
        return forward(self, *args, **kwargs)


@around
def backward_wrapper(backward: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A bucket that began after one micro-batch would have to be done again after the rest."""
    if self.accumulate_steps == 1 or (sync := _sync_of(self)) is None:
        return backward(self, *args, **kwargs)
    with sync.deferred():
        return backward(self, *args, **kwargs)


@around
def evaluate_wrapper(evaluate: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    model = pipeline.model_of(self)
    was_training = model.training
    try:
        with pipeline.forgetting_shapes(self):
            return evaluate(self, *args, **kwargs)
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
