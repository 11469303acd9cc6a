"""`lora.save` and `lora.load`: between a model's shards and peft's whole factors."""

from __future__ import annotations

import dataclasses
import os
import warnings
from typing import Any

import numpy as np
from paddle import nn

from vendor_layers.checkpoint.formats import manifest, plain
from vendor_layers.checkpoint.formats.files import as_path
from vendor_layers.checkpoint.formats.naming import Rename, renamed, with_base_prefix
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import some
from vendor_layers.checkpoint.live import loading
from vendor_layers.checkpoint.live.background import finish_earlier
from vendor_layers.checkpoint.live.job import Job
from vendor_layers.checkpoint.live.joining import temporary_checkpoint
from vendor_layers.checkpoint.live.model import Live, tensors_of
from vendor_layers.errors import CheckpointError, UsageError
from vendor_layers.layers import conversion
from vendor_layers.lora import attaching, peft_format
from vendor_layers.lora.attaching import Site
from vendor_layers.lora.peft_format import Module
from vendor_layers.parallel.tensor.adapters import Adapter, adapters_of, set_adapters
from vendor_layers.parallel.tensor.encoded import encoding_of


def save(
    path: str | os.PathLike[str],
    model: nn.Layer,
    *,
    base_model: str | None = None,
    task_type: str | None = None,
    rename: Rename = None,
    keep_fused: bool = False,
) -> None:
    """Write only the adapters, whole, to the folder `path`, for peft. Every rank must call this.

    Args:
        base_model, task_type: For peft's `base_model_name_or_path` and `task_type`.
        rename: From the model's layer names to those in transformers, as for `checkpoint.load`.
        keep_fused: Write an adapter of a whole `qkv_proj` or `gate_up_proj` under that name, as
            Phi-3 has it. By default each part gets its own, as Llama has them.
    """
    job = Job()

    def factors() -> list[Live]:
        if any((as_path(path) / name).exists() for name in (plain.SINGLE, plain.INDEX)):
            raise UsageError(
                f"{path} holds a model, to which transformers would add the adapter, even if it is "
                "merged already. Give the adapter a folder of its own."
            )
        own, tensors = set(map(id, attaching.factors_in(model))), tensors_of(model)
        if left := [t.name for t in tensors if not (id(t.tensor) in own or t.tensor.stop_gradient)]:
            message = f"{some(left)} can be trained too, but only checkpoint.save keeps them."
            warnings.warn(message, stacklevel=2)
        return [live for live in tensors if id(live.tensor) in own]

    def write(source: Any, reports: list[dict[str, Any]]) -> None:
        entries = {entry["name"]: entry for report in reports for entry in report["adapters"]}
        if not entries:
            raise UsageError("The model has no adapter to save. Call lora.attach first.")
        reader = Reader(manifest.read(source))
        names = renamed(entries, rename)
        modules = [_module(reader, new, entries[name]) for new, name in names.items()]
        layers = {name for report in reports for name in report["layers"]}
        settings = {
            "base_model_name_or_path": base_model,
            "task_type": task_type,
            "target_modules": _targets(set(names), layers - set(entries)),
            "lora_dropout": max(entry["dropout"] for entry in entries.values()),
        }
        peft_format.write(as_path(path), modules, settings)

    with temporary_checkpoint("lora.save", path, factors) as source:
        reports = job.together("the survey of lora.save", lambda: _survey(model, keep_fused))
        job.together("the end of lora.save", lambda: None if job.rank else write(source, reports))


def _survey(model: nn.Layer, keep_fused: bool) -> dict[str, Any]:
    sites, entries = attaching.sites_of(model), []
    for site in sites:
        for adapter in adapters_of(site.layer):
            if keep_fused and adapter.part:
                raise UsageError(
                    f"The parts of {site.name} have adapters of their own, so keep_fused cannot "
                    "write them as one. Attach with the fused layer's name as the target."
                )
            parts = [] if keep_fused else site.parts
            start = 0
            for place in [site.parts[adapter.index]] if adapter.part else parts or [site]:
                entries.append(
                    {
                        "name": place.name,
                        "is_embedding": site.is_embedding,
                        "factors": [_within(site, adapter.down), _within(site, adapter.up)],
                        "columns": [start, start := start + place.layout.shape[1]],
                        "scale": adapter.scale,
                        "dropout": adapter.dropout,
                    }
                )
    return {"adapters": entries, "layers": [s.name for site in sites for s in (site, *site.parts)]}


def _within(site: Site, leaf: str) -> str:
    return f"{site.name}.{leaf}".removeprefix(".")


def _module(reader: Reader, name: str, entry: dict[str, Any]) -> Module:
    tensors, aliases = reader.contents.tensors["model"], reader.contents.aliases
    down, up = (peft_format.array_of(reader, tensors[aliases.get(n, n)]) for n in entry["factors"])
    return Module(
        name, entry["is_embedding"], down, up[:, slice(*entry["columns"])], entry["scale"]
    )


def _targets(adapted: set[str], others: set[str]) -> list[str]:
    """Serving stacks expect endings such as `q_proj`, so use those where they say no more."""
    taken = {name.rpartition(".")[2] for name in others}
    endings = {name: name.rpartition(".")[2] for name in adapted}
    return sorted({n if end in taken or end.isdigit() else end for n, end in endings.items()})


def load(path: str | os.PathLike[str], model: nn.Layer, *, rename: Rename = None) -> nn.Layer:
    """Give `model` the adapters in a folder of peft's or of `save`. Every rank must call this.

    Adapters that it lacks are attached, as by `attach`. Those that it has are filled.

    Args:
        rename: From the folder's layer names to the model's, as for `checkpoint.load`.

    Returns:
        `model`.
    """
    finish_earlier()
    work = _Loading(path, model, rename)
    reports = Job().together("lora.load", work.match)
    if unplaced := set.intersection(*map(set, reports)):
        raise CheckpointError(
            f"The model has no place for {some(sorted(unplaced))} of {path}. Build the model that "
            "was adapted, or pass rename=."
        )
    work.carry_out()
    return model


class _Loading:
    def __init__(self, path: object, model: nn.Layer, rename: Rename) -> None:
        self._path, self._model, self._rename = path, model, rename
        self._new: list[tuple[Site, Adapter]] = []
        self._present: list[tuple[Site, Adapter]] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._replaced: list[Live] = []

    def match(self) -> list[str]:
        """It changes nothing. Returns the stored names that this rank has no place for."""
        conversion.require_changeable(self._model, "lora.load")
        self._folder = folder = peft_format.read(as_path(self._path))
        modules = {module.name: module for module in folder.modules}
        others = {name.rpartition(".")[0] for name in folder.others}
        known = renamed(sorted({*modules, *others}), self._rename)
        sites, lives = attaching.sites_of(self._model), tensors_of(self._model)
        owners = [name.rpartition(".")[0] for live in lives for name in live.names]
        prefixed = with_base_prefix(known, [*owners, *(p.name for s in sites for p in s.parts)])
        left = set(modules) | set(folder.others)

        def stored_name(name: str) -> str:
            return known.get(prefixed(name), "?")

        for site in sites:
            places = [place for place in (site, *site.parts) if stored_name(place.name) in modules]
            left -= {stored_name(place.name) for place in places}
            found = [(place, modules[stored_name(place.name)]) for place in places]
            for place, module in found:
                _require_fit(place, module)
            for place, module in _joined(site, found):
                self._take(site, place, module)
            for adapter in adapters_of(site.layer):
                if _within(site, adapter.down) not in self._arrays:
                    raise CheckpointError(
                        f"{site.name} has an adapter that {self._path} lacks, and the two would "
                        "add up. Load into a model without adapters."
                    )
        tied = {key for key, count in attaching.holders(self._model).items() if count > 1}
        tied |= {
            id(s.layer.weight) for s in sites if attaching.is_also_the_head(self._model, s.layer)
        }
        for live in lives:
            for owner, dot, leaf in (name.rpartition(".") for name in live.names):
                if (name := stored_name(owner) + dot + leaf) in folder.others:
                    if name in folder.replaced and id(live.tensor) in tied:
                        raise CheckpointError(
                            f"{self._path} has its own {name}, which peft unties from the layers "
                            "that share it. Build the model with a head of its own."
                        )
                    self._take_whole(live, name)
                    self._replaced += [live] * (name in folder.replaced)
                    left.discard(name)
        return sorted(left)

    def _take(self, site: Site, place: Site, module: Module) -> None:
        adapter = place.adapter(module.rank, module.scale, self._folder.dropout)
        if any((other.layer, other.part) == (place.layer, place.part) for other, _ in self._new):
            return  # under another of its names
        present = next((a for a in adapters_of(site.layer) if a.part == place.part), None)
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
        self._arrays[_within(site, adapter.down)] = module.down
        self._arrays[_within(site, adapter.up)] = module.up

    def _take_whole(self, live: Live, name: str) -> None:
        array, shape = self._folder.others[name], live.shard.layout.shape
        is_upright = self._folder.are_upright and array.shape == shape
        array = array.T if live.is_linear_weight and not is_upright else array
        if array.shape != shape:
            raise CheckpointError(
                f"{name} in {self._path} has shape {list(self._folder.others[name].shape)}, which "
                f"does not fit the model's {list(shape)}. Build the model that was adapted."
            )
        self._arrays[live.name] = array

    def carry_out(self) -> None:
        if self._new or not self._present:
            attaching.add(self._model, self._new)
        for live in self._replaced:  # as in peft, and so `save` says that it leaves them out
            live.tensor.stop_gradient = encoding_of(live.tensor) is not None
        for place, adapter in self._present:
            others = adapters_of(place.layer)
            set_adapters(place.layer, [adapter if a.part == place.part else a for a in others])

        def describe() -> list[Live]:
            return [
                t for t in tensors_of(self._model) if not self._arrays.keys().isdisjoint(t.names)
            ]

        loading.load(self._arrays, loading.Request(describe, transpose=False))


def _require_fit(place: Site, module: Module) -> None:
    shape = module.down.shape[0], module.up.shape[1]
    if (module.is_embedding, shape) != (place.is_embedding, place.layout.shape):
        kind = "an embedding" if module.is_embedding else "a linear layer"
        raise CheckpointError(
            f"The adapter of {module.name} is for {kind} of {list(shape)}, but {place.name} has "
            f"{list(place.layout.shape)}. Build the model that was adapted."
        )


def _joined(site: Site, found: list[tuple[Site, Module]]) -> list[tuple[Site, Module]]:
    """Parts that share their first factor are one adapter, which `save` has taken apart."""
    modules = [module for place, module in found if place.part]
    if (
        not modules
        or len(modules) < len(site.parts)
        or any(a.part for a in adapters_of(site.layer))
    ):
        return found
    first = modules[0]
    if any(m.scale != first.scale or not np.array_equal(m.down, first.down) for m in modules):
        return found
    return [(site, dataclasses.replace(first, up=np.concatenate([m.up for m in modules], 1)))]
