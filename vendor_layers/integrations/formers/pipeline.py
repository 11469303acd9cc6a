"""Makes the classes whose names end in `Pipe` the same models as those that do not.

They are put together from generic stages, which know nothing of a family's options.
"""

from __future__ import annotations

import importlib
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.integrations.common import Function
from vendor_layers.integrations.formers.construction import padded_embedding
from vendor_layers.integrations.formers.families import family_of
from vendor_layers.integrations.formers.operations import use_rotary_tables
from vendor_layers.patching.wrappers import around

_ROW_INDICES = ("attn_mask_startend_row_indices", "attn_mask_start_row_indices")


@around
def first_stage_wrapper(
    init: Function, self: Any, config: Any, embed_cls: Any = None, rotary_emb_cls: Any = None
) -> None:
    """The generic embedding has no `pad_token_id`, and the generic rotary no scaling."""
    if family := family_of(config):
        module, _, name = f"paddleformers.transformers.{family.rotary}".rpartition(".")
        rotary_emb_cls = rotary_emb_cls or getattr(importlib.import_module(module), name)
        is_stock = embed_cls is None or embed_cls.__module__.startswith("paddleformers.")
        embed_cls = padded_embedding if family.zeroes_padding and is_stock else embed_cls
    init(self, config, embed_cls, rotary_emb_cls)


@around
def first_stage_forward_wrapper(forward: Function, self: Any, args: Any) -> Any:
    """It would take a mask of the padding for the whole mask, so that tokens see the future."""
    if family_of(self.config) is None and self.config.model_type != "ernie4_5_moe":
        return forward(self, args)
    use_rotary_tables(self.config)
    mask = args[1] if isinstance(args, tuple) and len(args) > 1 else None
    is_row_indices = mask is not None and mask.dtype == paddle.int32 and mask.ndim > 2
    if mask is None or is_row_indices or self.config.get("num_nextn_predict_layers", 0):
        return forward(self, args)
    hidden, _, *rest = forward(self, (args[0], mask.astype("float32"), *args[2:]))
    models = importlib.import_module("paddleformers.transformers.model_utils")
    prepare = models.PretrainedModel._prepare_decoder_attention_mask  # noqa: SLF001
    return hidden, prepare(mask.astype("bool"), args[0].shape, 0, hidden.dtype), *rest


@around
def layer_class_wrapper(make: Function, decoder_layer: type) -> type:
    """Some configs' `pp_seg_method` looks for the family's own name of its layer."""
    made = make(decoder_layer)
    made.__name__ = f"{decoder_layer.__name__}Pipe"
    return made


def _for_each(change: Function, value: Any) -> Any:
    return [*map(change, value)] if isinstance(value, list) else change(value)


def _one_document(ids: Tensor) -> Tensor:
    batch, length = ids.shape
    return paddle.full([batch, 1, length, 1], length, "int32")


def _with_one_mask(batch: dict[str, Any]) -> dict[str, Any]:
    """The stages tell their inputs apart by order and dtype, and would take positions for a mask.

    A value is a tensor, or a list of them with one for each micro-batch.
    """
    given = [x for name in _ROW_INDICES if (x := batch.get(name)) is not None]
    mask = batch.get("attention_mask")
    rest = {k: v for k, v in batch.items() if k not in (*_ROW_INDICES, "attention_mask")}
    if given:
        return rest | {_ROW_INDICES[0]: _for_each(lambda x: x.astype("int32"), given[0])}
    if mask is not None:
        return rest | {"attention_mask": _for_each(lambda x: x.astype("float32"), mask)}
    if rest.get("position_ids") is not None and rest.get("input_ids") is not None:
        return rest | {_ROW_INDICES[0]: _for_each(_one_document, rest["input_ids"])}
    return rest


@around
def inputs_wrapper(prepare: Function, /, *args: Any) -> Any:
    """Wraps the functions that sort a batch, or a list of micro-batches, into stages."""
    *cls, inputs = args
    return prepare(*cls, _for_each(_with_one_mask, inputs))


@around
def head_wrapper(forward: Function, self: Any, args: Any) -> Any:
    logits = forward(self, args)
    cap = self.config.get("final_logit_softcapping", None) if family_of(self.config) else None
    return logits if cap is None else paddle.tanh(logits / cap) * cap


@around
def criterion_wrapper(forward: Function, self: Any, logits: Any, labels: Any, **kwargs: Any) -> Any:
    """It unpacks the loss mask, and then drops it."""
    family = family_of(self.config)
    if family and family.takes_loss_mask and isinstance(labels, tuple) and self.loss_type == "sft":
        return self.loss_foward_fn(self, logits, *labels, **kwargs)
    return forward(self, logits, labels, **kwargs)
