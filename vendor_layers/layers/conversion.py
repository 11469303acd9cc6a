"""Turns a layer into one of ours where it stands, so that every reference to it still holds."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle import nn

from vendor_layers.errors import UsageError
from vendor_layers.layers import layer_class
from vendor_layers.layers.embedding import VocabParallelEmbedding
from vendor_layers.layers.linear import Linear
from vendor_layers.mesh.records import shard_of
from vendor_layers.paddle_internals import layers, parameters
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.lazy import lazily
from vendor_layers.training.portions import require_unsharded

LINEARS = (
    nn.Linear,
    layers.ColumnParallelLinear,
    layers.RowParallelLinear,
    layers.ColumnSequenceParallelLinear,
    layers.RowSequenceParallelLinear,
)


def named_layers(model: nn.Layer) -> Iterator[tuple[str, nn.Layer]]:
    """A layer that has several names comes under each."""
    if not isinstance(model, nn.Layer):
        raise UsageError(f"Expected the model, a paddle.nn.Layer, not {type(model).__name__}.")
    return layers.named_layers(layers.unwrapped(model))


def require_changeable(model: nn.Layer, taker: str) -> None:
    """These wrappers would go on with what they had seen of the model."""
    require_unsharded(model, taker)
    if isinstance(model, paddle.DataParallel):
        raise UsageError(f"Call {taker} before wrapping the model in DataParallel.")
    for name, layer in named_layers(model):
        if layers.is_static(layer):
            raise UsageError(
                f"{name or 'The model'} has been through to_static. Call {taker} first."
            )


def no_match(taker: str, pattern: str, names: Sequence[str]) -> UsageError:
    starred = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names if name)
    depth = pattern.count(".") + 1

    def likeness(name: str) -> float:
        ends = name, ".".join(name.split(".")[-depth:])
        return max(difflib.SequenceMatcher(None, pattern[:200], end).ratio() for end in ends)

    near = ", ".join(sorted(starred, key=likeness, reverse=True)[:3]) or "none"
    return UsageError(f"{pattern!r} in {taker} matches no layer. The nearest names are: {near}.")


def is_plain_linear(layer: nn.Layer) -> bool:
    """Not so a subclass, whose own methods would be lost."""
    return type(layer) in (nn.Linear, Linear, layer_class("Linear"))


def is_plain_embedding(layer: nn.Layer) -> bool:
    return type(layer) is nn.Embedding and layers.is_plain_lookup(layer)


def blueprint(kind: Any, *args: Any, **kwargs: Any) -> nn.Layer:
    """A layer whose parameters have shapes and records, but draw nothing and hold no memory."""
    with lazily():
        return kind(*args, **kwargs)


def linear_like(layer: nn.Linear) -> nn.Layer:
    bias_attr = False if layer.bias is None else None
    return blueprint(Linear, *shard_of(layer.weight).shape, bias_attr=bias_attr)


def embedding_like(layer: nn.Embedding, group: Group | None) -> nn.Layer:
    built = blueprint(VocabParallelEmbedding, *shard_of(layer.weight).shape, mp_group=group)
    built.padding_idx = layers.padding_id(layer)
    return built


def become(layer: nn.Layer, built: nn.Layer) -> None:
    """`layer` takes the class and settings of `built`, and keeps its parameters and hooks."""
    own = vars(nn.Layer())
    vars(layer).update({key: value for key, value in vars(built).items() if key not in own})
    layer.__class__ = type(built)
    if (twin := vars(layer).get("_twin")) is not None:  # behind a vendor's class
        parameters.share_parameter_table(twin, layer)
