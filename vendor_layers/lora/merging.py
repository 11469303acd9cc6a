"""Adds adapters into their weights."""

from __future__ import annotations

from collections import Counter
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.layers import conversion
from vendor_layers.lora import attaching, stages, trained
from vendor_layers.mesh import records
from vendor_layers.paddle_internals import lazy
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.parameters import Parameter, parameter_table
from vendor_layers.parallel.tensor.adapters import (
    EMBEDDINGS,
    adapters_of,
    factors,
    set_adapters,
    weight_shard,
)
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.tensors.dtypes import cast
from vendor_layers.tensors.views import contiguous

_MERGED_TABLE = (
    "lora.merge has added an embedding's adapter to this table, which the head did not have. Keep "
    "that adapter unmerged, or use checkpoint.export, which unties the two."
)


def merge(model: nn.Layer) -> nn.Layer:
    """Add each adapter into its layer's weight and remove it, in place. The outputs stay the same.

    So a quantised weight is decoded for good, and one that another layer shares is untied. The
    weights stay frozen.

    Returns:
        `model`.
    """
    conversion.require_changeable(model, "lora.merge")
    layers = {layer: name for name, layer in conversion.named_layers(model)}
    adapted = [layer for layer in layers if adapters_of(layer)]
    holders = Counter(id(p) for layer in layers for p in parameter_table(layer).values())

    def check() -> dict[str, Tensor]:
        for layer in adapted:
            _require_mergeable(model, layer, layers[layer], holders[id(layer.weight)] > 1)
        return {layers[layer]: layer.weight for layer in adapted}

    if not stages.agree_to_merge(check):
        raise UsageError("The model has no adapter to merge. Call lora.attach or lora.load first.")
    for layer in adapted:
        holders[id(layer.weight)] -= 1
        _merge(layer, is_shared=holders[id(layer.weight)] > 0)
    trained.note_changes(model, [layer.weight for layer in adapted])  # for a later adapter's folder
    return model


def _require_mergeable(model: nn.Layer, layer: Any, name: str, is_shared: bool) -> None:
    if lazy.is_lazy(layer.weight):
        raise UsageError(f"{name} has no weight yet. Load the model before merging.")
    is_untied = is_shared and not attaching.is_read(model, layer)
    if attaching.is_also_the_head(model, layer) and not is_untied:
        raise UnsupportedError(
            f"The table of {name} is also the output head, which merging its adapter "
            "would change. Keep the adapter, or use checkpoint.export, which unties the two."
        )


@paddle.no_grad()
def _merge(layer: Any, is_shared: bool) -> None:
    weight, shard, encoding = layer.weight, weight_shard(layer), encoding_of(layer.weight)
    dtype = weight.dtype if encoding is None else encoding.dtype
    values: Tensor = paddle.zeros(shard.shape, dtype)
    if 0 not in shard.shape:
        down, up = factors(layer, shard)
        old = cast(weight, up.dtype) if encoding is None else encoding.values(weight, up.dtype)
        with without_autocast():
            values = contiguous(cast(paddle.matmul(down, up) + old, dtype))
    table = parameter_table(layer)
    if is_shared:
        table["weight"] = Parameter(list(shard.shape), dtype, trainable=not weight.stop_gradient)
        records.copy_marks(layer.weight, weight)
    elif encoding is not None:
        records.set_mark(weight, records.ENCODING, None)
        for name in [name for name, found in table.items() if found is encoding.scales is not None]:
            del table[name]
    records.set_mark(weight, records.NOT_A_HEAD, None)
    if isinstance(layer, EMBEDDINGS):
        records.set_mark(layer.weight, records.NOT_A_HEAD, _MERGED_TABLE)
    vars(layer).pop("is_quantized", None)
    lazy.replace_values(layer.weight, values)
    for adapter in adapters_of(layer):
        del table[adapter.down], table[adapter.up]
    set_adapters(layer, ())
