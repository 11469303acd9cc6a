"""Checks a model and its optimizers, and gives each parameter its portion."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle import Tensor, nn

from vendor_layers.core.sharding_levels import PARAMETERS, STATE
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import PIPELINE, current_mesh
from vendor_layers.mesh.records import portion_of, record_of
from vendor_layers.paddle_internals import group_sharded, layers, optimizers
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.optimizer_state import OptimizerState
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.sharding import partition
from vendor_layers.sharding.sharder import ModelSharder, Options
from vendor_layers.training import portions
from vendor_layers.training.gradients import gradient_of
from vendor_layers.training.reducer import GradientReducer

Share = tuple[Tensor, Group, int | None]
# Parameters cannot keep it alive: Paddle never frees a cycle through one.
_sharders: WeakKeyDictionary[nn.Layer, ModelSharder] = WeakKeyDictionary()


def sharder_of(model: nn.Layer) -> ModelSharder:
    return _sharders[layers.unwrapped(model)]


def require_plain(optimizer: Any) -> None:
    if not group_sharded.is_plain_optimizer(optimizer):
        raise UsageError(
            "group_sharded_parallel takes one of Paddle's own optimizers, not a "
            f"{type(optimizer).__name__}. Leave fleet.distributed_optimizer out."
        )


def _check(model: nn.Layer, given: Sequence[Any], level: str) -> None:
    """Before anything changes."""
    if not isinstance(model, nn.Layer):
        raise UsageError(f"group_sharded_parallel takes a Layer, not a {type(model).__name__}.")
    if level != STATE and current_mesh().is_running(PIPELINE):
        raise UnsupportedError(
            f'Paddle cannot combine the level "{level}" with a pipeline. Use the level "os".'
        )
    if any(isinstance(layer, paddle.DataParallel) for layer in model.sublayers(include_self=True)):
        raise UsageError(
            "group_sharded_parallel averages the gradients itself. Give it the model without "
            "DataParallel, which fleet.distributed_model also adds."
        )
    for name, parameter in model.named_parameters():
        _check_parameter(name, parameter, level)
    for optimizer in given:
        inner, own = optimizers.nesting(optimizer)[-1], optimizers.parameters_of(optimizer)
        kind = optimizers.statistical_class(inner)
        if kind == "LBFGS" or (kind and level == PARAMETERS):
            remedy = "AdamW" if kind == "LBFGS" else 'AdamW, or the level "os_g"'
            raise UnsupportedError(f"{kind} needs more than this rank's part. Use {remedy}.")
        for clip, _ in optimizers.clips(optimizer) if level != STATE else ():
            portions.require_known_clip(clip)
        if any(map(OptimizerState(inner).slots, own)):
            raise UsageError(
                "The optimizer has state already, for whole parameters. Call "
                "group_sharded_parallel first, and then load the checkpoint or take a step."
            )


def _check_parameter(name: str, parameter: Tensor, level: str) -> None:
    if portion_of(parameter) is not None:
        raise UsageError(f"group_sharded_parallel has shared out {name} already. Call it once.")
    if 0 not in parameter.shape and not has_value(parameter):
        raise UsageError(f"{name} has no values yet. Load or initialise the model first.")
    if level != STATE and gradient_of(parameter) is not None:
        raise UsageError(
            f"{name} has a gradient already. Call model.clear_gradients(False) before "
            "group_sharded_parallel."
        )


def _holders(parameters: Sequence[Tensor], axes: Sequence[str]) -> list[tuple[Tensor, Group]]:
    """Quantised weights stay whole. They have no state, and are the smaller for their codes."""
    encodings = filter(None, map(encoding_of, parameters))
    scales = {id(encoding.scales) for encoding in encodings}
    plain = [
        p
        for p in parameters
        if p.is_floating_point() and encoding_of(p) is None and id(p) not in scales
    ]
    found = [(parameter, partition.holders(record_of(parameter), axes)) for parameter in plain]
    return [(parameter, group) for parameter, group in found if group is not None]


def by_owner(given: Sequence[Any], axes: Sequence[str]) -> list[Share]:
    """Each whole parameter of these optimizers goes to one rank."""
    shares: list[Share] = []
    for optimizer in given:
        by_group: dict[Group, list[Tensor]] = {}
        for parameter, group in _holders(optimizers.parameters_of(optimizer), axes):
            by_group.setdefault(group, []).append(parameter)
        for group, members in by_group.items():
            sizes = [partition.nominal_size(p, record_of(p)) * p.trainable for p in members]
            owners = partition.owners(sizes, group.nranks)
            shares += [(p, group, owner) for p, owner in zip(members, owners, strict=True)]
    return shares


def in_runs(
    model: nn.Layer, axes: Sequence[str], most_whole: int, excluded: Collection[str | int]
) -> list[Share]:
    """`excluded` has the class names and the `id` of layers whose own parameters stay whole."""
    kept = {
        id(parameter)
        for layer in model.sublayers(include_self=True)
        if id(layer) in excluded or type(layer).__name__ in excluded
        for parameter in layer.parameters(include_sublayers=False)
    }
    return [
        (parameter, group, None)
        for parameter, group in _holders(model.parameters(), axes)
        if id(parameter) not in kept
        and partition.nominal_size(parameter, record_of(parameter)) > most_whole
        # A batch norm's statistics change in forward, and differently on each rank.
        and not (parameter.stop_gradient and parameter.ndim <= 1)
    ]


def shard(
    model: nn.Layer, given: Sequence[Any], group: Group, shares: Sequence[Share], options: Options
) -> ModelSharder:
    _check(model, given, options.level)
    model = layers.unwrapped(model)
    if outside := {id(p): p for p, *_ in shares}.keys() - set(map(id, model.parameters())):
        raise UsageError(
            f"The optimizer has {len(outside)} parameter(s) that are not in the model. Give "
            "group_sharded_parallel a layer that holds them all."
        )
    GradientReducer(model).close()  # it has copied the first rank's values to the others
    _sharders[model] = ModelSharder(model, group, shares, options)
    # The model keeps it at work, for the other axes. An overlap would hold a copy of each gradient.
    GradientReducer(model, broadcast=False, overlap=False)
    return _sharders[model]
