"""Refuses the splits that PaddleNLP and PaddleFormers would get wrong."""

from __future__ import annotations

import functools
from typing import Any

from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.integrations.common import Function
from vendor_layers.integrations.lora import keep_vendor_layer
from vendor_layers.mesh.axes import TENSOR, current_mesh
from vendor_layers.mesh.records import record_of
from vendor_layers.parallel.tensor.functional import is_even
from vendor_layers.patching.wrappers import around


def _require_even(name: str, layer: Any, assumer: str) -> None:
    weight = getattr(layer, "weight", None)
    splits = record_of(weight).real_splits if isinstance(weight, Tensor) else []
    if splits and ((shard := splits[0].shard).has_replicas or not is_even(shard)):
        total = sum(shard.layout.parts)
        raise UsageError(
            f"{name} has uneven or replicated shards: its {total} features are split as "
            f"{list(shard.sizes)}. {assumer} assumes even shards. Choose a tensor degree that "
            "divides the layer's size."
        )


def require_sound_splits(model: Any) -> None:
    for name, layer in model.named_sublayers():
        _require_even(name, layer, "Loading and saving a pretrained model")
        # Llama then keeps whole key and value weights on each rank, and never sums their gradients.
        if getattr(layer, "kv_indices", None) is not None:
            raise UsageError(
                f"{name} has {layer.num_key_value_heads} key-value head(s), an uneven split among "
                f"{layer.config.tensor_parallel_degree} ranks, and PaddleNLP's gradients would be "
                "wrong. Choose a tensor degree that divides num_key_value_heads."
            )


@around
def model_wrapper(init_weights: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `PretrainedModel.init_weights`, which runs at the end of a model's constructor."""
    require_sound_splits(self)
    return init_weights(self, *args, **kwargs)


@around
def lora_wrapper(
    replace_module: Function, self: Any, model: Any, module_name: str, *args: Any, **kwargs: Any
) -> Any:
    """LoRA rebuilds a layer on fleet's group, from its local shape times the degree."""
    layer = functools.reduce(getattr, module_name.split("."), model)
    _require_even(module_name, layer, "LoRA")
    if getattr(layer, "is_mp", False):
        if layer.model_parallel_group.ranks != current_mesh().group(TENSOR).ranks:
            raise UsageError(
                f"{module_name} has a group of its own, and LoRA would move it to fleet's "
                "tensor group. Build it without mp_group, or leave it out of target_modules."
            )
        fused = len(getattr(layer, "output_sizes_per_partition", ())) > 1
        if fused and layer.gather_output:
            raise UsageError(
                f"{module_name} has fused parts, which LoRA would gather in the wrong order. "
                "Pass gather_output=False, or use a layer for each part."
            )
    result = replace_module(self, model, module_name, *args, **kwargs)
    keep_vendor_layer(layer, functools.reduce(getattr, module_name.split("."), model))
    return result
