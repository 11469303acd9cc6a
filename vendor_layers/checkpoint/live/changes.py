"""What quantisation and adapters add to a model's tensors, as the manifest records it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vendor_layers.checkpoint.formats.stored import Contents, some
from vendor_layers.checkpoint.live.model import LocalTensor
from vendor_layers.core import quant_formats
from vendor_layers.core.layout import Shard
from vendor_layers.errors import CheckpointError
from vendor_layers.mesh.records import TRAINED, set_mark
from vendor_layers.paddle_internals.storage import host_array

ADAPTER = "default"


@dataclass
class _Packed(LocalTensor):
    """NF4 codes, paired along an axis that is not split, so that any degree can cut them."""

    width: int = 0

    def peek(self) -> np.ndarray:
        if 0 in self.shape or not _splits_rows(self.shard):
            return super().peek()
        held = host_array(self.tensor, np.dtype("uint8"))
        return quant_formats.pack(quant_formats.unpack(held, -1, self.width), -2)


def _splits_rows(shard: Shard) -> bool:
    """Whether each row of a matrix, or of a stack of them, is cut."""
    return any(cut.layout.axis == len(cut.layout.shape) - 1 for cut in shard.cuts)


def as_stored(
    tensors: Sequence[LocalTensor],
) -> tuple[list[LocalTensor], dict[str, dict[str, Any]]]:
    """The tensors with codes in place of quantised values, and the encoding of each of those."""
    names = {id(local.tensor): local.name for local in tensors}
    stored, encodings = [], {}
    for local in tensors:
        if (encoding := local.encoding) is None:
            stored.append(local)
            continue
        if id(encoding.scales) not in names:
            raise CheckpointError(
                f"The scales of {local.name} are not in this model. Pass the quantised one."
            )
        shard = encoding.rows_shard
        encodings[local.name] = described = {
            "kind": encoding.kind,
            "layout": local.shard.layout.to_dict(),
            "transposed": encoding.is_transposed,
            "tensors": {"scales": names[id(encoding.scales)]},
        }
        codes = LocalTensor(local.names, local.tensor, shard)
        if encoding.kind == quant_formats.NF4:
            axis = described["packed_axis"] = int(not _splits_rows(shard))
            shape = list(shard.layout.shape)
            shape[axis - 2] = (shape[axis - 2] + 1) // 2
            packed = shard.with_layouts(functools.partial(dataclasses.replace, shape=tuple(shape)))
            codes = _Packed(local.names, local.tensor, packed, width=shard.shape[-1])
        stored.append(codes)
    return stored, encodings


def adapted_layers(tensors: Sequence[LocalTensor]) -> list[dict[str, Any]]:
    """An entry for each adapter, under each name of its layer."""
    found = []
    for local in tensors:
        if adapter := local.adapter:
            leaves = {"weight": adapter.weight, "down": adapter.down, "up": adapter.up}
            for layer in (name.removesuffix(adapter.down) for name in local.names):
                names = {role: layer + leaf for role, leaf in leaves.items()}
                entry = names | {"scale": adapter.scale, "start": adapter.start}
                found.append(entry | {"transposed": True} if adapter.is_transposed else entry)
    return found


def trained_names(tensors: Sequence[LocalTensor]) -> list[str]:
    """Of what `lora.save` must write beside the adapters, after a later load."""
    return [t.name for t in tensors if not t.tensor.stop_gradient or hasattr(t.tensor, TRAINED)]


def mark_trained(contents: Contents, tensors: Sequence[LocalTensor]) -> None:
    names = {name for found in contents.adapters.values() for name in found.get("trained", ())}
    for local in (local for local in tensors if not names.isdisjoint(local.names)):
        set_mark(local.tensor, TRAINED, True)


def adapters_entry(
    layers: Sequence[dict[str, Any]], stored: Sequence[str], trained: Collection[str]
) -> dict[str, Any]:
    unique = list({layer["down"]: layer for layer in layers}.values())
    own = {layer[role] for layer in unique for role in ("down", "up")}
    tensors = [name for name in stored if name in own]
    entry = {"kind": "lora", "layers": unique, "tensors": tensors}
    if others := sorted(set(trained) - own):
        entry["trained"] = others
    return {ADAPTER: entry} if unique else {}


def require_same_scales(contents: Contents, tensors: Sequence[LocalTensor]) -> None:
    saved = {
        layer["down"]: layer["scale"]
        for adapter in contents.adapters.values()
        for layer in adapter.get("layers", ())
    }
    for layer in adapted_layers(tensors):
        if (scale := saved.get(layer["down"], layer["scale"])) != layer["scale"]:
            raise CheckpointError(
                f"{layer['down']} was saved with the scale {scale:g}, but the model's adapter has "
                f"{layer['scale']:g}. Attach it with the alpha that was saved."
            )


def require_adapters_used(contents: Contents, unused: set[str]) -> None:
    if left := [n for found in contents.adapters.values() for n in found["tensors"] if n in unused]:
        raise CheckpointError(
            f"{contents.folder} holds an adapter that the model lacks: {some(left, 2)}. Call "
            "lora.attach first, or pass strict=False to load the weights without it."
        )
