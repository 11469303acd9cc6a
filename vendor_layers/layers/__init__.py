"""The portable layers, and the choice between them and a backend's own classes."""

from __future__ import annotations

from vendor_layers.backend import Refusal
from vendor_layers.layers.embedding import VocabParallelEmbedding
from vendor_layers.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from vendor_layers.layers.loss import ParallelCrossEntropy
from vendor_layers.layers.sequence import ColumnSequenceParallelLinear, RowSequenceParallelLinear
from vendor_layers.resolver import resolve

PORTABLE: dict[str, type] = {
    layer.__name__: layer
    for layer in (
        Linear,
        ColumnParallelLinear,
        RowParallelLinear,
        ColumnSequenceParallelLinear,
        RowSequenceParallelLinear,
        VocabParallelEmbedding,
        ParallelCrossEntropy,
    )
}
"""Our own class for each layer name that a backend may replace."""


def layer_class(name: str) -> type:
    """The class that `from vendor_layers import <name>` gives on the current device."""
    dispatcher = resolve()
    chosen = dispatcher.backend.layer(name, PORTABLE[name])
    if isinstance(chosen, Refusal):
        dispatcher.fallbacks.record(name, chosen)
        return PORTABLE[name]
    return chosen
