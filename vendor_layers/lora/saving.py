"""`lora.save`: from a model's shards to peft's whole factors, and whatever else was trained."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from paddle import nn

from vendor_layers.checkpoint.formats import peft_format
from vendor_layers.checkpoint.formats.files import as_path
from vendor_layers.checkpoint.formats.huggingface import experts
from vendor_layers.checkpoint.formats.huggingface import folder as huggingface
from vendor_layers.checkpoint.formats.naming import Rename, is_head, renamed
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.formats.peft_format import Module
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import some
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.live.joining import temporary_checkpoint
from vendor_layers.checkpoint.live.model import LocalTensor, tensors_of
from vendor_layers.core.layout import Layout
from vendor_layers.errors import UsageError
from vendor_layers.layers import conversion
from vendor_layers.lora import attaching, trained
from vendor_layers.lora.attaching import Site, within
from vendor_layers.lora.base_model import BaseModel
from vendor_layers.mesh.records import record_of
from vendor_layers.paddle_internals.parameters import parameter_table
from vendor_layers.parallel.tensor.adapters import EMBEDDINGS
from vendor_layers.parallel.tensor.quantized_weight import encoding_of

_Entry = dict[str, Any]  # it travels between the ranks as JSON


def save(
    path: str | os.PathLike[str],
    model: nn.Layer,
    *,
    base_model: str | None = None,
    task_type: str | None = None,
    rename: Rename = None,
    keep_fused: bool | None = None,
) -> None:
    """Write the adapters and all else that was trained to the folder `path`, whole, for peft.

    Every rank must call this.

    Args:
        base_model: For peft's `base_model_name_or_path`. If it is a folder, or a name in Hugging
            Face's cache, its files say whether a `qkv_proj` or `gate_up_proj` is written under that
            name, as Phi-3 has it, or under those of its parts, as Llama has them.
        task_type: For peft's `task_type`.
        rename: From the model's layer names to those in transformers, as for `checkpoint.load`.
        keep_fused: Says the same without those files. With neither, both forms are written, and
            peft takes the one that its model has.
    """
    job, base_name = Coordinator(), None if base_model is None else os.fspath(base_model)
    survey: dict[str, Any] = {}

    def describe() -> list[LocalTensor]:
        if any((as_path(path) / name).exists() for name in (huggingface.SINGLE, huggingface.INDEX)):
            raise UsageError(
                f"{path} holds a model, to which transformers would add the adapter, even if it is "
                "merged already. Give the adapter a folder of its own."
            )
        tensors, factors = tensors_of(model), set(map(id, attaching.factors_in(model)))
        others = _others(model, [live for live in tensors if id(live.tensor) not in factors])
        survey.update(_survey(model, others))
        kept = factors | {id(live.tensor) for live in others}
        kept |= {id(live.encoding.scales) for live in others if live.encoding}
        return [live for live in tensors if id(live.tensor) in kept]

    def write(source: Path, reports: list[dict[str, Any]]) -> None:
        base = BaseModel(base_name, keep_fused)
        folder = _AdapterWriter(Reader(manifest.read(source)), reports, base, rename)
        folder.write(as_path(path), {"base_model_name_or_path": base_name, "task_type": task_type})

    with temporary_checkpoint("lora.save", path, describe) as source:
        reports = job.together("the survey of lora.save", lambda: survey)
        job.on_first_rank("the end of lora.save", lambda: write(source, reports))


def _others(model: nn.Layer, tensors: list[LocalTensor]) -> list[LocalTensor]:
    """The changed ones. A weight takes its bias along, since peft replaces whole layers."""
    changed = trained.changed_ids(model)
    for _, layer in conversion.named_layers(model):
        own = parameter_table(layer)
        if own.get("bias") is not None and id(own.get("weight")) in changed:
            changed.add(id(own["bias"]))
    return [live for live in tensors if id(live.tensor) in changed]


def _survey(model: nn.Layer, others: list[LocalTensor]) -> dict[str, Any]:
    sites, layers = attaching.sites_of(model), dict(conversion.named_layers(model))
    saved = {id(live.tensor) for live in others}
    tensors = {}
    for live in others:
        for name in live.names:
            layer = layers.get(name.rpartition(".")[0], model)
            is_shared = len(live.names) > 1 or record_of(live.tensor).tie is not None
            tensors[name] = {
                "is_linear": live.is_linear_weight,
                "is_table": isinstance(layer, EMBEDDINGS),
                "is_tied": is_shared or attaching.is_also_the_head(model, layer),
                "fills_layer": layer is not model and _is_replaceable(layer, saved),
            }
    return {
        "adapted": {site.name: _adapters(site) for site in sites if site.adapters},
        "fused": {site.name: _parts(site) for site in sites if site.parts},
        "tensors": tensors,
        "layers": [*layers, *(name for site in sites for name in site.names)],
    }


def _is_replaceable(layer: nn.Layer, saved: set[int]) -> bool:
    """peft needs every tensor of a layer that it replaces, and PyTorch's has other buffers."""
    own = {leaf: p for leaf, p in parameter_table(layer).items() if p is not None}
    is_plain = own.keys() == layer.state_dict(use_hook=False).keys() - trained.STATISTICS.keys()
    return is_plain and all(id(p) in saved and encoding_of(p) is None for p in own.values())


def _adapters(site: Site) -> list[_Entry]:
    return [
        dataclasses.asdict(adapter)
        | {"factors": [site.name_of(adapter.down), site.name_of(adapter.up)]}
        | {"is_embedding": site.is_embedding}
        for adapter in site.adapters
    ]


def _parts(site: Site) -> list[tuple[str, int, int]]:
    """The name of each, and its output features."""
    spans = itertools.pairwise([0, *itertools.accumulate(site.layout.parts)])
    return [(part.name, *span) for part, span in zip(site.parts, spans, strict=True)]


class _AdapterWriter:
    """All stages' adapters and trained tensors, under transformers' names and in its forms."""

    def __init__(
        self, reader: Reader, reports: list[dict[str, Any]], base: BaseModel, rename: Rename
    ) -> None:
        self._reader, self._base = reader, base
        self._adapted, self._fused, self._tensors = (
            {name: entry for report in reports for name, entry in report[key].items()}
            for key in ("adapted", "fused", "tensors")
        )
        if not self._adapted:
            raise UsageError("The model has no adapter to save. Call lora.attach first.")
        written = {*self._adapted, *(name.rpartition(".")[0] for name in self._tensors)}
        written |= {part for name in written for part, *_ in self._fused.get(name, ())}
        layers = {name for report in reports for name in report["layers"]}
        self._names = {name: name for name in layers}
        self._names |= {name: new for new, name in renamed(sorted(written), rename).items()}
        self._doubts: list[str] = []
        self._has_upright = False

    def write(self, path: Path, settings: dict[str, Any]) -> None:
        modules = [module for name in self._adapted for module in self._modules(name)]
        adapted = {module.name for module in modules}
        others, replaced = self._whole_tensors(adapted)
        in_place = [name for name in others if name.rpartition(".")[0] not in replaced]
        stacks, layers = {m.name for m in modules if m.is_stack}, set(self._names.values())
        adapters = [adapter for found in self._adapted.values() for adapter in found]
        # peft adapts experts and routers as parameters, and refuses to load them with a dropout.
        has_parameters = any(adapter["stack"] or adapter["is_transposed"] for adapter in adapters)
        if stacks:
            settings["target_parameters"] = _stack_targets(stacks, layers)
        settings |= {
            "target_modules": _targets(adapted - stacks, layers - (adapted - stacks)),
            "lora_dropout": 0.0 if has_parameters else max(a["dropout"] for a in adapters),
            "modules_to_save": sorted(replaced) or None,
            "bias": "all" if any(name.endswith(".bias") for name in in_place) else "none",
            "fan_in_fan_out": self._has_upright,
        }
        peft_format.write(path, modules, others, settings)
        owners = {*adapted, *(name.rpartition(".")[0] for name in others)}
        if apart := sorted(filter(self._base.has_only_fused, owners)):
            self._doubts.append(
                f"The base model has {some(apart)} as parts of a fused layer. Build that layer "
                "fused, with output_sizes."
            )
        if self._doubts:
            raise UsageError(
                f"{path} is written whole, and lora.load reads it, but peft may not get the "
                f"trained model from it. {self._doubts[0]}"
            )

    def _array(self, name: str) -> np.ndarray:
        contents = self._reader.contents
        stored = contents.tensors["model"][contents.aliases.get(name, name)]
        return peft_format.array_of(self._reader, stored)

    def _forms(self, layer: str) -> tuple[bool, list[tuple[str, int, int]]]:
        """Whether a layer is written under its own name, and the parts that are written."""
        parts = [(self._names[part], *span) for part, *span in self._fused.get(layer, ())]
        if not parts:
            return True, []
        is_whole, is_apart = self._base.forms(self._names[layer], [part for part, *_ in parts])
        return is_whole, parts * is_apart

    def _modules(self, layer: str) -> Iterator[Module]:
        adapters, (is_whole, parts) = self._adapted[layer], self._forms(layer)
        found = []
        for adapter in adapters:
            down, up = map(self._array, adapter["factors"])
            name = self._names[layer]
            found.append(Module(name, adapter["is_embedding"], down, up, adapter["scale"]))
        if not adapters[0]["part"]:
            yield from found * is_whole
            for part, start, stop in parts:
                yield dataclasses.replace(found[0], name=part, up=found[0].up[:, start:stop])
            return
        for adapter, module in zip(adapters, found, strict=True) if parts else ():
            yield dataclasses.replace(module, name=parts[adapter["index"]][0])
        if is_whole:
            yield _side_by_side(found, [a["start"] for a in adapters], self._fused[layer][-1][2])

    def _whole_tensors(self, adapted: set[str]) -> tuple[dict[str, np.ndarray], set[str]]:
        """By their keys, and the layers for `modules_to_save`.

        peft gives such a layer a copy of its own, which would undo a tie. It loads any other key
        into the base model's tensor.
        """
        arrays, replaced = {}, set()
        layers = set(self._names.values())
        has_head = any(is_head(f"{layer}.weight") for layer in layers)
        for name, entry in self._tensors.items():
            owner, _, leaf = name.rpartition(".")
            whole, (is_whole, parts) = self._array(name), self._forms(owner)
            pieces = {self._names[owner]: whole} if is_whole else {}
            pieces |= {part: whole[..., start:stop] for part, start, stop in parts}
            for layer, array in pieces.items():
                key = within(layer, trained.STATISTICS.get(leaf, leaf))
                array = self._as_in_torch(key, array, entry["is_linear"])
                arrays[f"{layer}.base_layer.{leaf}" if layer in adapted else key] = array
                is_own = not entry["is_tied"] and (has_head or not entry["is_table"])
                is_unique = not any(other.endswith(f".{layer}") for other in layers)
                if entry["fills_layer"] and is_own and is_unique and layer not in adapted:
                    replaced.add(layer)
        return arrays, replaced

    def _as_in_torch(self, name: str, array: np.ndarray, is_linear: bool) -> np.ndarray:
        if experts.is_stack(name, Layout(array.shape)):
            self._doubts.append(f"It has no form for the experts in {name}. Use checkpoint.export.")
        if not is_linear:
            return array
        is_upright = self._base.is_upright(name, array.shape)
        if is_upright is None and len(set(array.shape)) == 1:  # else a wrong guess does not load
            self._doubts.append(
                f"{name} lies as [in, out] in GPT-2, and the other way round in other models. "
                "Give the base model's folder as base_model."
            )
        self._has_upright |= is_upright is not False
        return array.T if is_upright is False else array


def _side_by_side(modules: list[Module], starts: list[int], width: int) -> Module:
    """The adapters of a fused layer's parts as one, whose rank is the sum of theirs."""
    ups = [
        np.pad(module.up * module.scale, ((0, 0), (start, width - start - module.up.shape[1])))
        for module, start in zip(modules, starts, strict=True)
    ]
    down = np.concatenate([module.down for module in modules], 1)
    return dataclasses.replace(modules[0], down=down, up=np.concatenate(ups), scale=1.0)


def _stack_targets(stacks: set[str], layers: set[str]) -> list[str]:
    endings = {name: ".".join(name.split(".")[-2:]) for name in layers}
    taken = {endings[name] for name in layers - stacks}
    return sorted({name if endings[name] in taken else endings[name] for name in stacks})


def _targets(adapted: set[str], others: set[str]) -> list[str]:
    """Serving stacks expect endings such as `q_proj`, so use those where they say no more."""
    taken = {name.rpartition(".")[2] for name in others}
    endings = {name: name.rpartition(".")[2] for name in adapted}
    return sorted({n if end in taken or end.isdigit() else end for n, end in endings.items()})
