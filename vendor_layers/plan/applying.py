"""Checks a whole plan against a model, and only then changes the model."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass

import paddle
from paddle import Tensor, nn

from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import UsageError
from vendor_layers.layers import conversion, direct_use
from vendor_layers.layers.head import TiedHead
from vendor_layers.mesh import collectives, records
from vendor_layers.mesh.initialization import slice_of_whole
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals import lazy
from vendor_layers.parallel.tensor import regions
from vendor_layers.parallel.tensor.adapters import EMBEDDINGS, adapters_of
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.plan.styles import Replicated, Style, Vocabwise, style_of


@dataclass
class _Change:
    name: str
    layer: nn.Layer
    style: Style
    built: nn.Layer | None


def parallelize(model: nn.Layer, plan: Mapping[str, Style | str]) -> nn.Layer:
    """Split `model` over the tensor group, in place. Values, names and tied weights stay.

    Every rank must have built the same values, or load them afterwards. Parameters of
    `paddle.LazyGuard` stay lazy, so that no rank ever holds the whole model.

    Args:
        plan: From shell patterns of layer names to styles. The first pattern that matches decides.

    Returns:
        `model`.
    """
    conversion.require_changeable(model, "parallelize")
    named, peers = list(conversion.named_layers(model)), ParallelGroup()
    if peers.group is None and peers.degree == 1 < paddle.distributed.get_world_size():
        raise UsageError("Call mpu.initialize_model_parallel() before parallelize.")
    changes = [_prepared(*match) for match in _matches(named, plan)]
    shards = _shards(changes)
    _require_ties_followed(named, changes, shards)
    split = [parameter for parameter, shard, _ in shards.values() if shard.is_split]
    direct_use.require_visible(named, split, "parallelize")
    for parameter, shard, _ in shards.values():
        _cut(parameter, shard, peers)
    for change in changes:
        _apply(change)
    for parameter in model.parameters():
        if not records.record_of(parameter).splits:
            records.mark_whole(parameter)
    direct_use.watch(named, split, are_split=True)
    return model


def _matches(
    named: list[tuple[str, nn.Layer]], plan: Mapping[str, Style | str]
) -> list[tuple[str, nn.Layer, Style]]:
    if not isinstance(plan, Mapping) or not plan:
        raise UsageError(f"A plan is a dict such as {{'*.fc1': 'colwise'}}, not {plan!r}.")
    holders = [(name, layer) for name, layer in named if layer.parameters()]
    found: dict[int, tuple[str, nn.Layer, Style]] = {}
    for pattern, given in plan.items():
        style = style_of(pattern, given)
        matching = [(n, layer) for n, layer in holders if fnmatch.fnmatchcase(n, pattern)]
        if not matching:
            raise conversion.no_match("the plan", pattern, [name for name, _ in holders])
        for name, layer in matching:
            found.setdefault(id(layer), (name, layer, style))
    return list(found.values())


def _prepared(name: str, layer: nn.Layer, style: Style) -> _Change:
    if not isinstance(style, Replicated):
        if adapters_of(layer) or any(map(encoding_of, layer.parameters())):
            raise UsageError(f"{name} is quantised or adapted already. Call parallelize first.")
        if any(p.is_dist() or records.has_reducer(p) for p in layer.parameters()):
            raise UsageError(
                f"{name} has a GradientReducer or a distributed tensor. Call parallelize first."
            )
    try:
        return _Change(name, layer, style, style.blueprint(layer))
    except UsageError as error:
        raise UsageError(f"The plan does not fit {name or 'the model'}. {error}") from error


_Shards = dict[int, tuple[Tensor, Shard, str]]


def _shards(changes: list[_Change]) -> _Shards:
    """By each parameter's id: itself, its new shard, and the first layer that asks for that."""
    found: _Shards = {}

    def ask(change: _Change, parameter: Tensor, shard: Shard) -> None:
        _, earlier, other = found.setdefault(id(parameter), (parameter, shard, change.name))
        if earlier != shard:
            raise UsageError(
                f"{other} and {change.name} share a parameter, which the plan splits in two ways. "
                "Give them one style, or use 'embedding' and 'head'."
            )

    for change in changes:
        for leaf, new in () if change.built is None else change.built.named_parameters():
            ask(change, getattr(change.layer, leaf), records.shard_of(new))
    for change in (change for change in changes if isinstance(change.built, TiedHead)):
        table = found.get(id(change.layer.weight), (None, None))[1]
        if table is None or table.layout.axis != 0:
            raise UsageError(
                f"The weight of {change.name} is not the table of an embedding that the plan "
                "splits. Give that layer the style 'embedding', or make the head an nn.Linear."
            )
        if (bias := getattr(change.layer, "bias", None)) is not None:
            ask(change, bias, Shard(Layout(table.layout.shape[:1], 0), table.degree, table.rank))
    return found


def _require_ties_followed(
    named: list[tuple[str, nn.Layer]], changes: list[_Change], shards: _Shards
) -> None:
    changed = {id(change.layer) for change in changes if change.built is not None}
    for name, layer in named:
        if isinstance(layer, conversion.LINEARS + EMBEDDINGS) and id(layer) not in changed:
            for parameter in layer.parameters():
                if id(parameter) in shards:
                    raise UsageError(
                        f"{name} shares a parameter with {shards[id(parameter)][2]}, which the "
                        "plan splits. Give it the same style."
                    )


def _cut(parameter: Tensor, shard: Shard, peers: ParallelGroup) -> None:
    if lazy.is_lazy(parameter):
        start = lazy.initializer_of(parameter)
        if shard.is_split:
            start = slice_of_whole(start, shard)
            lazy.replace_shape(parameter, shard.shape, parameter.dtype)
        lazy.initialize_later(parameter, start)
    elif shard.is_split:
        parameter.clear_gradient(False)
        mine = collectives.take_shard(parameter.detach(), shard, shard.layout.axis or 0)
        lazy.replace_values(parameter, mine)
    records.declare_shard(parameter, shard, peers.group)


def _apply(change: _Change) -> None:
    layer, style = change.layer, change.style
    if change.built is not None:
        conversion.become(layer, change.built)
    if style.sequence_parallel and isinstance(style, Vocabwise):
        layer.register_forward_post_hook(scatter_output)
    if style.sequence_parallel and isinstance(style, Replicated):
        for parameter in layer.parameters():
            records.mark_partial(parameter)


def scatter_output(layer: nn.Layer, inputs: object, output: Tensor) -> Tensor:
    return regions.scatter_to_sequence_parallel_region(output)
