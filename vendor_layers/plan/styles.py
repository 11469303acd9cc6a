"""The ways in which a plan can split a layer. Under sequence parallel, axis 0 is what is shared."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paddle import nn

from vendor_layers.errors import UsageError
from vendor_layers.layers import conversion, layer_class
from vendor_layers.layers.head import TiedHead
from vendor_layers.plan.heads import require_plain_product


@dataclass(frozen=True, kw_only=True)
class Style:
    sequence_parallel: bool = False

    def blueprint(self, layer: nn.Layer) -> nn.Layer | None:
        """What `layer` is to become, or None if it stays as it is."""
        raise NotImplementedError

    def _linear(self, side: str, layer: nn.Layer, **options: Any) -> nn.Layer:
        if not conversion.is_plain_linear(layer):
            raise UsageError(
                f"{type(self).__name__} splits a plain nn.Linear, not a {type(layer).__name__}. "
                "Name the linear layers themselves."
            )
        kind = layer_class(f"{side}{'Sequence' * self.sequence_parallel}ParallelLinear")
        has_bias = layer.bias is not None
        return conversion.blueprint(kind, *layer.weight.shape, has_bias=has_bias, **options)


@dataclass(frozen=True, kw_only=True)
class Colwise(Style):
    """Splits a linear layer's output features.

    The input is whole, or under `sequence_parallel` this rank's share of axis 0. The output is this
    rank's features, unless `gather_output`. The other fields are `ColumnParallelLinear`'s.
    """

    output_sizes: Sequence[int] | None = None
    granularity: int = 1
    kv_heads: int | None = None
    gather_output: bool = False

    def blueprint(self, layer: nn.Layer) -> nn.Layer:
        fields = ("output_sizes", "granularity", "kv_heads", "gather_output")
        return self._linear("Column", layer, **{name: getattr(self, name) for name in fields})


@dataclass(frozen=True, kw_only=True)
class Rowwise(Style):
    """Splits a linear layer's input features, with the `granularity` and `kv_heads` before it.

    The input is this rank's features, or whole without `input_is_parallel`. The output is whole, or
    under `sequence_parallel` this rank's share of axis 0.
    """

    granularity: int = 1
    kv_heads: int | None = None
    input_is_parallel: bool = True

    def blueprint(self, layer: nn.Layer) -> nn.Layer:
        fields = ("granularity", "kv_heads", "input_is_parallel")
        return self._linear("Row", layer, **{name: getattr(self, name) for name in fields})


@dataclass(frozen=True, kw_only=True)
class Vocabwise(Style):
    """Splits an embedding's vocabulary.

    The ids are whole. So is the output, or under `sequence_parallel` this rank's share of axis 0.
    """

    def blueprint(self, layer: nn.Layer) -> nn.Layer:
        if not conversion.is_plain_embedding(layer):
            raise UsageError(
                "Vocabwise splits an nn.Embedding without sparse, max_norm or scale_grad_by_freq, "
                f"not this {type(layer).__name__}. Leave it out of the plan."
            )
        return conversion.embedding_like(layer, None)


@dataclass(frozen=True, kw_only=True)
class Head(Style):
    """Splits an output head's vocabulary.

    The layer is an `nn.Linear`, or any layer whose `weight` is a split embedding's table and
    whose `forward` is `x @ weight.T + bias`. The input is as for `Colwise`. The logits are
    whole, or without `gather_output` this rank's, for `mpu.vocab_parallel_cross_entropy`.
    """

    gather_output: bool = True

    def blueprint(self, layer: nn.Layer) -> nn.Layer:
        if isinstance(layer, nn.Linear):
            return self._linear("Column", layer, gather_output=self.gather_output)
        if {name for name, _ in layer.named_parameters()} - {"bias"} != {"weight"}:
            raise UsageError(
                "Head takes an nn.Linear, or a layer that has only a tied weight and perhaps a "
                f"bias, not this {type(layer).__name__}. Name the layer that makes the logits."
            )
        require_plain_product(layer)
        return TiedHead(self.gather_output, self.sequence_parallel)


@dataclass(frozen=True, kw_only=True)
class Replicated(Style):
    """Keeps a layer's parameters whole.

    `sequence_parallel` says that each rank gives it other tokens or heads, as it does a norm
    between sequence-parallel layers. `mpu.GradientReducer` then sums their gradients.
    """

    def blueprint(self, layer: nn.Layer) -> None:
        return None


_KINDS = {
    "colwise": Colwise,
    "rowwise": Rowwise,
    "embedding": Vocabwise,
    "head": Head,
    "replicated": Replicated,
}
_NAMED: dict[str, Style] = {name: kind() for name, kind in _KINDS.items()}
_NAMED |= {f"sequence_{name}": kind(sequence_parallel=True) for name, kind in _KINDS.items()}


def style_of(pattern: object, given: object) -> Style:
    style = _NAMED.get(given) if isinstance(given, str) else given
    if not isinstance(pattern, str) or not isinstance(style, Style):
        raise UsageError(
            f"The plan maps {pattern!r} to {given!r}. Map a pattern of layer names to a style such "
            f"as Colwise(), or to one of {', '.join(_NAMED)}."
        )
    return style
