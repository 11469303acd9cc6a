"""`group_sharded_parallel` and its three classes, with a `ModelSharder` in place of their hooks.

The interface, the wrappers, their saved state and the optimizer that updates stay Paddle's. Its
hooks count on every parameter getting one gradient in each backward, inside its own layer's call.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers import offload
from vendor_layers.core.layout import whole_number
from vendor_layers.core.sharding_levels import (
    BUCKET_SIZE,
    GRADIENTS,
    LEVELS,
    PARAMETERS,
    SEGMENT_SIZE,
)
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import BATCH_AXES, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import portion_of
from vendor_layers.paddle_internals import autograd, group_sharded, runs
from vendor_layers.paddle_internals.group_sharded import OPTIMIZER, STAGE_2, STAGE_3
from vendor_layers.paddle_internals.parameters import Parameter
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.patching.engine import install
from vendor_layers.patching.wrappers import Function, around, wrapping
from vendor_layers.sharding import partition, setup
from vendor_layers.sharding.sharder import Options, living


def await_first_use() -> None:
    """Patch only the ways in, which patch the rest when they are called."""

    def table() -> dict[str, Any]:
        functions = {group_sharded.FUNCTION: function_wrapper, group_sharded.SCALER: scaler_wrapper}
        constructors = {
            f"{OPTIMIZER}.__init__": optimizer_wrapper,
            f"{STAGE_2}.__init__": stage_2_wrapper,
            f"{STAGE_3}.__init__": stage_3_wrapper,
            group_sharded.ITS_PADDLE: group_sharded.paddle_wrapper,
        }
        return wrapping(functions, copies=True) | wrapping(constructors)

    install("group_sharded_parallel", table)


def _table_in_use() -> dict[str, Any]:
    return wrapping(
        {
            autograd.BACKWARD: backward_wrapper,
            f"{STAGE_2}.forward": forward_wrapper,
            f"{STAGE_2}.to": to_wrapper,
            group_sharded.ASK_FOR_MASTERS: masters_wrapper,
            f"{STAGE_3}.forward": forward_wrapper,
            f"{STAGE_3}.get_all_parameters": gathering_wrapper,
            **dict.fromkeys(group_sharded.NEEDLESS, needless_wrapper),
        }
    )


def _table_for_runs() -> dict[str, Any]:
    return wrapping(
        {
            group_sharded.READ_ATTRIBUTE: read_wrapper,
            group_sharded.SET_VALUE: set_value_wrapper,
            group_sharded.TO_ARRAY: array_wrapper,
            group_sharded.CONVERT: conversion_wrapper,
        }
    )


def _arguments(function: Function, args: Any, kwargs: Any) -> SimpleNamespace:
    call = inspect.signature(function).bind(*args, **kwargs)
    own_default = {} if "segment_size" in call.arguments else {"segment_size": SEGMENT_SIZE}
    call.apply_defaults()
    return SimpleNamespace(**call.arguments | own_default)


@around
def function_wrapper(original: Function, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
    call = _arguments(original, args, kwargs)
    if call.level not in LEVELS:
        raise UsageError(f"level must be one of {', '.join(LEVELS)}, not {call.level!r}.")
    shared = {"group": call.group, "dp_group": call.dp_group}
    if call.level == PARAMETERS:
        names = "sync_buffers", "segment_size", "offload", "sync_comm", "exclude_layer"
        shared |= {name: getattr(call, name) for name in names}
        optimizer = call.optimizer
        model = group_sharded.Stage3(call.model, optimizer, **shared)
    else:
        optimizer = group_sharded.ShardedOptimizer(
            None, call.optimizer, offload=call.offload, level=call.level, **shared
        )
        model = group_sharded.Stage2(
            call.model, optimizer, None, call.sync_buffers, call.buffer_max_size
        )
    return model, optimizer, call.scaler


@around
def optimizer_wrapper(construct: Function, *args: Any, **kwargs: Any) -> None:
    call = _arguments(construct, args, kwargs)
    setup.require_plain(call.optim)
    axes = partition.sharding_axes(call.group, call.dp_group)
    group_sharded.fill_optimizer(call.self, call.optim, current_mesh().group(*axes))
    level = call.kw.get("level", GRADIENTS)
    call.self.vendor_request = SimpleNamespace(axes=axes, level=level, offload=call.offload)


@around
def stage_2_wrapper(construct: Function, *args: Any, **kwargs: Any) -> None:
    call = _arguments(construct, args, kwargs)
    given = call.sharding_optimizer
    given = given if isinstance(given, list) else [given]
    request = given[0].vendor_request
    options = Options(request.level, whole_number("buffer_max_size", call.buffer_max_size, 0))
    group = current_mesh().group(*request.axes)
    sharder = setup.shard(call.layer, given, group, setup.by_owner(given, request.axes), options)
    _wrap(call, group)
    for optimizer in given:
        group_sharded.name_owners(optimizer, functools.partial(_owner, group))
        group_sharded.watch_clearing(optimizer, sharder.note_clearing)
        if optimizer.vendor_request.offload:
            offload.optimizer_state(optimizer)


def _owner(group: Any, parameter: Tensor) -> int:
    portion = portion_of(parameter)
    if portion is None or portion.owner is None:
        return group.rank
    return group.ranks.index(portion.group.ranks[portion.owner])


@around
def stage_3_wrapper(construct: Function, *args: Any, **kwargs: Any) -> None:
    call = _arguments(construct, args, kwargs)
    setup.require_plain(call.optimizer)
    axes = partition.sharding_axes(call.group, call.dp_group)
    most_whole = whole_number("segment_size", call.segment_size, 0)
    shares = setup.in_runs(call.layer, axes, most_whole, call.exclude_layer or ())
    group = current_mesh().group(*axes)
    options = Options(PARAMETERS, BUCKET_SIZE, prefetches=not call.sync_comm)
    sharder = setup.shard(call.layer, [call.optimizer], group, shares, options)
    _wrap(call, group)
    install("parameters in runs", _table_for_runs)
    lengths = [(p, portion.lengths) for p, *_ in shares if (portion := portion_of(p))]
    group_sharded.name_runs(call.self, call.optimizer, lengths)
    group_sharded.watch_clearing(call.optimizer, sharder.note_clearing)
    group_sharded.watch_loading(call.optimizer, sharder.check_loaded_state)
    if call.offload:
        offload.optimizer_state(call.optimizer)


def _wrap(call: SimpleNamespace, group: Any) -> None:
    install("sharding", _table_in_use)
    group_sharded.fill_model(call.self, call.layer, group)
    call.self.shares_buffers = call.sync_buffers


@around
def forward_wrapper(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    model, mesh = group_sharded.wrapped_layer(self), current_mesh()
    for axis in filter(mesh.is_running, BATCH_AXES) if self.shares_buffers else ():
        with paddle.no_grad():
            for buffer in model.buffers():
                buffer.copy_(ParallelGroup(axis=axis).comm.broadcast(buffer), False)
    return model(*args, **kwargs)


@around
def gathering_wrapper(
    original: Function, self: Any, convert2cpu: bool = False, with_freeze_param: bool = False
) -> None:
    """Frozen parameters are always gathered too."""
    setup.sharder_of(self).gather_all(onto_host=convert2cpu)


@around
def to_wrapper(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    return nn.Layer.to(self, *args, **kwargs)


@around
def masters_wrapper(ask: Function, optimizer: Any, is_wanted: bool) -> None:
    """`amp.decorate` would ask only the wrapper for master weights."""
    ask(group_sharded.updater_of(optimizer), is_wanted)


@around
def needless_wrapper(original: Function, *args: Any, **kwargs: Any) -> None:
    return None


def backward_wrapper(backward: Function) -> Function:
    def run_backward(*args: Any) -> None:
        run: Callable[[], None] = functools.partial(backward, *args)
        for sharder in list(living.values()):
            run = functools.partial(sharder.run_backward, run)
        run()

    return run_backward


def read_wrapper(read: Function) -> Function:
    """For a model that computes with a layer's weight, and does not call that layer."""

    def __getattr__(layer: nn.Layer, name: str) -> Any:
        found = read(layer, name)
        if type(found) is Parameter and not has_value(found) and runs.run_of(found) is not None:
            portion = portion_of(found)
            if portion is not None and (sharder := portion.sharder()) is not None:
                sharder.before_read(found)
        return found

    return __getattr__


@around
def set_value_wrapper(set_value: Function, self: Tensor, value: Any) -> None:
    """The parameter is whole until its next use, when the rank takes its run from that."""
    portion = portion_of(self)
    if portion is None or not portion.is_run or has_value(self):
        set_value(self, value)
        return
    if (sharder := portion.sharder()) is not None:
        sharder.drop_fetched(self)
    runs.restore(self, paddle.empty([portion.size], self.dtype))
    try:
        set_value(self, value)
    except BaseException:
        runs.release(self)
        raise


def array_wrapper(original: Function) -> Function:
    def numpy(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Paddle's would return an array of whatever was in its memory."""
        if runs.run_of(self) is not None and not has_value(self) and 0 not in self.shape:
            raise UsageError(
                f'At the level "{PARAMETERS}", this rank has only a part of {self.name}. Call '
                "model.get_all_parameters() on every rank first."
            )
        return Tensor.numpy(self, *args, **kwargs)

    return numpy


@around
def conversion_wrapper(
    convert: Function, layer: nn.Layer, x: Tensor, device: Any, dtype: Any, blocking: Any
) -> Tensor:
    if (run := runs.run_of(x)) is None:
        return convert(layer, x, device, dtype, blocking)
    sample = convert(layer, paddle.zeros([1], run.dtype), device, dtype, True)
    if sample.dtype != run.dtype or str(sample.place) != str(run.place):
        raise UsageError(
            f"{x.name} is shared out, and cannot take another dtype or device. Call to or "
            "amp.decorate before group_sharded_parallel."
        )
    return x


@around
def scaler_wrapper(original: Function, scaler: Any) -> Any:
    """Any scaler already unscales complete gradients, and hears of every rank's overflow."""
    return scaler
