"""Keeps `from_pretrained` from leaving at their random start the weights that a folder holds."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from vendor_layers.errors import CheckpointError
from vendor_layers.integrations.common import Function
from vendor_layers.patching.wrappers import around


def _gated_blocks(config: Any) -> Iterator[tuple[str, str, str]]:
    """Each block's path, and its names for the gate and for the other projection."""
    for index in range(config.num_hidden_layers):
        if config.model_type == "qwen":
            yield f"h.{index}.mlp", "w2", "w1"
            continue
        for name in ("shared_expert", *(f"experts.{n}" for n in range(config.num_experts))):
            yield f"layers.{index}.mlp.{name}", "gate_proj", "up_proj"


@around
def fusing_table_wrapper(
    original: Function, cls: type, config: Any, is_fuse: bool = False
) -> dict[tuple[str, ...], Function]:
    """Qwen has no rule for `fuse_attention_ffn`, and Qwen2-MoE has none for its experts."""
    actions = original(cls, config, is_fuse)
    if bool(config.fuse_attention_ffn) == is_fuse:
        conversion = importlib.import_module("paddlenlp.transformers.conversion_utils")
        action = conversion.split_or_fuse_func(is_fuse)
        for block, *parts in _gated_blocks(config):
            names = tuple(f"{block}.{part}.weight" for part in (*parts, "gate_up_fused_proj"))
            actions[names] = action if is_fuse else partial(action, split_nums=2)
    return actions


def _block_of(name: str) -> str | None:
    """The numbered layer's sublayer that a weight is in, such as `layers.0.mlp`."""
    path = name.split(".")[:-2]
    return ".".join(path) if any(part.isdigit() for part in path) else None


@around
def renamed_weights_wrapper(load: Function, *args: Any, **kwargs: Any) -> Any:
    """Wraps `_load_pretrained_model`. A new head may start afresh, but not a part of a block."""
    loaded = load(*args, **kwargs)
    _, missing, unused, *_ = loaded
    unused_by_block = {_block_of(name): name for name in sorted(unused)}
    for name in sorted(missing):
        if (block := _block_of(name)) and block in unused_by_block:
            raise CheckpointError(
                f"The checkpoint has no {name}, which would keep its random start, and its "
                f"{unused_by_block[block]} would go unused. Load it with the fuse_attention_qkv, "
                "fuse_attention_ffn and other options that it was saved with."
            )
    return loaded


@around
def missing_adapter_wrapper(
    load: Function, cls: type, model: Any, lora_path: str, **kwargs: Any
) -> Any:
    """Wraps `LoRAModel.from_pretrained`, which only logs that it starts a new adapter."""
    if not any(Path(lora_path).glob("*.pdparams")) and not any(
        Path(lora_path).glob("*.index.json")
    ):
        raise CheckpointError(
            f"{lora_path} has no adapter's weights, so the adapter would start afresh. Give the "
            "folder that save_pretrained wrote, or start one with LoRAModel(model, config)."
        )
    return load(cls, model, lora_path, **kwargs)
