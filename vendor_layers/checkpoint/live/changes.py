"""What quantisation and adapters add to a model's tensors, as the manifest records it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vendor_layers import codes
from vendor_layers.checkpoint.formats.stored import Contents, some
from vendor_layers.checkpoint.live.model import Live
from vendor_layers.errors import CheckpointError
from vendor_layers.layout import Shard
from vendor_layers.mesh.records import TRAINED, set_mark
from vendor_layers.paddle_internals.storage import host_array

ADAPTER = "default"


@dataclass
class _Packed(Live):
    """NF4 codes, paired along an axis that is not split, so that any degree can cut them."""

    width: int = 0

    def peek(self) -> np.ndarray:
        if 0 in self.shape or self.shard.layout.axis != 1:
            return super().peek()
        held = host_array(self.tensor, np.dtype("uint8"))
        return codes.pack(codes.unpack(held, 1, self.width), 0)


def as_stored(tensors: Sequence[Live]) -> tuple[list[Live], dict[str, dict[str, Any]]]:
    """The tensors with codes in place of quantised values, and the encoding of each of those."""
    names = {id(live.tensor): live.name for live in tensors}
    stored, encodings = [], {}
    for live in tensors:
        if (encoding := live.encoding) is None:
            stored.append(live)
            continue
        if id(encoding.scales) not in names:
            raise CheckpointError(
                f"The scales of {live.name} are not in this model. Pass the one that was quantised."
            )
        shard = encoding.rows_shard
        encodings[live.name] = described = {
            "kind": encoding.kind,
            "layout": live.shard.layout.to_dict(),
            "transposed": encoding.is_transposed,
            "tensors": {"scales": names[id(encoding.scales)]},
        }
        if encoding.kind != codes.NF4:
            stored.append(Live(live.names, live.tensor, shard, live.is_linear_weight))
            continue
        axis = described["packed_axis"] = int(shard.layout.axis != 1)
        shape = list(shard.layout.shape)
        shape[axis] = (shape[axis] + 1) // 2
        layout = dataclasses.replace(shard.layout, shape=tuple(shape))
        packed = Shard(layout, shard.degree, shard.rank)
        stored.append(
            _Packed(live.names, live.tensor, packed, live.is_linear_weight, width=shard.shape[1])
        )
    return stored, encodings


def adapted_layers(tensors: Sequence[Live]) -> list[dict[str, Any]]:
    """An entry for each adapter, under each name of its layer."""
    found = []
    for live in tensors:
        for name in live.names if live.adapter else ():
            assert live.adapter is not None
            layer = name.removesuffix(live.adapter.down)
            names = {"weight": "weight", "down": live.adapter.down, "up": live.adapter.up}
            found.append(
                {role: layer + leaf for role, leaf in names.items()}
                | {"scale": live.adapter.scale, "start": live.adapter.start}
            )
    return found


def trained_names(tensors: Sequence[Live]) -> list[str]:
    """Of what `lora.save` must write beside the adapters, after a later load."""
    is_trained = (
        not live.tensor.stop_gradient or hasattr(live.tensor, TRAINED) for live in tensors
    )
    return [live.name for live in itertools.compress(tensors, is_trained)]


def mark_trained(contents: Contents, tensors: Sequence[Live]) -> None:
    names = {name for found in contents.adapters.values() for name in found.get("trained", ())}
    for live in (live for live in tensors if not names.isdisjoint(live.names)):
        set_mark(live.tensor, TRAINED, True)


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


def require_same_scales(contents: Contents, tensors: Sequence[Live]) -> None:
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
