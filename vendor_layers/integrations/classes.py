"""Keeps the libraries' registries and `isinstance` tests in step with our layer classes."""

from __future__ import annotations

import importlib
from typing import Any

from paddle import nn
from paddle.distributed.fleet.utils import sequence_parallel_utils

from vendor_layers.layers import layer_class

_SEQUENCE_LAYERS = ("ColumnSequenceParallelLinear", "RowSequenceParallelLinear")
_PADDLEFORMERS_KEYS = {
    "default": "Linear",
    "colwise": "ColumnParallelLinear",
    "rowwise": "RowParallelLinear",
    "sequence_colwise": "ColumnSequenceParallelLinear",
    "sequence_rowwise": "RowSequenceParallelLinear",
}


class _AnySequenceLayer:
    """`linear_utils` as LoRA sees it. It uses the two sequence classes only in `isinstance`."""

    def __init__(self, linear_utils: Any) -> None:
        self._linear_utils = linear_utils

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self)["_linear_utils"], name)
        if name in _SEQUENCE_LAYERS:
            return found, getattr(sequence_parallel_utils, name)
        return found


def lora_classes_wrapper(linear_utils: Any) -> Any:
    """So that LoRA accepts fleet's sequence layers as well as ours."""
    return _AnySequenceLayer(linear_utils)


def linear_registry_wrapper(stock: dict[str, type]) -> dict[str, type]:
    """PaddleFormers' table of linear classes, with ours registered wherever the user has none."""
    registry = importlib.import_module("paddleformers.nn.linear")
    # On a copy, so that undo has the original table to put back.
    scratch: Any = type("Linear", (registry.Linear,), {"_global_mapping": dict(stock)})
    for key, name in _PADDLEFORMERS_KEYS.items():
        if stock[key] is (nn.Linear if key == "default" else getattr(registry, name)):
            scratch.register(key, layer_class(name))
    return scratch._global_mapping
