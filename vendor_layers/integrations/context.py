"""PaddleNLP's `context_parallel_degree`, on our ring attention.

Its trainer cuts every input into twice as many runs as there are ranks, and gives rank r the r-th
from each end. A ring works on just that layout, so no token has to move. All that hides keys
reaches the layers as the whole sequence's row indices, which a pipeline's stages hand on too.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionOptions
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.integrations import row_indices
from vendor_layers.integrations.common import overridden, remembered
from vendor_layers.mesh.axes import CONTEXT, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.attention import operation, ring_plan, runs, shared
from vendor_layers.paddle_internals.operators import sent_to_device

_ENDS = "attn_mask_startend_row_indices"


def is_on(config: Any) -> bool:
    return getattr(config, "context_parallel_degree", 1) > 1


def _peers(config: Any) -> ParallelGroup:
    if (ranks := current_mesh().size(CONTEXT)) != config.context_parallel_degree:
        raise UsageError(
            f"The config has context_parallel_degree={config.context_parallel_degree}, but "
            f"fleet's sep_degree is {ranks}. Set context_parallel_degree in the training "
            "arguments too, or that sep_degree in fleet.init."
        )
    return ParallelGroup(current_mesh().group(CONTEXT))


def whole_inputs(
    config: Any, shape: Sequence[int], inputs: dict[str, Tensor | None]
) -> dict[str, Tensor | None]:
    """From this rank's mask, row indices and positions, those that its layers need.

    Args:
        shape: That of its ids or embeddings.
    """
    if config.alibi:
        raise UnsupportedError(
            "PaddleNLP's ALiBi does not work with context_parallel_degree. Use sequence_parallel."
        )
    peers, (batch, tokens) = _peers(config), shape[:2]
    lengths = peers.tell(tokens, f"context_parallel_degree, batch {batch}")
    if tokens % 2 or len(set(lengths)) > 1:
        raise UsageError(
            f"Under context_parallel_degree each rank needs two equal runs of the sequence, but "
            f"the ranks have {list(lengths)} tokens. Pad it to a multiple of {2 * peers.degree}, "
            "and cut it with split_inputs_sequence_dim_load_balance, as Trainer does."
        )
    length = tokens * peers.degree
    layout = ring_plan.zigzag(length, peers.degree)

    def whole(name: str, x: Tensor) -> Tensor:
        if x.shape not in ([batch, *axis, n] for axis in ([], [1]) for n in (tokens, length)):
            raise UsageError(
                f"Under context_parallel_degree, {name} must have one number for each token, as "
                f"in {[batch, tokens]}. It has shape {x.shape}. Pass packed documents as {_ENDS}."
            )
        x = x.astype("int32").reshape([batch, -1])
        return x if x.shape[1] == length else runs.gathered(peers.comm, x.t(), layout).t()

    if (ends := inputs.get(_ENDS)) is not None:  # the library then ignores the mask
        ends = whole(_ENDS, ends)
    elif (mask := inputs.get("attention_mask")) is not None:
        ends = whole("attention_mask", mask.astype("bool"))
        ends = ends * paddle.full_like(ends, length)
    else:
        ends = paddle.full([batch, length], length, "int32")
    if (positions := inputs.get("position_ids")) is None:
        own = np.concatenate(layout[peers.rank])
        positions = sent_to_device(np.tile(own, (batch, 1)), "int64")
    elif positions.shape[-1] != tokens:
        raise UsageError(
            f"Under context_parallel_degree, position_ids must be those of this rank's {tokens} "
            f"tokens. It has shape {positions.shape}. Cut it like input_ids."
        )
    ends = ends.unsqueeze(1).contiguous()
    return {"attention_mask": None, _ENDS: ends, "position_ids": positions}


def with_own_length(layer: Any) -> AbstractContextManager[None]:
    """Under sequence parallel, an attention layer would cut rows of the whole sequence's length."""
    config = getattr(layer, "config", None)
    if config is None or not (is_on(config) and config.sequence_parallel):
        return nullcontext()
    return overridden(layer, "seq_length", config.seq_length // config.context_parallel_degree)


def attend(call: dict[str, Any], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """`call` has the arguments of the library's `scaled_dot_product_attention`."""
    operation.check(query, key, value, None)
    peers, ends, (batch, tokens) = _peers(call["config"]), call.get(_ENDS), query.shape[:2]
    length = tokens * peers.degree
    if call["output_attentions"] or key.shape[1] != tokens:
        raise UnsupportedError(
            "Under context_parallel_degree no rank has all the keys, so there can be no cache and "
            "no output_attentions. Generate with a model that is built without it."
        )
    if ends is None or ends.shape != [batch, 1, length]:
        raise UsageError(
            f"Under context_parallel_degree, attention got {batch} rows of {tokens} tokens, which "
            "the model was not given. Call the whole model, and under sequence_parallel set "
            "seq_length to the length of the whole sequence."
        )
    documents, window, mask = remembered(ends, row_indices.in_place)
    options = AttentionOptions(True, mask, query.shape[3] ** -0.5, documents, window)
    layout = ring_plan.zigzag(length, peers.degree)
    shared.note(peers, shared.Choice(shared.RING, "the config has context_parallel_degree"))
    return shared.on_a_ring(peers, (query, key, value), layout, layout, options)
