"""PaddleNLP's rotary embeddings: on the backend, and at the positions that the model was given.

The library cuts its table to the sequence's length and looks the positions up with no check, so a
position past either that length or `max_position_embeddings` would read other memory.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.errors import UsageError
from vendor_layers.integrations import context
from vendor_layers.integrations.common import (
    Function,
    attention_layer,
    in_dynamic_mode,
    overridden,
    remembered,
)
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.patching.wrappers import around


class PositionIds(NamedTuple):
    """`ids` is `given`, or its first row if all are equal."""

    given: Tensor
    ids: Tensor
    table_length: int


_given: ContextVar[PositionIds | None] = ContextVar("given_positions", default=None)
_cache_is_prefix: ContextVar[bool] = ContextVar("cache_is_prefix", default=False)


def _read(ids: Tensor) -> tuple[bool, int]:
    values = ids.numpy()
    return values.ndim > 1 and bool((values == values[:1]).all()), int(values.max(initial=0)) + 1


def _positions(ids: Tensor) -> PositionIds:
    is_shared, length = remembered(ids, _read)
    return PositionIds(ids, ids[:1] if is_shared else ids, length)


def _require_rows(table: Tensor, length: int) -> None:
    if (rows := math.prod(table.shape[:-1])) < length:
        raise UsageError(
            f"The positions reach {length - 1}, but this model's rotary table has only {rows} "
            "rows. Use shorter sequences, or a larger max_position_embeddings."
        )


@contextmanager
def at_positions(ids: Tensor | None) -> Iterator[None]:
    """Around the forward of an attention layer that was given `ids`."""
    token = _given.set(None if ids is None else _positions(ids))
    try:
        yield
    finally:
        _given.reset(token)


@in_dynamic_mode
def table_wrapper(
    original: Function, embedding: Any, x: Tensor, seq_len: int, **options: Any
) -> Any:
    """Wraps the `forward` of a rotary embedding."""
    given = _given.get()
    length = max(seq_len, given.table_length if given else 0)
    with without_autocast():  # bfloat16 cannot even count past 256
        cos, sin = original(embedding, x, length, **options)
    _require_rows(cos, length)
    return cos, sin


@in_dynamic_mode
def einsum_wrapper(original: Function, equation: str, *operands: Tensor) -> Tensor:
    """The libraries' tables start from an outer product, which Paddle computes as a matmul.

    An XPU rounds a matmul's float32 inputs to 11 bits, and `auto_cast` to as few as 8. That would
    be an error of whole radians at a position in the thousands.
    """
    if equation.replace(" ", "") == "i,j->ij" and [x.ndim for x in operands] == [1, 1]:
        return operands[0].unsqueeze(1) * operands[1]
    return original(equation, *operands)


@in_dynamic_mode
def outer_wrapper(original: Function, *args: Any, **kwargs: Any) -> Tensor:
    """Likewise."""
    if len(args) == 2 and not kwargs and all(x.ndim == 1 for x in args):
        return args[0].unsqueeze(1) * args[1]
    return original(*args, **kwargs)


@in_dynamic_mode
def growing_table_wrapper(original: Function, embedding: Any, x: Tensor, seq_len: int) -> Any:
    """Llama's table keeps its first length."""
    if seq_len > embedding.max_seq_len_cached:
        # Llama 3's own method would scale the frequencies a second time.
        is_llama3 = hasattr(embedding, "low_freq_factor")
        kind: Any = next(k for k in type(embedding).__mro__ if k.__name__ == "LlamaRotaryEmbedding")
        fill = (kind if is_llama3 else type(embedding))._set_cos_sin_cache
        fill(embedding, max(seq_len, 2 * int(embedding.max_seq_len_cached)))
    return original(embedding, x, seq_len)


def _were_discarded(positions: PositionIds, q: Tensor) -> bool:
    """On a share of the sequence a layer counts from 0, whatever positions it was given."""
    layer = attention_layer.get()
    is_resharded = getattr(layer, "reshard_layer", None) is not None
    is_shared = is_resharded or context.is_on(getattr(layer, "config", None))
    return is_shared and positions.ids.shape[-1] == q.shape[1]


@in_dynamic_mode
def apply_wrapper(
    original: Function, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Wraps `apply_rotary_pos_emb`."""
    positions = _given.get()
    if positions is None or not (positions.given is position_ids or _were_discarded(positions, q)):
        positions = None if position_ids is None else _positions(position_ids)
    if positions is None:
        cos, sin = (table[:, : q.shape[1]] for table in (cos, sin))
    else:
        _require_rows(cos, positions.table_length)
        ids = positions.ids.reshape([-1, q.shape[1]])
        cos, sin = (table.squeeze([0, 2])[ids].unsqueeze(2) for table in (cos, sin))
    return rotate(q, cos, sin), rotate(k, cos, sin)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """Vendors' kernels take one table for the batch, so rows that differ are laid end to end."""
    if cos.shape[0] == 1:
        return ops.rotary_mul(x, cos, sin, mode)
    x_row, cos, sin = (tensor.reshape([1, -1, *tensor.shape[2:]]) for tensor in (x, cos, sin))
    return ops.rotary_mul(x_row, cos, sin, mode).reshape(x.shape)


@in_dynamic_mode
def glm_table_wrapper(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the `forward` of ChatGLM2, which makes its table anew in every call."""
    call = inspect.signature(original).bind(model, *args, **kwargs).arguments
    ids = call.get("position_ids")
    length = call["input_ids"].shape[1] if ids is None else _read(ids)[1]
    with overridden(model, "max_sequence_length", max(model.max_sequence_length, length)):
        return original(model, *args, **kwargs)


@in_dynamic_mode
def glm_stage_table_wrapper(original: Function, layer: Any, args: Any) -> Any:
    """As `glm_table_wrapper`, for the first stage of a pipeline."""
    given = args if isinstance(args, tuple) else (args,)
    positions = given[2] if len(given) > 2 else None
    length = given[0].shape[1] if positions is None else _read(positions)[1]
    config = layer.config
    with overridden(config, "max_sequence_length", max(config.max_sequence_length, length)):
        return original(layer, args)


@in_dynamic_mode
def after_cache_wrapper(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the `forward` of the models that count from 0 after a cache, if given no positions."""
    bound = inspect.signature(original).bind(model, *args, **kwargs)
    call = bound.arguments
    cache = call.get("past_key_values")
    is_cached = cache and cache[0] is not None and not _cache_is_prefix.get()
    if not is_cached or call.get("position_ids") is not None:
        return original(model, *args, **kwargs)
    assert cache is not None
    first = cache[0][0].shape[0 if model.config.model_type == "chatglm_v2" else 1]
    tokens = next(call[n] for n in ("input_ids", "inputs_embeds") if call.get(n) is not None)
    batch, length = tokens.shape[:2]
    call["position_ids"] = paddle.arange(first, first + length).expand([batch, length])
    return original(*bound.args, **bound.kwargs)


@around
def prefix_wrapper(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Prefix tuning passes its learnt keys as a cache, and they take up no positions."""
    token = _cache_is_prefix.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _cache_is_prefix.reset(token)
