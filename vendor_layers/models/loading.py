"""From a published folder to a model on the mesh."""

from __future__ import annotations

from pathlib import Path

from vendor_layers import checkpoint, mpu
from vendor_layers.errors import UnsupportedError
from vendor_layers.models.causal_lm import CausalLM
from vendor_layers.models.registry import read_config
from vendor_layers.models.sampling import stored_settings
from vendor_layers.paddle_internals.lazy import fill_later, lazily
from vendor_layers.quantization import quantize
from vendor_layers.resolver import resolve


def load(folder: Path, kind: str | None, sequence_parallel: bool, recompute: bool) -> CausalLM:
    config, generation_config = read_config(folder), stored_settings(folder)
    if kind is not None and mpu.get_tp_y_world_size() > 1:
        raise UnsupportedError("The 2-D layers cannot be quantised. Leave out quantize, or tp_y.")
    with lazily():
        model = CausalLM(config, sequence_parallel=sequence_parallel, recompute=recompute)
    parameters = (model if kind is None else quantize(model, kind)).parameters()
    offered = resolve().backend.weight_memory(parameters)
    for parameter, memory in zip(parameters, offered, strict=True):
        if memory is not None:
            fill_later(parameter, memory)
    checkpoint.load(folder, model)
    model.folder, model.generation_config = folder, generation_config
    model.eval()
    return model
