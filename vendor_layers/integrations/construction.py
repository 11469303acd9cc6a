"""Applies `families.FAMILIES` as PaddleNLP builds a model: refusals first, then the records."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.integrations import guards, sequence, vocabulary
from vendor_layers.integrations.common import Function, fall_back
from vendor_layers.integrations.families import FIXED_LENGTH, IGNORED, ModelFamily, family_of
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import (
    declare_shard,
    has_partial_gradient,
    mark_partial,
    record_of,
)
from vendor_layers.patching.wrappers import around

_ONE_RANK = "Use tensor degree 1, and give the ranks different data."


def _is_eager_and_plain(model: Any) -> bool:
    """Auto-parallel's variants share a family's config, and none of its splits."""
    modules = (kind.__module__ for kind in type(model).__mro__)
    return paddle.in_dynamic_mode() and not any(
        module.endswith((".modeling_auto", ".modeling_network")) for module in modules
    )


def _require_splittable(config: Any, family: ModelFamily) -> None:
    name, degree = config.model_type, config.tensor_parallel_degree
    if degree <= 1:
        return
    for flaw in family.flaws:
        if flaw.applies(config):
            raise UnsupportedError(
                f"At tensor degree {degree}, PaddleNLP's {name} is not the model that it is at "
                f"degree 1: {flaw.cause}. {flaw.remedy}"
            )
    for key in family.heads:
        if (count := getattr(config, key)) and count % degree:
            raise UsageError(
                f"This {name} has {key}={count}, an uneven split among {degree} ranks. PaddleNLP "
                f"would fail or get wrong gradients. Choose a tensor degree that divides {key}."
            )


def declare_columns(parameter: Tensor, proportions: tuple[int, ...]) -> None:
    splits = record_of(parameter).real_splits
    group = splits[0].group if splits else None
    peers = ParallelGroup(group) if splits else ParallelGroup.alone()
    *leading, length = parameter.shape
    length *= peers.degree
    parts = tuple(length * share // sum(proportions) for share in proportions)
    layout = Layout((*leading, length), len(leading), parts)
    declare_shard(parameter, Shard(layout, peers.degree, peers.rank), group, (-1, len(parts)))


def _declare(model: Any, family: ModelFamily) -> None:
    for name, parameter in model.named_parameters():
        layer, leaf = ["", *name.split(".")][-2:]
        if record_of(parameter).declared_by_user:
            continue
        if layer in family.columns and leaf in ("weight", "bias"):
            declare_columns(parameter, family.columns[layer](model.config))
        elif leaf in family.whole:
            declare_shard(parameter, Shard(Layout(tuple(parameter.shape))), None)
        elif layer in family.partial and model.config.sequence_parallel:
            mark_partial(parameter)


def _finish(model: Any) -> None:
    if not _is_eager_and_plain(model):
        return
    family = family_of(model.config)
    if getattr(model.config, "sep_parallel_degree", 1) > 1 and family and not family.reshards:
        raise UnsupportedError(
            f"PaddleNLP's {model.config.model_type} ignores sep_parallel_degree, so each rank's "
            "tokens would see only each other. Use sequence_parallel with a tensor degree."
        )
    if getattr(model.config, "context_parallel_degree", 1) > 1 and family and not family.has_ring:
        raise UnsupportedError(
            f"PaddleNLP's {model.config.model_type} ignores context_parallel_degree in its "
            "positions and its loss. Use sequence_parallel with a tensor degree, or "
            "vendor_layers.models with context_parallel_size."
        )
    if family:
        _require_splittable(model.config, family)  # a pipeline's stage has no base model
        _declare(model, family)
    elif getattr(model.config, "tensor_parallel_degree", 1) > 1 and not any(
        record_of(parameter).real_splits for parameter in model.parameters()
    ):
        reason = f"PaddleNLP cannot split {model.config.model_type}, so every rank runs all of it"
        fall_back("tensor_parallel_degree", Refusal(reason, _ONE_RANK))


@around
def records_wrapper(init_weights: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `PretrainedModel.init_weights`, which runs at the end of a model's constructor."""
    result = init_weights(self, *args, **kwargs)
    _finish(self)
    return result


@around
def base_model_wrapper(init: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the constructor that builds a family's embedding and layers."""
    family = family_of(config)
    if family is None or config.tensor_parallel_degree <= 1:
        init(self, config, *args, **kwargs)
        return
    _require_splittable(config, family)
    if config.sequence_parallel and family.sequence == IGNORED:
        reason = f"PaddleNLP's {config.model_type} keeps every token on every rank"
        fall_back("sequence_parallel", Refusal(reason, "Set sequence_parallel=False."))
    with vocabulary.whole_unless_divisible(config):
        init(self, config, *args, **kwargs)
    if family.zeroes_padding:
        vocabulary.zero_padding(self.get_input_embeddings(), config)
    if config.sequence_parallel and family.sequence == FIXED_LENGTH:
        check = functools.partial(sequence.require_length, config)
        self.get_input_embeddings().register_forward_pre_hook(check)


@around
def own_initialisation_wrapper(init: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the constructors of the ChatGLMs, which never call `PretrainedModel.init_weights`."""
    init(self, *args, **kwargs)
    guards.require_sound_splits(self)
    _finish(self)


@around
def adapter_wrapper(
    replace_module: Function, self: Any, model: Any, module_name: str, *args: Any, **kwargs: Any
) -> Any:
    """LoRA's adapters take after the weight: its fused parts, or its partial gradient."""
    result = replace_module(self, model, module_name, *args, **kwargs)
    layer = functools.reduce(getattr, module_name.split("."), model)
    weight = getattr(layer, "weight", None)
    if not isinstance(weight, Tensor) or not paddle.in_dynamic_mode():
        return result
    record = record_of(weight)
    for name, adapter in layer.named_parameters(include_sublayers=False):
        if name.startswith("lora_") and has_partial_gradient(weight):
            mark_partial(adapter)
        elif name == "lora_B" and record.declared_by_user and record.splits:
            layout = record.splits[0].shard.layout
            if layout.axis == 1:
                declare_columns(adapter, layout.parts)
    return result


@around
def no_split_table_wrapper(
    original: Function, cls: type, config: Any, is_split: bool = True
) -> Any:
    """Wraps the table of splits that a family inherits if it has none. That raises no message."""
    raise UnsupportedError(
        f"PaddleNLP has no tensor-parallel form of {cls.__name__}, so it cannot split or merge "
        f"its weights. {_ONE_RANK}"
    )
