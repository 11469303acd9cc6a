"""Adapters that peft wrote for each expert's own layers, as transformers 4 has them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from vendor_layers.checkpoint.formats.huggingface import experts
from vendor_layers.checkpoint.formats.peft_format import Module
from vendor_layers.errors import CheckpointError
from vendor_layers.lora.attaching import Site


def layers_of(site: Site) -> dict[str, tuple[int, int, int]]:
    """Each name for a layer of a stack's experts: its expert, its first output and its last."""
    found = {}
    for way in experts.spellings(site.name, site.layout) if site.stack else ():
        for expert, parts in enumerate(way):
            width = site.layout.shape[2] // len(parts)
            for place, name in enumerate(parts):
                found[name.removesuffix(".weight")] = expert, place * width, (place + 1) * width
    return found


def stacked(site: Site, modules: Mapping[str, Module]) -> Module:
    """One adapter for the stack that equals them all. `modules` has the names of `layers_of`."""
    (count, features, outputs), places = site.layout.shape, layers_of(site)
    ranks = np.zeros(count, int)
    for name, module in modules.items():
        ranks[places[name][0]] += module.rank
    first = next(iter(modules.values()))
    down = np.zeros((count, features, ranks.max()), first.down.dtype)
    up, scale = np.zeros((count, ranks.max(), outputs), first.up.dtype), first.scale or 1.0
    used = np.zeros(count, int)
    for name, module in modules.items():
        expert, start, stop = places[name]
        if (shape := [len(module.down), module.up.shape[1]]) != [features, stop - start]:
            raise CheckpointError(
                f"The adapter of {module.name} is for a linear layer of {shape}, but that of "
                f"{site.name} has {[features, stop - start]}. Build the model that was adapted."
            )
        own = slice(used[expert], used[expert] + module.rank)
        down[expert, :, own] = module.down
        up[expert, own, start:stop] = module.up * (module.scale / scale)
        used[expert] = own.stop
    return Module(first.name, False, down, up, scale)
