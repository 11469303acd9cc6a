"""Corrects the tables by which PaddleNLP splits weights as it loads, and merges them as it saves.

A weight that is missing from one fails to load, and is saved as the first rank's shard alone.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import paddle

from vendor_layers.integrations import vocabulary
from vendor_layers.integrations.common import Function, overridden
from vendor_layers.integrations.families import FAMILIES
from vendor_layers.patching.wrappers import around

Entry = tuple[str, dict[str, bool]]  # the end of a weight's name, and how to split it
_ROWS, _COLUMNS = {"is_column": False}, {"is_column": True}
_HALVES = _COLUMNS | {"is_naive_2fuse": True}
_BY_VOCABULARY = ("embed_tokens", "word_embeddings", "wte", "lm_head", "output_layer")
_DEEPSEEK = ("deepseek_v2", "deepseek_v3")


def _qwen2_moe(config: Any, layer: str) -> Iterator[Entry]:
    if config.fuse_attention_qkv:
        yield f"{layer}.self_attn.qkv_proj.weight", _COLUMNS
        yield f"{layer}.self_attn.qkv_proj.bias", _COLUMNS
    experts = [f"mlp.experts.{index}" for index in range(config.num_experts)]
    for mlp in [*experts, "mlp.shared_expert"] if experts else ["mlp"]:
        yield f"{layer}.{mlp}.down_proj.weight", _ROWS
        if config.fuse_attention_ffn:
            yield f"{layer}.{mlp}.gate_up_fused_proj.weight", _HALVES
        else:
            yield f"{layer}.{mlp}.gate_proj.weight", _COLUMNS
            yield f"{layer}.{mlp}.up_proj.weight", _COLUMNS


def _missing(config: Any) -> Iterator[Entry]:
    family = config.model_type
    if family == "gpt":
        yield "lm_head.weight", _ROWS
    elif family in _DEEPSEEK:  # its head is never tied, whatever the config says
        yield "lm_head.weight", _COLUMNS
    for index in range(config.num_hidden_layers + getattr(config, "num_nextn_predict_layers", 0)):
        if family == "qwen" and config.fuse_attention_ffn:
            yield f"qwen.h.{index}.mlp.gate_up_fused_proj.weight", _HALVES
        elif family == "chatglm_v2" and config.add_bias_linear:
            yield f"encoder.layers.{index}.mlp.dense_h_to_4h.bias", _HALVES
        elif family in _DEEPSEEK:
            yield f"layers.{index}.self_attn.kv_b_proj.weight", _COLUMNS
        elif family == "gemma":  # never fused, whatever the config says
            yield f"layers.{index}.mlp.gate_proj.weight", _COLUMNS
            yield f"layers.{index}.mlp.up_proj.weight", _COLUMNS
        elif family == "qwen2_moe":
            yield from _qwen2_moe(config, f"layers.{index}")


def _not_split(config: Any) -> Iterator[str]:
    """The layers that a table must not name."""
    yield "eh_proj"
    if vocabulary.stays_whole(config):
        yield from _BY_VOCABULARY
    # What is fused while it loads is split afterwards.
    if config.model_type == "qwen":
        yield from ("w1", "w2") * config.fuse_attention_ffn
    elif config.model_type == "qwen2_moe":
        yield from ("q_proj", "k_proj", "v_proj") * config.fuse_attention_qkv
        yield from ("gate_proj", "up_proj") * config.fuse_attention_ffn


def _split_any(split: Function, whole: Any) -> Any:
    """ChatGLM2's own functions take only tensors, and safetensors files give arrays."""
    if isinstance(whole, paddle.Tensor):
        return split(whole)
    return split(paddle.to_tensor(whole[:], place=paddle.CPUPlace())).numpy()


@around
def table_wrapper(
    original: Function, cls: type, config: Any, is_split: bool = True
) -> dict[str, Function]:
    degree = config.tensor_parallel_degree
    # DeepSeek's own table fails on a vocabulary that does not divide.
    with overridden(config, "vocab_size", config.vocab_size * degree):
        actions = original(cls, config, is_split)
    conversion = importlib.import_module("paddlenlp.transformers.conversion_utils")
    action = conversion.split_or_merge_func(is_split, degree, config.tensor_parallel_rank)
    actions |= {name: functools.partial(action, **how) for name, how in _missing(config)}
    if is_split and config.model_type == "chatglm_v2":
        fused = [name for name in actions if name.split(".")[-2] in FAMILIES["chatglm_v2"].columns]
        actions |= {name: functools.partial(_split_any, actions[name]) for name in fused}
    whole = set(_not_split(config))
    return {name: how for name, how in actions.items() if name.split(".")[-2] not in whole}
