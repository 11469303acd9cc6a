"""Gets the mask, the packing and the positions of a PaddleNLP model to its attention unchanged.

The library prepares them differently on each device, and loses some in pipelines and under
`sep_parallel_degree`.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from vendor_layers.errors import UsageError
from vendor_layers.integrations import context
from vendor_layers.integrations.common import Function, in_dynamic_mode
from vendor_layers.mesh import collectives
from vendor_layers.mesh.axes import CONTEXT, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.attention.masks import causal_visibility
from vendor_layers.patching.wrappers import around
from vendor_layers.tensors.dtypes import widened

_INPUTS = "attention_mask", "attn_mask_startend_row_indices", "position_ids"


def is_causal(additive: Tensor) -> bool:
    return bool(((widened(additive) == 0) == causal_visibility(*additive.shape[-2:])).all())


@in_dynamic_mode
def is_causal_wrapper(original: Function, attention_mask: Tensor) -> bool:
    """The library drops every mask that hides no earlier key, and every mask of a single query."""
    return is_causal(attention_mask)


@in_dynamic_mode
def causal_mask_wrapper(
    original: Function, input_ids_shape: tuple[int, int], past_key_values_length: int
) -> Tensor:
    """On some devices the library's is of integers, which it then fails to join with bools."""
    batch, queries = input_ids_shape
    keys = queries + past_key_values_length
    return causal_visibility(queries, keys).expand([batch, 1, queries, keys])


@in_dynamic_mode
def padding_mask_wrapper(original: Function, mask: Tensor, dtype: Any, tgt_length: int) -> Tensor:
    return original(mask, "bool", tgt_length)


@around
def stage_device_wrapper(original: Function) -> str:
    """Wraps `get_env_device` in the modules of pipeline stages, which call no device's kernel.

    Only their branch for GPUs tells the inputs apart, and the one for NPUs inverts the mask.
    """
    return "gpu"


def _whole(tokens: int, inputs: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
    """Under `sep_parallel_degree` a rank is given its own tokens' inputs, but attends to all."""
    comm = ParallelGroup(current_mesh().group(CONTEXT)).comm
    whole = {}
    for name, x in inputs.items():
        is_mask = name == "attention_mask"
        if x is not None and x.shape[-1] == tokens:
            if is_mask and x.ndim > 2:
                raise UsageError(
                    f"Under sep_parallel_degree, a mask of shape {x.shape} does not say which of "
                    "the other ranks' tokens are seen. Pass this rank's share of a [batch, tokens] "
                    "mask, or the whole sequence's [batch, tokens, tokens] mask."
                )
            wide = x.astype("int32") if is_mask else x
            x = paddle.concat(collectives.gather_axis(wide, comm, [tokens] * comm.size, -1), -1)
        if x is not None and is_mask and x.ndim == 2:
            x = x.astype("bool")[:, None, None] & causal_visibility(x.shape[1], x.shape[1])
        whole[name] = x
    return whole


@in_dynamic_mode
def model_inputs_wrapper(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the `forward` of the families that can reshard their attention."""
    if model.config.sep_parallel_degree <= 1 and not context.is_on(model.config):
        return original(model, *args, **kwargs)
    bound = inspect.signature(original).bind(model, *args, **kwargs)
    call = bound.arguments
    tokens = next(call[n] for n in ("input_ids", "inputs_embeds") if call.get(n) is not None)
    given = {name: call[name] for name in _INPUTS if name in call}
    if context.is_on(model.config):
        call.update(context.whole_inputs(model.config, tokens.shape, given))
    else:
        call.update(_whole(tokens.shape[1], given))
    return original(*bound.args, **bound.kwargs)


@in_dynamic_mode
def first_stage_wrapper(original: Function, layer: Any, args: Any) -> Any:
    """The stages tell their inputs apart by dtype, since a tuple between them cannot hold None.

    So the mask must not be of integers, the row indices must be int32, and the positions int64.
    """
    on_a_ring = context.is_on(layer.config)
    if not on_a_ring and (not isinstance(args, tuple) or getattr(layer.config, "alibi", False)):
        return original(layer, args)
    ids, *rest = args if isinstance(args, tuple) else (args,)
    if len(rest) < len(_INPUTS):
        inputs = dict.fromkeys(_INPUTS) | {_kind_of(x): x for x in rest if x is not None}
    else:
        inputs = dict(zip(_INPUTS, rest, strict=False))
    if inputs["attn_mask_startend_row_indices"] is not None:
        inputs["attention_mask"] = None  # as without a pipeline
    if on_a_ring:
        inputs = context.whole_inputs(layer.config, ids.shape, inputs)
    elif layer.config.sep_parallel_degree > 1:
        inputs = _whole(ids.shape[1], inputs)
    typed = [
        None if x is None else x.astype(dtype)
        for x, dtype in zip(inputs.values(), ("bool", "int32", "int64"), strict=True)
    ]
    return original(layer, (ids, *typed))


def _kind_of(x: Tensor) -> str:
    """Which input a tensor is, in a tuple that leaves some out."""
    if not x.is_integer() or int(x.max()) <= 1:
        return "attention_mask"
    return "position_ids" if x.dtype == paddle.int64 else "attn_mask_startend_row_indices"


@in_dynamic_mode
def qwen_first_stage_wrapper(original: Function, layer: Any, args: Any) -> Any:
    """Given a mask, it calls a method that Qwen does not have."""
    if not isinstance(args, tuple) or len(args) == 1 or args[1] is None:
        return original(layer, args)
    ids, mask, *rest = args
    hidden, (batch, tokens) = original(layer, ids), ids.shape
    visible = mask.astype("bool").reshape([batch, 1, -1, tokens])
    visible = visible & causal_visibility(tokens, tokens)
    additive = (~visible).astype("float32") * paddle.finfo(hidden.dtype).min
    return hidden, additive.astype(hidden.dtype), *(x.clone() for x in rest if x is not None)


@in_dynamic_mode
def stage_positions_wrapper(original: Function, layer: Any, args: Any) -> Any:
    """The stages of Gemma and Qwen hand the positions on, and never use them."""
    if not isinstance(args, tuple) or len(args) != 3 or not args[2].is_integer():
        return original(layer, args)
    hidden, mask, positions = args
    mask.stop_gradient = positions.stop_gradient = True
    plain: Any = next(k for k in type(layer).__mro__ if k.__module__.endswith(".modeling"))
    forward = functools.partial(plain.forward, layer, attention_mask=mask, position_ids=positions)
    # Qwen leaves recompute to the pipeline.
    recomputes = plain.__name__ == "GemmaDecoderLayer" and layer.enable_recompute
    if recomputes and layer.config.recompute_granularity == "full" and not hidden.stop_gradient:
        hidden = recompute(forward, hidden, use_reentrant=False)
    else:
        hidden = forward(hidden)
    return hidden, mask.clone(), positions.clone()
