"""Applies `families.FAMILIES` as PaddleFormers builds a model, so that any degree is one model."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.integrations import vocabulary
from vendor_layers.integrations.common import Function
from vendor_layers.integrations.construction import declare_columns
from vendor_layers.integrations.formers import flex
from vendor_layers.integrations.formers.families import family_of, fused_parts
from vendor_layers.integrations.formers.operations import use_rotary_tables
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import declare_shard, even_shard, mark_partial, record_of
from vendor_layers.patching.wrappers import around


@around
def embedding_wrapper(create: Function, cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Embedding.create`, which drops `padding_idx` when it splits the table."""
    embedding = create(cls, config, *args, **kwargs)
    if (padding := kwargs.get("padding_idx")) is not None and not isinstance(
        embedding, nn.Embedding
    ):
        padding += embedding.origin_num_embeddings * (padding < 0)
        embedding.register_forward_post_hook(functools.partial(vocabulary.without_padding, padding))
    return embedding


def _scaled(factor: float, layer: Any, inputs: Any, out: Tensor) -> Tensor:
    return out * paddle.full([], factor, layer.weight.dtype)


def padded_embedding(config: Any) -> Any:
    """The embedding of a family that zeroes its padding. Gemma3's own class cannot be split."""
    embeddings = importlib.import_module("paddleformers.nn.embedding").Embedding
    embedding = embeddings.create(config, padding_idx=config.pad_token_id)
    if config.model_type == "gemma3_text":
        embedding.register_forward_post_hook(functools.partial(_scaled, config.hidden_size**0.5))
    return embedding


@around
def gemma_model_wrapper(init: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """Gemma3 splits its head and not its embedding, and then ties the two."""
    init(self, config, *args, **kwargs)
    if config.tensor_model_parallel_size > 1:
        self.embed_tokens = padded_embedding(config)
        _watch_length(self.embed_tokens, config)


@around
def gemma_layer_wrapper(init: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """Its norms see a rank's heads or a rank's tokens, and it sums only some of their gradients."""
    init(self, config, *args, **kwargs)
    if config.tensor_model_parallel_size <= 1:
        return
    for name, norm in self.named_sublayers():
        if name.endswith("layernorm") and config.sequence_parallel:
            mark_partial(norm.weight)
        elif name.endswith("_norm") and not config.sequence_parallel:
            norm.sees_own_heads = True


@around
def sinks_wrapper(init: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """GptOss has a sink for each of a rank's heads, and does not mark them as split."""
    init(self, config, *args, **kwargs)
    if config.tensor_model_parallel_size > 1:
        peers = ParallelGroup()
        declare_shard(self.sinks, even_shard(self.sinks, 0, 1, peers), peers.group)
        flex.describe_as_blocks(self)


@around
def optional_mark_wrapper(mark: Function, parameter: Tensor | None) -> None:
    """With `use_bias`, Ernie4_5 marks a bias that its MLP does not have."""
    if parameter is not None:
        mark(parameter)


@around
def experts_wrapper(forward: Function, *args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError(
        "PaddleFormers' Ernie4_5_Moe routes its tokens with kernels that Paddle does not have for "
        "the CPU. Run it on a GPU."
    )


def _require_length(config: Any, embedding: Any, inputs: tuple[Tensor, ...]) -> None:
    length = inputs[0].shape[-1] - config.get("num_nextn_predict_layers", 0)
    wanted = config.get("max_sequence_length", None)
    if paddle.in_dynamic_mode() and config.sequence_parallel and length != wanted:
        raise UsageError(
            f"Under sequence parallel PaddleFormers' {config.model_type} cuts a batch into "
            f"sequences of max_sequence_length={wanted}, but these have {length} tokens. Pad "
            "them to that length, or build the model with theirs."
        )


def _watch_length(embedding: Any, config: Any) -> None:
    if config.sequence_parallel and not hasattr(embedding, "length_check"):
        check = functools.partial(_require_length, config)
        embedding.length_check = embedding.register_forward_pre_hook(check)


@around
def model_wrapper(init_weights: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `PretrainedModel.init_weights`, which runs at the end of a model's constructor."""
    result = init_weights(self, *args, **kwargs)
    config = self.config
    if family_of(config) is None or not paddle.in_dynamic_mode():
        return result
    if config.get("final_logit_softcapping", None) and config.use_fused_head_and_loss_fn:
        raise UnsupportedError(
            "PaddleFormers' fused head and loss cannot apply final_logit_softcapping. Set "
            "use_fused_head_and_loss_fn=False."
        )
    for name, layer in self.named_sublayers():
        if name.endswith("embed_tokens"):
            _watch_length(layer, config)
        elif getattr(layer, "fuse_swiglu", False):  # it would replace any other activation
            activation = config.get("hidden_activation", None) or layer.act_type
            layer.fuse_swiglu = activation in ("silu", "swish")
        elif (parts := fused_parts(config, name)) and not record_of(layer.weight).declared_by_user:
            for parameter in layer.parameters():
                declare_columns(parameter, parts)
            flex.describe_as_blocks(layer)
    return result


def decoder_wrapper(forward: Function) -> Function:
    """Wraps the `forward` of a base model. Most count positions from 0, even after a cache."""
    signature = inspect.signature(forward)

    def positioned(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        use_rotary_tables(model.config)
        bound = signature.bind(model, *args, **kwargs)
        call = bound.arguments
        if call.get("position_ids") is None and call.get("past_key_values") is not None:
            tokens = call["inputs_embeds"] if call.get("input_ids") is None else call["input_ids"]
            start, (batch, length) = call["past_key_values"].get_seq_length(), tokens.shape[:2]
            call["position_ids"] = paddle.arange(start, start + length).expand([batch, length])
        return original(*bound.args, **bound.kwargs)

    return around(positioned)(forward)


@around
def older_indices_wrapper(forward: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`DPOTrainer` passes on this older name too, and some families swallow it unread."""
    indices = kwargs.pop("attn_mask_start_row_indices", None)
    if indices is not None and kwargs.get("attn_mask_startend_row_indices") is None:
        kwargs["attn_mask_startend_row_indices"] = indices
    return forward(model, *args, **kwargs)
