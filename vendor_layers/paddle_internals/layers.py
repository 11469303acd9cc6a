"""Fleet's layer classes and model wrappers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.layers.mpu import mp_layers
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.jit.dy2static.program_translator import StaticFunction

from vendor_layers.paddle_internals.group_sharded import Stage2, Stage3

_T = TypeVar("_T")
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
    if isinstance(model, Stage2 | Stage3):
        return unwrapped(model._layer)
    is_wrapper = isinstance(model, paddle.DataParallel | MetaParallelBase)
    return unwrapped(model._layers) if is_wrapper else model


def _as_in_plain_stages(model: nn.Layer, named: Iterable[tuple[str, _T]]) -> list[tuple[str, _T]]:
    """Virtual stages name a layer `<chunk's first layer>.<place in chunk>`. Use the sum, as plain
    stages do. Those have no chunks, and list a shared layer only under `shared_layers`."""
    named = list(named)
    if not getattr(model, "_model_chunks", None):
        return named
    shared = {id(member) for name, member in named if name.startswith("shared_layers.")}
    found = []
    for name, member in named:
        chunk, *rest = name.split(".", 2)
        if not chunk.isdigit():
            found.append((name, member))
        elif rest and id(member) not in shared:
            found.append((".".join([str(int(chunk) + int(rest[0])), *rest[1:]]), member))
    return found


def named_tensors(model: nn.Layer) -> dict[str, Tensor]:
    """The state dict, under names that do not depend on whether stages are virtual."""
    state = model.state_dict(use_hook=False)  # a hook may return copies
    return dict(_as_in_plain_stages(model, state.items()))


def named_layers(model: nn.Layer) -> Iterator[tuple[str, nn.Layer]]:
    """Each layer under every name that it has in `named_tensors`."""
    named = model.named_sublayers(include_self=True, remove_duplicate=False)
    return iter(_as_in_plain_stages(model, named))


def padding_id(embedding: nn.Embedding) -> int | None:
    padding = embedding._padding_idx
    return None if padding is None else padding % embedding._num_embeddings


def is_plain_lookup(embedding: nn.Embedding) -> bool:
    """Whether it has none of the options that change its weight or its gradient."""
    return not (embedding._sparse or embedding._max_norm or embedding._scale_grad_by_freq)


def sublayer_table(layer: nn.Layer) -> dict[str, Any]:
    """By name. An attribute takes Python's slow way round to the same."""
    return layer._sub_layers


def is_static(layer: nn.Layer) -> bool:
    return isinstance(layer.forward, StaticFunction)


def forward_hooks(layer: nn.Layer) -> list[Any]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_post_hooks.values()]


def has_forward_hooks(layer: nn.Layer) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)
