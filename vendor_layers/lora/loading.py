"""`lora.load`: from peft's whole tensors to a model's shards."""

from __future__ import annotations

import dataclasses
import os

import numpy as np
from paddle import nn

from vendor_layers.checkpoint.formats import peft_format
from vendor_layers.checkpoint.formats.dtypes import convert
from vendor_layers.checkpoint.formats.files import as_path
from vendor_layers.checkpoint.formats.huggingface import folder as huggingface
from vendor_layers.checkpoint.formats.naming import (
    Rename,
    is_computed,
    is_head,
    may_be_upright,
    renamed,
    spellings_of,
    with_base_prefix,
)
from vendor_layers.checkpoint.formats.peft_format import Module
from vendor_layers.checkpoint.formats.stored import some
from vendor_layers.checkpoint.live import loading
from vendor_layers.checkpoint.live.background import finish_earlier
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.live.model import LocalTensor, tensors_of
from vendor_layers.errors import CheckpointError
from vendor_layers.layers import conversion
from vendor_layers.lora import attaching, per_expert, stages, trained
from vendor_layers.lora.attaching import Site, within
from vendor_layers.mesh import records
from vendor_layers.parallel.tensor.adapters import Adapter, adapters_of, set_adapters
from vendor_layers.parallel.tensor.quantized_weight import encoding_of

_REPLACED_TABLE = (
    "lora.load has replaced this table, and peft leaves a tied head the earlier one. Build the "
    "model with a head of its own."
)


def load(path: str | os.PathLike[str], model: nn.Layer, *, rename: Rename = None) -> nn.Layer:
    """Give `model` the adapters in a folder of peft's or of `save`. Every rank must call this.

    Adapters that it lacks are attached, as by `attach`. Those that it has are filled.

    Args:
        rename: From the folder's layer names to the model's, as for `checkpoint.load`.

    Returns:
        `model`.
    """
    finish_earlier()
    work = _AdapterLoad(path, model, rename)
    reports = Coordinator().together("lora.load", work.match)
    if unplaced := set.intersection(*map(set, reports)):
        raise CheckpointError(
            f"The model has no place for {some(sorted(unplaced))} of {path}. Build the model that "
            "was adapted, or pass rename=."
        )
    work.carry_out()
    return model


class _AdapterLoad:
    def __init__(self, path: object, model: nn.Layer, rename: Rename) -> None:
        self._path, self._model, self._rename = path, model, rename
        self._new: list[tuple[Site, Adapter]] = []
        self._present: list[tuple[Site, Adapter]] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._others: list[LocalTensor] = []
        self._trainable: list[LocalTensor] = []
        self._no_heads: list[LocalTensor] = []
        self._placed: set[str] = set()

    def match(self) -> list[str]:
        """It changes nothing. Returns the stored names that this rank has no place for."""
        conversion.require_changeable(self._model, "lora.load")
        self._folder = folder = peft_format.read(as_path(self._path))
        modules = {module.name: module for module in folder.modules}
        others = {name.rpartition(".")[0] for name in folder.others}
        self._known = renamed(sorted({*modules, *others}), self._rename)
        sites, lives = attaching.sites_of(self._model), tensors_of(self._model)
        owners = [name.rpartition(".")[0] for live in lives for name in live.names]
        parts = [name for site in sites for name in (*site.names, *per_expert.layers_of(site))]
        parts = [form for name in parts for form in _spellings(name)]
        self._prefixed = with_base_prefix(self._known, [*owners, *parts])
        for site in sites:
            self._match_adapters(site, modules)
        by_name = {site.name: site for site in sites}
        self._has_head = any(is_head(f"{name}.weight") for name in by_name)
        for live in lives:
            owner = by_name.get(live.name.rpartition(".")[0])
            if keys := [key for key in map(self._key, live.names) if key in folder.others]:
                self._match_whole(live, keys, owner)
            elif owner is not None and owner.parts:
                self._match_parts(live, owner)
        left = {*modules, *folder.others} - self._placed
        return sorted(n for n in left if not (is_computed(n) or self._is_other_form(n, left)))

    def _stored_name(self, layer: str) -> str:
        names = map(self._prefixed, _spellings(layer))
        return next((self._known[name] for name in names if name in self._known), "?")

    def _key(self, tensor: str) -> str:
        owner, _, leaf = tensor.rpartition(".")
        return within(self._stored_name(owner), trained.STATISTICS.get(leaf, leaf))

    def _is_other_form(self, name: str, left: set[str]) -> bool:
        """`save` may write a fused layer both whole and by parts, and one of the two is enough."""
        ending = "" if name in self._folder.others else ".weight"
        if any(name + ending in huggingface.parts_of(whole + ending) for whole in self._placed):
            return True
        parts = {part.removesuffix(ending) for part in huggingface.parts_of(name + ending)}
        return bool(parts & self._placed) and not parts & left

    def _match_adapters(self, site: Site, modules: dict[str, Module]) -> None:
        places = [part for part in site.parts if self._stored_name(part.name) in modules] or [site]
        names = [self._stored_name(place.name) for place in places]
        found = [(p, modules[n]) for p, n in zip(places, names, strict=True) if n in modules]
        apart = {layer: self._stored_name(layer) for layer in per_expert.layers_of(site)}
        apart = {layer: name for layer, name in apart.items() if name in modules}
        if apart and not found:
            self._placed.update(apart.values())
            found = [(site, per_expert.stacked(site, {n: modules[apart[n]] for n in apart}))]
        for place, module in found:
            _require_fit(place, module)
            self._placed.add(module.name)
        for place, module in _joined(site, found):
            self._take(site, place, module)
        for adapter in site.adapters:
            if site.name_of(adapter.down) not in self._arrays:
                raise CheckpointError(
                    f"{site.name} has an adapter that {self._path} lacks, and the two would "
                    "add up. Load into a model without adapters."
                )

    def _take(self, site: Site, place: Site, module: Module) -> None:
        adapter = place.adapter(module.rank, module.scale, self._folder.dropout)
        if any(other.layer is place.layer and a.down == adapter.down for other, a in self._new):
            return  # under another of its names
        present = next((a for a in site.adapters if a.part == place.part), None)
        if present is None:
            attaching.require_room(place, adapter)
            self._new.append((place, adapter))
        elif present.rank == module.rank:
            self._present.append((place, dataclasses.replace(present, scale=module.scale)))
        else:
            raise CheckpointError(
                f"{place.name} has an adapter of rank {present.rank}, and that in {self._path} has "
                f"{module.rank}. Load into a model without adapters."
            )
        self._arrays[site.name_of(adapter.down)] = module.down
        self._arrays[site.name_of(adapter.up)] = module.up

    def _match_whole(self, live: LocalTensor, keys: list[str], site: Site | None) -> None:
        others = self._folder.others
        array, is_table = others[keys[0]], site is not None and site.is_embedding
        # A tied head needs no layer, and peft stores it all the same.
        heads = [n for n in others if is_table and is_head(n) and np.array_equal(others[n], array)]
        is_replaced = not self._folder.replaced.isdisjoint(keys)
        lacks_head = is_table and len(live.names) == 1 and not (heads or self._has_head)
        is_left_out = len(keys) < len(live.names) or (
            lacks_head and site is not None and attaching.is_also_the_head(self._model, site.layer)
        )
        differ = not all(np.array_equal(others[key], array) for key in keys[1:])
        if differ or (is_replaced and is_left_out):
            raise CheckpointError(
                f"{self._path} has its own {keys[0]}, which peft unties from the layers that share "
                "it. Build the model with a head of its own."
            )
        self._no_heads += [live] * (is_replaced and lacks_head)
        self._take_whole(live, self._as_in_paddle(live, keys[0], live.shard.layout.shape), keys)
        self._placed.update(heads)

    def _match_parts(self, live: LocalTensor, site: Site) -> None:
        """A fused weight or bias, of whose parts the folder may have only some."""
        leaf, shard = live.name.rpartition(".")[2], live.shard
        keys = [self._key(within(part.name, leaf)) for part in site.parts]
        if not (found := [key for key in keys if key in self._folder.others]):
            return
        whole = np.zeros(shard.layout.shape, np.result_type(self._folder.others[found[0]], "f4"))
        if found != keys:
            if live.encoding is not None:
                raise CheckpointError(
                    f"{self._path} has {found[0]}, which is only a part of the quantised "
                    f"{live.name}. Load the adapter before quantize, or name that layer in skip=."
                )
            own = np.concatenate([np.arange(*span) for span in shard.ranges])
            whole[..., own] = convert(live.peek(), live.dtype, whole.dtype.name)
        pieces = np.split(whole, np.cumsum(site.layout.parts)[:-1], -1)
        for key, piece in zip(keys, pieces, strict=True):
            if key in found:
                piece[...] = self._as_in_paddle(live, key, piece.shape)
        self._take_whole(live, whole, found)

    def _as_in_paddle(self, live: LocalTensor, key: str, shape: tuple[int, ...]) -> np.ndarray:
        stored = self._folder.others[key]
        is_upright = may_be_upright(key) and stored.shape == shape
        is_upright &= self._folder.are_upright or len(set(shape)) > 1
        array = stored.T if live.is_linear_weight and not is_upright else stored
        if array.shape != shape:
            raise CheckpointError(
                f"{key} in {self._path} has shape {list(stored.shape)}, which does not fit the "
                f"model's {list(shape)}. Build the model that was adapted."
            )
        return array

    def _take_whole(self, live: LocalTensor, array: np.ndarray, keys: list[str]) -> None:
        self._arrays[live.name] = array
        self._placed.update(keys)
        self._others.append(live)
        is_statistic = live.name.rpartition(".")[2] in trained.STATISTICS
        if not (self._folder.trainable.isdisjoint(keys) or is_statistic):
            self._trainable.append(live)

    def carry_out(self) -> None:
        counts = stages.on_every_stage("lora.load", lambda: [len(self._new), len(self._present)])
        if any(new for new, _ in counts) or not any(present for _, present in counts):
            attaching.add(self._model, self._new)
        trained.note_changes(self._model, [live.tensor for live in self._others])
        parameters = {id(p) for p in self._model.parameters() if encoding_of(p) is None}
        for live in self._trainable:
            live.tensor.stop_gradient = id(live.tensor) not in parameters
        for place, adapter in [*self._new, *self._present] if self._folder.freezes_up else ():
            getattr(place.layer, adapter.up).stop_gradient = True
        for live in self._no_heads:
            records.set_mark(live.tensor, records.NOT_A_HEAD, _REPLACED_TABLE)
        for place, adapter in self._present:
            others = adapters_of(place.layer)
            set_adapters(place.layer, [adapter if a.down == adapter.down else a for a in others])

        def describe() -> list[LocalTensor]:
            return [t for t in tensors_of(self._model) if self._arrays.keys() & t.names]

        loading.load(self._arrays, loading.LoadRequest(describe, transpose=False))


def _spellings(layer: str) -> list[str]:
    return [name.removesuffix(".") for name in spellings_of(f"{layer}.")]


def _require_fit(place: Site, module: Module) -> None:
    shape = module.shape
    if (module.is_embedding, shape) != (place.is_embedding, place.layout.shape):
        kind = "an embedding" if module.is_embedding else "a linear layer"
        raise CheckpointError(
            f"The adapter of {module.name} is for {kind} of {list(shape)}, but {place.name} has "
            f"{list(place.layout.shape)}. Build the model that was adapted."
        )


def _joined(site: Site, found: list[tuple[Site, Module]]) -> list[tuple[Site, Module]]:
    """Parts that share their first factor are one adapter, which `save` has taken apart."""
    modules = [module for place, module in found if place.part]
    has_parts = any(adapter.part for adapter in adapters_of(site.layer))
    if not modules or len(modules) < len(site.parts) or has_parts:
        return found
    first = modules[0]
    if any(m.scale != first.scale or not np.array_equal(m.down, first.down) for m in modules):
        return found
    return [(site, dataclasses.replace(first, up=np.concatenate([m.up for m in modules], 1)))]
