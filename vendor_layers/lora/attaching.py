"""Finds the layers that targets name, and gives them their factors."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.checkpoint.formats.huggingface import experts
from vendor_layers.checkpoint.formats.huggingface.folder import FUSED
from vendor_layers.checkpoint.formats.naming import is_head
from vendor_layers.core.layout import Layout, Shard, whole_number
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.layers import PORTABLE, conversion, direct_use, layer_class
from vendor_layers.layers.expert_parts import STACKS, ExpertPart, Router, StackedExperts
from vendor_layers.lora import stages, trained
from vendor_layers.mesh import records
from vendor_layers.mesh.initialization import (
    create_sharded_parameter,
    create_split_parameter,
    split_over,
)
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.lazy import lazily
from vendor_layers.paddle_internals.parameters import parameter_table
from vendor_layers.parallel.tensor.adapters import (
    EMBEDDINGS,
    Adapter,
    adapters_of,
    set_adapters,
    weight_shard,
)

_ALL_LINEAR = "all-linear"
_PASSED_BY = (
    "A product by this weight would leave out the adapter of its layer. Call the layer itself, or "
    "leave it out of LoRA's targets."
)


@dataclass(frozen=True)
class Site:
    """A layer, one part of a fused layer, or a stack of experts, under its published name.

    Attributes:
        stack: The name of that parameter, in `layer`.
        joined: How many of each expert's published layers the targets have named the stack by.
    """

    name: str
    layer: nn.Layer
    part: str = ""
    index: int = 0
    stack: str = ""
    joined: int = 1

    @property
    def leaf(self) -> str:
        return self.stack or "weight"

    @property
    def weight(self) -> Tensor:
        return getattr(self.layer, self.leaf)

    @property
    def group(self) -> Group | None:
        return getattr(self.layer, "model_parallel_group", None)

    @property
    def adapters(self) -> list[Adapter]:
        """Those of its weight."""
        return [adapter for adapter in adapters_of(self.layer) if adapter.stack == self.stack]

    def name_of(self, leaf: str) -> str:
        """The whole name of one of the layer's parameters."""
        return within(self.name.rpartition(".")[0] if self.stack else self.name, leaf)

    @property
    def aliases(self) -> list[list[str]]:
        """Each way to name a stack by its experts' layers. peft leaves out the expert's number."""
        ways = experts.published_layers(self.stack) if self.stack else ()
        return [[self.name_of(layer) for layer in way] for way in ways]

    @property
    def names(self) -> list[str]:
        """All that a target may match."""
        return [self.name, *(part.name for part in self.parts), *itertools.chain(*self.aliases)]

    @property
    def is_router(self) -> bool:
        return isinstance(self.layer, Router)

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.layer, EMBEDDINGS)

    @property
    def layout(self) -> Layout:
        """As `[in, out]`, or a stack of those."""
        if self.stack:
            return self.layer.shard_of(self.stack).layout
        layout = weight_shard(self.layer).layout
        if self.is_router:
            return layout.transposed
        if not self.part:
            return layout
        size = layout.parts[self.index]
        return dataclasses.replace(layout, shape=(layout.shape[0], size), parts=(size,))

    @property
    def parts(self) -> list[Site]:
        path, dot, leaf = self.name.rpartition(".")
        names, layout = FUSED.get(leaf, ()), self.layout
        if layout.axis != 1 or len(layout.parts) != len(names):
            return []
        return [Site(path + dot + part, self.layer, part, n) for n, part in enumerate(names)]

    def adapter(self, rank: int, scale: float, dropout: float) -> Adapter:
        start = sum(weight_shard(self.layer).layout.parts[: self.index]) if self.part else 0
        return Adapter(
            rank, scale, dropout, self.part, self.index, start, self.stack, self.is_router
        )


def within(layer: str, leaf: str) -> str:
    return f"{layer}.{leaf}".removeprefix(".")


def is_also_the_head(model: nn.Layer, layer: nn.Layer) -> bool:
    if not isinstance(layer, EMBEDDINGS):
        return False
    config = getattr(model, "config", None)
    is_tied = getattr(config, "tie_word_embeddings", False)
    is_tied = is_tied and weight_shard(layer).layout.shape[0] == getattr(config, "vocab_size", None)
    return is_tied or getattr(layer.weight, records.USED_AS_HEAD, False) or is_read(model, layer)


def is_read(model: nn.Layer, layer: nn.Layer) -> bool:
    """Whether the model's own code computes with the weight that this very layer holds."""
    hidden = direct_use.hidden_references(conversion.named_layers(model))
    return direct_use.is_used_directly(layer) or id(getattr(layer, "weight", None)) in hidden


def sites_of(model: nn.Layer) -> list[Site]:
    """Every weight that can be adapted."""
    found = []
    for name, layer in conversion.named_layers(model):
        if isinstance(layer, StackedExperts):
            found += [Site(within(name, stack), layer, stack=stack) for stack in STACKS]
        elif isinstance(layer, (*conversion.LINEARS, *EMBEDDINGS, ExpertPart)):
            found.append(Site(name, layer))
    return found


def attach(
    model: nn.Layer,
    targets: str | Iterable[str],
    rank: int = 8,
    alpha: float = 8,
    *,
    dropout: float = 0.0,
) -> nn.Layer:
    """Add a trainable `alpha / rank * B @ A` to each target's weight, and freeze all else.

    It works in place, and every rank must call it. Build the optimizer and the reducer afterwards.

    Args:
        targets: As in peft: a list of layer names or of their endings, one regular expression for
            whole names, or "all-linear". `q_proj` also names that part of a fused `qkv_proj`, and
            likewise `k_proj`, `v_proj`, `gate_proj` and `up_proj`. Those two together give each of
            a mixture's experts one adapter of twice the rank. "all-linear" leaves out its router.
        dropout: On the input of a linear layer's adapter, in training.

    Returns:
        `model`.
    """
    conversion.require_changeable(model, "lora.attach")
    rank = whole_number("rank", rank)
    if not (isinstance(alpha, numbers.Real) and math.isfinite(alpha) and 0 <= dropout < 1):
        raise UsageError(f"alpha must be a number and dropout in [0, 1), not {alpha!r}, {dropout}.")
    wanted, scale = targets if isinstance(targets, str) else list(targets), float(alpha) / rank
    adapters: list[tuple[Site, Adapter]] = []

    def choose() -> dict[str, Any]:
        for site in _chosen(model, wanted):
            adapters.append((site, site.adapter(rank * site.joined, scale, dropout)))
            require_room(*adapters[-1])
        names = [name for site in sites_of(model) for name in site.names]
        return {"count": len(adapters), "names": names}

    reports = stages.on_every_stage("lora.attach", choose)
    names = [name for report in reports for name in report["names"]]
    _check_targets(wanted, names, any(report["count"] for report in reports))
    add(model, adapters)
    return model


def _check_targets(targets: str | list[str], names: list[str], has_match: bool) -> None:
    """Against the layers of all the pipeline's stages. One stage need not have any target."""
    listed = [targets] if isinstance(targets, str) else targets
    if not has_match:
        raise conversion.no_match("targets", str(listed[0]) if listed else "", names)
    for target in () if isinstance(targets, str) else listed:
        if not any(_matches(target, name, False) for name in names):  # peft allows it
            warnings.warn(str(conversion.no_match("targets", target, names)), stacklevel=3)


def _matches(target: str, name: str, is_pattern: bool) -> bool:
    if not is_pattern:
        return name == target or name.endswith(f".{target}")
    try:
        return re.fullmatch(target, name) is not None
    except re.error as error:
        raise UsageError(
            f"One string is a regular expression, and {target!r} is not: {error}. Or give a list."
        ) from error


def _chosen(model: nn.Layer, targets: str | list[str]) -> list[Site]:
    sites, is_pattern = sites_of(model), isinstance(targets, str)
    listed = [targets] if isinstance(targets, str) else targets
    if targets == _ALL_LINEAR:
        linear = [s for s in sites if not (s.is_embedding or is_head(f"{s.name}.weight"))]
        chosen = [part for s in linear if not (s.stack or s.is_router) for part in s.parts or [s]]
        chosen += _chosen_stacks(sites, lambda name: True)
    else:

        def is_target(name: str) -> bool:
            return any(_matches(target, name, is_pattern) for target in listed)

        known = {id(site.layer) for site in sites}
        for name, layer in conversion.named_layers(model):
            if id(layer) not in known and is_target(name):
                raise UnsupportedError(
                    f"The target {name} is a {type(layer).__name__}. LoRA adapts plain and "
                    "tensor-parallel linear layers, embeddings and experts: name only those."
                )
        places = (p for s in sites for p in ([s] if is_target(s.name) else s.parts))
        chosen = [place for place in places if is_target(place.name) and not place.stack]
        chosen += _chosen_stacks(sites, is_target)
    return list({(id(site.layer), site.part, site.stack): site for site in chosen}.values())


def _chosen_stacks(sites: Sequence[Site], is_target: Callable[[str], bool]) -> Iterator[Site]:
    """As in peft, the gate and the up projection of an expert share one adapter."""
    for site in (site for site in sites if site.stack):
        way = next((way for way in site.aliases if all(map(is_target, way))), None)
        if way is not None or is_target(site.name):
            yield dataclasses.replace(site, joined=len(way) if way else 1)
        elif halves := [way for way in site.aliases if any(map(is_target, way))]:
            both = " and ".join(name.rpartition(".")[2] for name in halves[0])
            raise UsageError(
                f"{site.name} holds the experts' {both} as one weight, and the targets name only "
                "one of them. Name both, or give longer names that leave out the experts."
            )


def require_room(site: Site, new: Adapter) -> None:
    layer, present = site.layer, adapters_of(site.layer)
    if any(not (a.part and site.part) or a.part == site.part for a in site.adapters):
        raise UsageError(f"{site.name} has an adapter already. Call lora.merge first.")
    if any(adapter.dropout != new.dropout for adapter in present):
        raise UsageError(f"The parts of {site.name}'s layer share their input. Give one dropout.")
    author = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    is_known = author.__module__.partition(".")[0] in ("paddle", "paddle_xpu", "vendor_layers")
    is_known |= type(layer) in map(layer_class, PORTABLE)
    is_replaced = "forward" in vars(layer) and not present
    if not is_known or is_replaced or parameter_table(layer).get(site.leaf) is not site.weight:
        raise UnsupportedError(
            f"{site.name} has a forward or a weight of its own making, so an adapter would not "
            "equal a change of that weight. Put that code in a layer around it, or leave it out."
        )


def add(model: nn.Layer, adapters: Sequence[tuple[Site, Adapter]]) -> None:
    """Every rank calls it, even with no adapters of its own."""
    for site, adapter in adapters:
        require_room(site, adapter)
    named = list(conversion.named_layers(model))
    linear = [site.weight for site, _ in adapters if not site.is_embedding]
    direct_use.require_visible(named, linear, "LoRA")
    trained.track(model)
    factors = set(map(id, factors_in(model)))
    if factors:  # what the user has unfrozen since the first adapters
        trained.note_changes(model, [p for p in model.parameters() if not p.stop_gradient])
    for parameter in model.parameters():
        if id(parameter) not in factors:
            parameter.stop_gradient = True
    for site, adapter in adapters:
        layer = site.layer
        if type(layer) is nn.Linear:  # for the backend's matmul
            conversion.become(layer, conversion.linear_like(layer))
        for name, factor in zip((adapter.down, adapter.up), _factors(site, adapter), strict=True):
            layer.add_parameter(name, factor)
        set_adapters(layer, [*adapters_of(layer), adapter])
        if not site.is_embedding:
            records.set_mark(site.weight, records.NOT_A_HEAD, _PASSED_BY)
    # An embedding's adapter does not reach a tied head, but `merge` and `save` must know of one.
    for site in sites_of(model):
        if site.is_embedding or site.adapters:
            direct_use.watch([(site.name_of("").removesuffix("."), site.layer)], [site.weight])
    stages.tie(
        {
            f"{site.name} {leaf}": getattr(site.layer, leaf)
            for site, adapter in adapters
            if stages.is_shared(site.layer)
            for leaf in (adapter.down, adapter.up)
        }
    )


def factors_in(model: nn.Layer) -> list[Tensor]:
    return [
        getattr(layer, name)
        for _, layer in conversion.named_layers(model)
        for adapter in adapters_of(layer)
        for name in (adapter.down, adapter.up)
    ]


def _factors(site: Site, adapter: Adapter) -> list[Tensor]:
    """They start as peft's do, with a product of zero, and are at least float32."""
    layout, weight = site.layout, site.weight
    *count, features, outputs = layout.shape
    zeros, bound = nn.initializer.Constant(0.0), features**-0.5
    starts = nn.initializer.Uniform(-bound, bound), zeros
    if site.is_embedding:
        starts = zeros, nn.initializer.Normal()
    dtype, found = "float64" if weight.dtype == paddle.float64 else "float32", []
    for axis, shape in enumerate([(features, adapter.rank), (adapter.rank, outputs)]):
        with lazily(False):
            factor = _factor(site, axis, (*count, *shape), starts[axis], dtype)
        records.share_gradient_rules(factor, weight)
        if not factor.is_distributed and starts[axis] is not zeros and 0 not in factor.shape:
            _make_alike(factor, ParallelGroup(site.group))
        found.append(factor)
    return found


def _factor(site: Site, axis: int, shape: tuple[int, ...], start: Any, dtype: str) -> Tensor:
    """It has this `axis` of the weight's matrix, and is split as the weight is along that."""
    if site.stack:
        layouts = {split.axis: split.shard.layout for split in records.splits_of(site.weight)}
        splits = [
            split_over(over, dataclasses.replace(layout, shape=shape))
            for over, layout in layouts.items()
            if layout.axis in (0, 1 + axis)
        ]
        return create_split_parameter(site.layer, splits, start, dtype=dtype)
    own, shard = Shard(Layout(shape)), weight_shard(site.layer)
    if site.layout.axis == axis:
        own = Shard(dataclasses.replace(site.layout, shape=shape), shard.degree, shard.rank)
    return create_sharded_parameter(site.layer, own, site.group, start, False, dtype)


def _make_alike(factor: Tensor, peers: ParallelGroup) -> None:
    """A script that loads all its weights has had no reason to give its ranks one seed."""
    if peers.group is not None and peers.group.nranks == peers.degree > 1:
        with paddle.no_grad():
            factor.copy_(peers.comm.broadcast(factor.detach(), 0), False)
