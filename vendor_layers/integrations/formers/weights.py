"""How a model's and its adapters' weights are split and joined, in each format of checkpoint.

Unified checkpoints need a table of functions, which no family has. Flex checkpoints take
statements in Paddle's language "AOA". They hold a fused weight as the ranks' shards end to end,
so without a statement its parts are mixed up at any other degree.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import paddle

from vendor_layers.checkpoint.formats.safetensors import read_header
from vendor_layers.checkpoint.formats.stored import some
from vendor_layers.errors import CheckpointError, UnsupportedError
from vendor_layers.integrations.common import Function
from vendor_layers.integrations.formers.families import DecoderFamily, family_of, fused_parts
from vendor_layers.patching.wrappers import around

_ROWS: dict[str, Any] = {"is_column": False}
_BY_COLUMN = ("weight", "bias", "lora_B")
# The config of the model whose flex checkpoint is being read, if it comes without statements.
_loading: ContextVar[Any] = ContextVar("loading", default=None)


def _columns(config: Any, layer: str) -> dict[str, Any]:
    """The options of PaddleFormers' function that splits or joins a column-parallel layer."""
    how: dict[str, Any] = {"is_column": True}
    parts = fused_parts(config, layer)
    if len(parts) == 3:
        return how | {"is_naive_3fuse": True, "num_kv_groups": parts[0] // parts[1]}
    return how | {"is_naive_2fuse": len(parts) == 2}


def _splits(config: Any, family: DecoderFamily) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "embed_tokens.weight", _ROWS
    yield "lm_head.weight", _ROWS
    if config.get("lm_head_bias", False):
        yield "lm_head.bias", _ROWS
    for index in range(config.num_hidden_layers):
        for layer in family.columns:
            for leaf in ("weight", "bias")[: 1 + bool(family.has_bias(config, layer))]:
                yield f"layers.{index}.{layer}.{leaf}", _columns(config, layer)
        for layer in family.rows:
            yield f"layers.{index}.{layer}.weight", _ROWS
        if config.model_type == "gpt_oss":
            yield f"layers.{index}.self_attn.sinks", _ROWS


@around
def table_wrapper(original: Function, /, *args: Any, **kwargs: Any) -> dict[str, Function]:
    """Wraps `_get_tensor_parallel_mappings`: a class method, or a pipeline's bound copy of one."""

    def table(config: Any, is_split: bool = True) -> dict[str, Function]:
        if (family := family_of(config)) is None:
            raise UnsupportedError(
                f"PaddleFormers can split and join the weights of {config.model_type} only in a "
                "flex checkpoint. Set save_checkpoint_format and load_checkpoint_format to "
                '"flex_checkpoint".'
            )
        conversion = importlib.import_module("paddleformers.transformers.conversion_utils")
        degree, rank = config.tensor_model_parallel_size, config.tensor_parallel_rank
        action = conversion.split_or_merge_func(is_split, degree, rank)
        return {name: functools.partial(action, **how) for name, how in _splits(config, family)}

    return table(*(arg for arg in args if not isinstance(arg, type)), **kwargs)


def _regrouped(config: Any, name: str, before: int, after: int) -> list[str]:
    """Statements that take a fused tensor from one degree's order of pieces to another's."""
    layer, _, leaf = name.rpartition(".")
    parts = fused_parts(config, layer) if leaf in _BY_COLUMN else ()
    if len(parts) < 2 or before == after:
        return []
    # A statement cuts only into equal pieces.
    counts = [part // math.gcd(*parts) * math.lcm(before, after) for part in parts]

    def pieces(degree: int) -> str:
        return ", ".join(
            f"{name}.part{part}_{piece}"
            for rank in range(degree)
            for part, count in enumerate(counts)
            for piece in range(rank * count // degree, (rank + 1) * count // degree)
        )

    axis = f"axis={int(leaf != 'bias')}"
    return [f"{name} -> {pieces(before)}, {axis}", f"{pieces(after)} -> {name}, {axis}"]


def _degree(config: Any) -> int:
    return max(config.tensor_model_parallel_size, 1)


def _saved_degrees(folder: Path) -> dict[str, int]:
    """By the name of each weight that a checkpoint holds, or holds an optimizer's state of."""
    found: dict[str, int] = {}
    for file in folder.glob("*.safetensors"):
        found |= dict.fromkeys(read_header(file)[0], 1)
    for file in () if found else folder.glob("*.metadata"):
        for key, (shard, *_) in paddle.load(str(file)).state_dict_metadata.items():
            if "_pow_acc" not in key and shard.local_shape:
                name = re.sub(r"\.(w|moment\d)_0$", "", key)
                found[name] = shard.global_shape[-1] // shard.local_shape[-1]
    return found


def load_state_dict_wrapper(load: Function) -> Function:
    """Wraps Paddle's function, as `Trainer` and `LoRAModel` call it for a model of ours."""
    signature = inspect.signature(load)

    def regrouping(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if (config := _loading.get()) is None:
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs).arguments
        saved = sorted(_saved_degrees(Path(call["path"])).items())
        added = [s for name, n in saved for s in _regrouped(config, name, n, _degree(config))]
        if added:
            given = call.get("aoa_config") or {"aoa_statements": []}
            call["aoa_config"] = given | {"aoa_statements": [*given["aoa_statements"], *added]}
        return original(**call)

    return around(regrouping)(load)


@contextmanager
def _regrouping_for(config: Any) -> Iterator[None]:
    token = _loading.set(config if family_of(config) else None)
    try:
        yield
    finally:
        _loading.reset(token)


@around
def resume_wrapper(load: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Trainer._load_flex_checkpoint`, for a run that resumes at another tensor degree."""
    has_statements = trainer.args.aoa_config is not None or trainer.args.load_from_hf
    with _regrouping_for(None if has_statements else getattr(trainer.model, "config", None)):
        return load(trainer, *args, **kwargs)


@around
def adapter_loader_wrapper(load: Function, cls: type, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `LoRAModel.from_pretrained`."""
    with _regrouping_for(model.config):
        return load(cls, model, *args, **kwargs)


@around
def adapter_saver_wrapper(save: Function, saver: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the writer of safetensors files, which serves adapters too."""
    if kwargs.get("save_peft") and family_of(config := saver.model.config):
        held = saver.model.state_dict()
        stages = [[name for name, tensor in held.items() if not tensor.stop_gradient]]
        if paddle.distributed.get_world_size() > 1:  # every rank needs every stage's statements
            own = stages.pop()
            paddle.distributed.all_gather_object(stages, own)
        for name in sorted({name for stage in stages for name in stage}):
            saver.aoa_config["aoa_statements"] += _regrouped(config, name, _degree(config), 1)
    return save(saver, *args, **kwargs)


@around
def phi3_statements_wrapper(original: Function, /, *args: Any) -> dict[str, Any]:
    """On saving, Phi3's transposes its fused MLP first, and then sorts the wrong axis."""
    found, statements = original(*args), []
    for statement in found["aoa_statements"]:
        if match := re.fullmatch(r"(\S+)\^T -> (\S+), fused_ffn", statement):
            held, saved = match.groups()
            statements += [f"{held} -> {saved}, fused_ffn", f"{saved}^T -> {saved}"]
        else:
            statements.append(statement)
    return found | {"aoa_statements": statements}


@around
def gemma_statements_wrapper(original: Function, /, *args: Any) -> dict[str, Any]:
    """Gemma3's take the head for tied, and on saving unfuse the MLP of the first layer only."""
    config, found = args[-1], original(*args)
    statements = []
    for statement in found["aoa_statements"]:
        if ".layers.0." in statement or statement.startswith("layers.0."):
            layers = range(config.num_hidden_layers) if ".mlp." in statement else [0]
            statements += [statement.replace("layers.0.", f"layers.{n}.") for n in layers]
        elif config.tie_word_embeddings or "lm_head" not in statement:
            statements.append(statement)
    return found | {"aoa_statements": statements}


@around
def loader_wrapper(load: Function, cls: type, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Only the flex loader fuses weights. The other would let a fused layer start afresh."""
    result = load(cls, model, *args, **kwargs)
    _, missing, unused, _ = result
    afresh = sorted(name for name in missing if fused_parts(model.config, name.rpartition(".")[0]))
    if afresh and any(name.endswith(("q_proj.weight", "up_proj.weight")) for name in unused):
        raise CheckpointError(
            f"The checkpoint holds the parts of {some(afresh)} apart, and only PaddleFormers' flex "
            'loader fuses them. Pass load_checkpoint_format="flex_checkpoint".'
        )
    return result
