"""Saving and loading the libraries' LoRA adapters at any tensor degree."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

from vendor_layers.core.layout import Layout
from vendor_layers.integrations.common import Function
from vendor_layers.mesh.records import record_of
from vendor_layers.patching.wrappers import around


def _on_host(tensor: Any) -> np.ndarray:
    """The libraries hand over tensors, arrays, or slices of a safetensors file."""
    return tensor.numpy() if isinstance(tensor, paddle.Tensor) else tensor[:]


def _split(parts: tuple[int, ...], degree: int, rank: int | None, whole: Any) -> Any:
    values = _on_host(whole)
    layout = Layout(values.shape, 1, parts)
    shards = [layout.take(values, degree, each) for each in range(degree)]
    return shards if rank is None else shards[rank]


def _merge(parts: tuple[int, ...], shards: Sequence[Any] | None) -> Any:
    if shards is None:  # only one rank receives them
        return None
    values = [_on_host(shard) for shard in shards]
    whole = Layout((len(values[0]), sum(parts)), 1, parts).merge(values)
    is_tensor = isinstance(shards[0], paddle.Tensor)
    return paddle.to_tensor(whole, place=paddle.CPUPlace()) if is_tensor else whole


def _fused_parts(model: Any) -> dict[str, tuple[int, ...]]:
    """By the last name of each fused layer, since a pipeline renames the rest of its path."""
    found = {}
    for name, layer in model.named_sublayers():
        is_adapted = hasattr(layer, "lora_B") and hasattr(layer, "weight")
        splits = record_of(layer.weight).splits if is_adapted else []
        if splits and (layout := splits[0].shard.layout).axis == 1 and len(layout.parts) > 1:
            found[name.rpartition(".")[2]] = layout.parts
    return found


@around
def split_table_wrapper(
    original: Function, self: Any, config: Any, is_split: bool = True
) -> dict[str, Function]:
    """`LoRAModel` would cut a fused layer's adapter in one piece, and not part by part."""
    actions, fused = original(self, config, is_split), _fused_parts(self.model)
    degree = getattr(config, "tensor_model_parallel_size", None) or config.tensor_parallel_degree
    for name in actions:
        *_, layer, leaf = name.split(".")
        if leaf == "lora_B" and layer in fused:
            split = partial(_split, fused[layer], degree, config.tensor_parallel_rank)
            actions[name] = split if is_split else partial(_merge, fused[layer])
    return actions


@around
def state_wrapper(set_state_dict: Function, self: Any, state_dict: dict[str, Any]) -> Any:
    """An adapter that was trained in one dtype loads into a model of another, as weights do."""
    held, state = self.model.state_dict(), dict(state_dict)
    for name in state.keys() & held.keys():
        value = paddle.to_tensor(state[name], place=paddle.CPUPlace())
        if value.dtype != held[name].dtype and value.is_floating_point():
            state[name] = value.astype(held[name].dtype)
    return set_state_dict(self, state)
