"""Fleet's layer classes and model wrappers."""

from __future__ import annotations

import re
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.layers.mpu import mp_layers
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.jit.dy2static.program_translator import StaticFunction

ColumnParallelLinear = mp_layers.ColumnParallelLinear
RowParallelLinear = mp_layers.RowParallelLinear
VocabParallelEmbedding = mp_layers.VocabParallelEmbedding
ParallelCrossEntropy = mp_layers.ParallelCrossEntropy

# These two serve only in `isinstance`, so our layers work without them.
MISSING_SEQUENCE_LAYERS: str | None = None
try:
    from paddle.distributed.fleet.utils.sequence_parallel_utils import (
        ColumnSequenceParallelLinear,
        RowSequenceParallelLinear,
    )
except ImportError as error:
    MISSING_SEQUENCE_LAYERS = str(error)
    ColumnSequenceParallelLinear = type("ColumnSequenceParallelLinear", (nn.Layer,), {})
    RowSequenceParallelLinear = type("RowSequenceParallelLinear", (nn.Layer,), {})


def describe_shard(
    key: str, tensor: Tensor, whole_shape: tuple[int, ...], offset: tuple[int, ...]
) -> Any:
    """For `paddle.distributed.save_state_dict`."""
    from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight

    return ShardedWeight(key, tensor, tuple(tensor.shape), whole_shape, offset)


def unwrapped(model: nn.Layer) -> nn.Layer:
    while isinstance(model, paddle.DataParallel | MetaParallelBase):
        model = model._layers
    return model


def named_tensors(model: nn.Layer) -> dict[str, Tensor]:
    """The state dict, under names that do not depend on whether stages are virtual."""
    state = model.state_dict(use_hook=False)  # a hook may return copies
    if not getattr(model, "_model_chunks", None):
        return state
    # Virtual stages name a layer `<chunk's first layer>.<place in chunk>`. Use the sum, as plain
    # stages do.
    shared = {id(tensor) for name, tensor in state.items() if name.startswith("shared_layers.")}
    return {
        re.sub(r"^(\d+)\.(\d+)(?=\.)", lambda m: str(int(m[1]) + int(m[2])), name): tensor
        for name, tensor in state.items()
        if id(tensor) not in shared or not name[0].isdigit()
    }


def padding_id(embedding: nn.Embedding) -> int | None:
    padding = embedding._padding_idx
    return None if padding is None else padding % embedding._num_embeddings


def is_plain_lookup(embedding: nn.Embedding) -> bool:
    """Whether it has none of the options that change its weight or its gradient."""
    return not (embedding._sparse or embedding._max_norm or embedding._scale_grad_by_freq)


def is_static(layer: nn.Layer) -> bool:
    return isinstance(layer.forward, StaticFunction)
