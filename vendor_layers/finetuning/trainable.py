"""The model that a recipe trains, on the current mesh."""

from __future__ import annotations

import dataclasses
import re
import warnings
import zlib

import numpy as np

from vendor_layers import lora, models
from vendor_layers.checkpoint.live import loading
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.live.model import LocalTensor, tensors_of
from vendor_layers.finetuning.job import Request
from vendor_layers.finetuning.recipe import Recipe
from vendor_layers.layers import conversion
from vendor_layers.lora.attaching import sites_of


def build(request: Request) -> models.CausalLM:
    recipe, execution = request.recipe, request.execution
    model = models.from_pretrained(
        request.model,
        recipe.quantize,
        sequence_parallel=execution.sequence_parallel,
        recompute=execution.recompute,
    )
    # The experts' balancing loss depends on how the rows are grouped into micro-batches.
    model.config = dataclasses.replace(model.config, router_aux_loss_coef=0.0)
    if not recipe.full:
        _attach(model, recipe)
        _draw_factors(model, recipe.seed)
    model.train()
    return model


def trained_tensors(model: models.CausalLM) -> list[LocalTensor]:
    return [local for local in tensors_of(model) if not local.tensor.stop_gradient]


def _attach(model: models.CausalLM, recipe: Recipe) -> None:
    """A name that matches nothing is refused, where peft and `lora.attach` let it pass."""
    targets: str | list[str] = recipe.lora_targets
    if re.fullmatch(r"[\w., ]*", recipe.lora_targets):
        targets = recipe.lora_targets.replace(",", " ").split()
        own = [name for site in sites_of(model) for name in site.names]
        stages = Coordinator().together("the search for LoRA's targets", lambda: own)
        names = sorted({name for stage in stages for name in stage})
        for target in targets:
            if not any(f".{name}".endswith(f".{target}") for name in names):
                raise conversion.no_match("--lora-targets", target, names)

    def attach() -> None:
        alpha = recipe.lora_alpha or 2 * recipe.lora_r
        lora.attach(model, targets, recipe.lora_r, alpha, dropout=recipe.lora_dropout)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*targets")  # that another pipeline stage has
        Coordinator().together("lora.attach", attach)  # one stage alone may refuse


def _draw_factors(model: models.CausalLM, seed: int) -> None:
    """From peft's distributions, but seeded by name, so that every mesh and device starts alike."""
    values = {}
    shapes = {local.name: local.shard.layout.shape for local in trained_tensors(model)}
    for site in sites_of(model):
        for adapter in site.adapters:
            name = site.name_of(adapter.up if site.is_embedding else adapter.down)
            draws, shape = np.random.default_rng([seed, zlib.crc32(name.encode())]), shapes[name]
            if site.is_embedding:
                values[name] = draws.standard_normal(shape, np.float32)
            else:
                values[name] = (draws.uniform(-1, 1, shape) * shape[-2] ** -0.5).astype(np.float32)

    def describe() -> list[LocalTensor]:
        return [local for local in trained_tensors(model) if local.name in values]

    loading.load(values, loading.LoadRequest(describe, transpose=False))
