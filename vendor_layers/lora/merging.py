"""Adds adapters into their weights."""

from __future__ import annotations

from collections import Counter

import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.layers import conversion
from vendor_layers.lora import attaching, stages, trained
from vendor_layers.lora.attaching import Site
from vendor_layers.mesh import records
from vendor_layers.paddle_internals import lazy
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.parameters import Parameter, parameter_table
from vendor_layers.parallel.tensor.adapters import (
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
    layers = {layer for _, layer in conversion.named_layers(model)}
    sites = {(site.layer, site.stack): site for site in attaching.sites_of(model)}
    adapted = [site for site in sites.values() if site.adapters]
    holders = Counter(id(p) for layer in layers for p in parameter_table(layer).values())

    def check() -> dict[str, Tensor]:
        for site in adapted:
            _require_mergeable(model, site, holders[id(site.weight)] > 1)
        return {site.name: site.weight for site in adapted}

    if not stages.agree_to_merge(check):
        raise UsageError("The model has no adapter to merge. Call lora.attach or lora.load first.")
    for site in adapted:
        holders[id(site.weight)] -= 1
        _merge(site, is_shared=holders[id(site.weight)] > 0)
    trained.note_changes(model, [site.weight for site in adapted])  # for a later adapter's folder
    return model


def _require_mergeable(model: nn.Layer, site: Site, is_shared: bool) -> None:
    if lazy.is_lazy(site.weight) and 0 not in site.weight.shape:  # an empty one always seems so
        raise UsageError(f"{site.name} has no weight yet. Load the model before merging.")
    is_untied = is_shared and not attaching.is_read(model, site.layer)
    if attaching.is_also_the_head(model, site.layer) and not is_untied:
        raise UnsupportedError(
            f"The table of {site.name} is also the output head, which merging its adapter "
            "would change. Keep the adapter, or use checkpoint.export, which unties the two."
        )


def _change(site: Site) -> Tensor:
    """Of this rank's shard of the weight."""
    layer, adapter = site.layer, site.adapters[0]
    if site.stack:
        down, up = getattr(layer, adapter.down), getattr(layer, adapter.up) * adapter.scale
    else:
        down, up = factors(layer, weight_shard(layer))
    with without_autocast():
        return paddle.matmul(up, down, True, True) if site.is_router else paddle.matmul(down, up)


@paddle.no_grad()
def _merge(site: Site, is_shared: bool) -> None:
    layer, weight, encoding = site.layer, site.weight, encoding_of(site.weight)
    dtype, shape = (weight.dtype, weight.shape)
    if encoding is not None:
        dtype, shape = encoding.dtype, list(encoding.shard.shape)
    if 0 in shape:
        values = paddle.zeros(shape, dtype)
    else:
        change = _change(site)
        wide = change.dtype
        old = cast(weight, wide) if encoding is None else encoding.values(weight, wide)
        with without_autocast():
            values = contiguous(cast(change + old, dtype))
    table = parameter_table(layer)
    if is_shared:
        table[site.leaf] = Parameter(shape, dtype, trainable=not weight.stop_gradient)
        records.copy_marks(site.weight, weight)
    elif encoding is not None:
        records.set_mark(weight, records.ENCODING, None)
        for name in [name for name, found in table.items() if found is encoding.scales is not None]:
            del table[name]
    records.set_mark(weight, records.NOT_A_HEAD, None)
    if site.is_embedding:
        records.set_mark(site.weight, records.NOT_A_HEAD, _MERGED_TABLE)
    vars(layer).pop("is_quantized", None)
    lazy.replace_values(site.weight, values)
    for adapter in site.adapters:
        del table[adapter.down], table[adapter.up]
    set_adapters(layer, [other for other in adapters_of(layer) if other.stack != site.stack])
