"""Sequence parallel for the blocks of PaddleNLP that accept the option and then fail."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils.sequence_parallel_utils import GatherOp, ScatterOp

from vendor_layers.errors import UsageError
from vendor_layers.integrations.common import Function, in_dynamic_mode, overridden
from vendor_layers.patching.wrappers import around


@around
def whole_block_wrapper(init: Function, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """Builds a block that needs `[batch, sequence, hidden]` as if the sequence were not split.

    Its routing and balancing loss are then those of degree 1, and its gradients are complete.
    """
    is_split = config.sequence_parallel
    with overridden(config, "sequence_parallel", False):
        init(self, config, *args, **kwargs)
    self.config_if_sequence_is_split = config if is_split else None


def _share(x: Tensor) -> Tensor:
    return ScatterOp.apply(x.reshape([-1, x.shape[-1]]))


@in_dynamic_mode
def gathering_wrapper(
    original: Function, block: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The `forward` of such a block: it takes and gives this rank's rows."""
    config = getattr(block, "config_if_sequence_is_split", None)
    if config is None:
        return original(block, hidden_states, *args, **kwargs)
    length = config.seq_length - getattr(config, "num_nextn_predict_layers", 0)
    whole = GatherOp.apply(hidden_states).reshape([-1, length, hidden_states.shape[-1]])
    out = original(block, whole, *args, **kwargs)
    return (_share(out[0]), *out[1:]) if isinstance(out, tuple) else _share(out)


@in_dynamic_mode
def next_token_wrapper(
    original: Function,
    layer: Any,
    hidden_states: Tensor,
    nextn_hidden_state: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """DeepSeek hands its multi-token layer whole sequences, though that is built for shares."""
    if layer.config.sequence_parallel and hidden_states.ndim == 3:
        hidden_states, nextn_hidden_state = _share(hidden_states), _share(nextn_hidden_state)
    return original(layer, hidden_states, nextn_hidden_state, *args, **kwargs)


@in_dynamic_mode
def embed_first_wrapper(
    original: Function, model: Any, input_ids: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    """Gemma splits the embeddings before it has looked them up."""
    if model.sequence_parallel and input_ids is not None and kwargs.get("inputs_embeds") is None:
        input_ids, kwargs["inputs_embeds"] = None, model.embed_tokens(input_ids)
    return original(model, input_ids, *args, **kwargs)


@in_dynamic_mode
def glm_model_wrapper(
    original: Function, model: Any, input_ids: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    """ChatGLM2 cuts its rows by `seq_length`, which in its config is the longest possible."""
    if not model.config.sequence_parallel or input_ids is None:
        return original(model, input_ids, *args, **kwargs)
    with overridden(model.config, "seq_length", input_ids.shape[1]):
        return original(model, input_ids, *args, **kwargs)


@in_dynamic_mode
def glm_attention_wrapper(
    original: Function,
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Likewise. A recomputed layer runs after its model has returned, so the mask must tell."""
    if layer.sequence_parallel and attention_mask is not None:
        layer.seq_length = attention_mask.shape[-2]
    return original(layer, hidden_states, attention_mask, *args, **kwargs)


def require_length(config: Any, embedding: Any, inputs: tuple[Tensor, ...]) -> None:
    length = inputs[0].shape[-1]
    is_cut = config.sep_parallel_degree > 1 or config.context_parallel_degree > 1
    if paddle.in_dynamic_mode() and length != config.seq_length and not is_cut:
        raise UsageError(
            f"Under sequence parallel PaddleNLP's {config.model_type} cuts a batch into sequences "
            f"of seq_length={config.seq_length}, but these have {length} tokens. Pad them to that "
            "length, or build the model with theirs."
        )
