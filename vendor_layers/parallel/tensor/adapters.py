"""What LoRA adds to a layer's output: `scale * x @ down @ up`.

The layer's own `forward` runs as it is, on whatever fused path it has. The factor on the split side
is split as the weight is, and only products as narrow as the adapter's rank are communicated. Every
gradient is complete after backward.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.core.layout import Shard
from vendor_layers.mesh import collectives
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.random import get_rng_tracker
from vendor_layers.mesh.records import leaves_heads_to_reducer, shard_of
from vendor_layers.paddle_internals import layers
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor import functional
from vendor_layers.parallel.tensor.lookup import own_rows
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import cast, widened
from vendor_layers.tensors.function import Mapping
from vendor_layers.tensors.placement import TOKENS, WHOLE
from vendor_layers.tensors.views import join, view

EMBEDDINGS = nn.Embedding, layers.VocabParallelEmbedding
_SEQUENCE_LAYERS = layers.ColumnSequenceParallelLinear, layers.RowSequenceParallelLinear
_ADAPTERS = "_vendor_adapters"


@dataclass(frozen=True)
class Adapter:
    """Its factors are the layer's parameters named `down`, `[in, rank]`, and `up`, `[rank, out]`.

    Attributes:
        part, index, start: If it adapts one part of a fused layer: that part's name in published
            models, its place among the parts, and its first output feature.
        stack: If it adapts a stack of experts' matrices and not the layer's `weight`: that
            parameter's name. Both factors are then stacks too.
        is_transposed: The weight is `[out, in]`, as a router's is.
    """

    rank: int
    scale: float
    dropout: float = 0.0
    part: str = ""
    index: int = 0
    start: int = 0
    stack: str = ""
    is_transposed: bool = False

    @property
    def weight(self) -> str:
        return self.stack or "weight"

    @property
    def down(self) -> str:
        return f"lora_A_{self.part or self.stack}".removesuffix("_")

    @property
    def up(self) -> str:
        return f"lora_B_{self.part or self.stack}".removesuffix("_")


def adapters_of(layer: nn.Layer | None) -> Sequence[Adapter]:
    return getattr(layer, _ADAPTERS, ())


def set_adapters(layer: nn.Layer, adapters: Sequence[Adapter]) -> None:
    """On the instance, since any class may be adapted, and callers of `forward` skip hooks."""
    if getattr(layer, "applies_adapters", False):  # as the parts of a mixture of experts do
        vars(layer)[_ADAPTERS] = tuple(adapters)
    elif adapters:
        forward: Any = functools.partial(adapted_forward, layer)
        forward.__name__ = "forward"  # which to_static asks for
        vars(layer).update({_ADAPTERS: tuple(adapters), "forward": forward})
    else:
        del vars(layer)[_ADAPTERS], vars(layer)["forward"]


def weight_shard(layer: nn.Layer) -> Shard:
    """Some of Paddle's own layers leave their split axis unsaid."""
    is_column = isinstance(layer, layers.ColumnParallelLinear | layers.ColumnSequenceParallelLinear)
    return shard_of(layer.weight, getattr(layer, "model_parallel_group", None), int(is_column))


def padding_of(layer: nn.Layer) -> int | None:
    if isinstance(layer, nn.Embedding):
        return layers.padding_id(layer)
    return getattr(layer, "padding_idx", None)


def factors(layer: nn.Layer, shard: Shard) -> tuple[Tensor, Tensor]:
    """All the layer's adapters as one pair, whose product is the change of this rank's shard."""
    downs, ups = [], []
    widths = [stop - start for start, stop in shard.ranges]
    for adapter in adapters_of(layer):
        downs.append(getattr(layer, adapter.down))
        up = getattr(layer, adapter.up)
        if (
            shard.has_replicas
            and not leaves_heads_to_reducer(up)
            and (own := shard_of(up)).has_replicas
        ):
            up = collectives.copy_to_replicas(
                up, ParallelGroup(layer.model_parallel_group).comm, own
            )
        up = up * adapter.scale
        if adapter.part:
            pieces = [paddle.zeros([adapter.rank, width], up.dtype) for width in widths]
            up = join([*pieces[: adapter.index], up, *pieces[adapter.index + 1 :]], 1)
        ups.append(up)
    return (downs[0], ups[0]) if len(ups) == 1 else (paddle.concat(downs, 1), paddle.concat(ups))


@untraced
def adapted_forward(layer: nn.Layer, *args: Any, **kwargs: Any) -> Tensor:
    out = type(layer).forward(layer, *args, **kwargs)
    x = args[0] if args else kwargs.get("x", kwargs.get("input"))
    shard = weight_shard(layer)
    down, up = factors(layer, shard)
    if isinstance(layer, EMBEDDINGS):
        span = shard.ranges[0] if shard.is_split else (0, down.shape[0])
        narrow = own_rows(down, x, span, padding_of(layer))
        if shard.is_split:
            narrow = collectives.reduce_from(narrow, ParallelGroup(layer.model_parallel_group).comm)
        change = _product(narrow, up)
    elif not shard.is_split:
        change = through_factors(dropped(layer, x, is_split=False), down, up)
    elif shard.layout.axis == 1:
        change = _column(layer, shard, x, down, up, kwargs.get("sequence_length"))
    else:
        change = _row(layer, shard, x, down, up)
    return with_change(out, change)


def with_change(out: Tensor, change: Tensor) -> Tensor:
    wide = widened(out) if resolve().device == "cpu" else out  # which has no 16-bit sum
    return cast(wide + cast(change, wide.dtype), out.dtype)


def through_factors(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    return _product(_product(x, down), up)


def _product(x: Tensor, factor: Tensor) -> Tensor:
    return functional.local_linear(resolve(), cast(x, factor.dtype), factor, None)


def dropped(layer: nn.Layer, x: Tensor, is_split: bool) -> Tensor:
    chance = adapters_of(layer)[0].dropout
    if not (chance and layer.training) or 0 in x.shape:
        return x
    with get_rng_tracker().fork() if is_split else nullcontext():
        return nn.functional.dropout(x, chance)


def _on_shares(factor: Tensor, peers: ParallelGroup, lengths: Sequence[int]) -> Tensor:
    """A whole factor that each rank uses on its own tokens."""
    summing = Mapping(view, peers.comm.all_reduce, collectives.between(peers.comm, WHOLE, TOKENS))
    if 0 in lengths:
        collectives.check_order(summing, peers.comm)
    return summing(factor)


def _column(
    layer: nn.Layer, shard: Shard, x: Tensor, down: Tensor, up: Tensor, length: int | None
) -> Tensor:
    peers = ParallelGroup(layer.model_parallel_group)
    if isinstance(layer, _SEQUENCE_LAYERS):
        lengths = peers.shares("sequence", x.shape[0], length)
        narrow = _product(dropped(layer, x, is_split=True), _on_shares(down, peers, lengths))
        narrow = collectives.all_gather_rows(narrow, peers.comm, lengths)
    else:
        narrow = collectives.copy_to(_product(dropped(layer, x, is_split=False), down), peers.comm)
    change = _product(narrow, up)
    return collectives.gather_features(change, peers.comm, shard) if layer.gather_output else change


def _row(layer: nn.Layer, shard: Shard, x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    peers = ParallelGroup(layer.model_parallel_group)
    if not layer.input_is_parallel:
        x = collectives.scatter_features(x, peers.comm, shard)
    narrow = _product(dropped(layer, x, is_split=True), down)
    if not isinstance(layer, _SEQUENCE_LAYERS):
        return _product(collectives.reduce_from(narrow, peers.comm), up)
    lengths = peers.split(x.shape[0])
    narrow = collectives.reduce_scatter_rows(narrow, peers.comm, lengths)
    return _product(narrow, _on_shares(up, peers, lengths))
