"""Sorting tokens by expert, and back."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor
from paddle.distributed import Replicate, Shard

from vendor_layers.errors import UsageError
from vendor_layers.layout import whole_number
from vendor_layers.ops.dispatch import attempt, cast, require_floats, widened, zeros_from
from vendor_layers.ops.sharding import Strategy, register_sharding
from vendor_layers.parallel.tensor.linear import reshape


def _check_integers(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (paddle.int32, paddle.int64):
        raise UsageError(f"{name} must be an int32 or int64 tensor.")


def _check_permute(tokens: Tensor, indices: Tensor) -> None:
    require_floats("moe_token_permute", tokens=tokens)
    _check_integers("indices", indices)
    if tokens.ndim != 2 or indices.ndim not in (1, 2) or indices.shape[0] != tokens.shape[0]:
        raise UsageError(
            "moe_token_permute takes [T, H] tokens and [T] or [T, K] expert ids, not "
            f"{list(tokens.shape)} and {list(indices.shape)}."
        )


def _permute_strategies(
    ranks: int, tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None
) -> list[Strategy]:
    _check_permute(tokens, indices)
    return [Strategy([Shard(1), Replicate()], [Shard(1), Replicate()])]


@register_sharding(_permute_strategies)
def moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None
) -> tuple[Tensor, Tensor]:
    """A copy of each token for each of its experts, stably sorted by expert.

    Args:
        num_out_tokens: Keep the first n rows, or if negative drop the last -n. None or 0 keeps all.

    Returns:
        The rows, and `sorted_indices`: for each of the T * K slots, its row, as int32.
    """
    _check_permute(tokens, indices)
    slots = math.prod(indices.shape)
    limit = (
        0 if num_out_tokens is None else whole_number("num_out_tokens", num_out_tokens, -(2**62))
    )
    kept = len(range(slots)[: limit or None])
    if slots == 0:
        return zeros_from([0, tokens.shape[1]], tokens), paddle.zeros([0], "int32")
    # The ids of `paddle.topk` ask for a gradient, and backward crashes when none comes.
    order = paddle.argsort(indices.detach().flatten(), stable=True)
    sorted_indices = paddle.argsort(order).astype("int32")
    if kept == 0 or tokens.shape[1] == 0:
        return zeros_from([kept, tokens.shape[1]], tokens), sorted_indices
    sources = order[:kept] // (slots // tokens.shape[0])
    rows = attempt("moe_token_permute", tokens, sources)
    if rows is None:
        rows = cast(paddle.index_select(widened(tokens), sources), tokens.dtype)
    return rows, sorted_indices


def _check_unpermute(rows: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> None:
    require_floats(
        "moe_token_unpermute", permuted_tokens=rows, probs=rows if probs is None else probs
    )
    _check_integers("sorted_indices", sorted_indices)
    slots = list(sorted_indices.shape)
    fits = probs is None or (probs.ndim == 2 and [math.prod(probs.shape)] == slots)
    if rows.ndim != 2 or len(slots) != 1 or not fits:
        raise UsageError(
            "moe_token_unpermute takes [rows, H] tokens, [T * K] sorted_indices and [T, K] probs, "
            f"not {list(rows.shape)}, {slots} and {None if probs is None else list(probs.shape)}."
        )


def _unpermute_strategies(
    ranks: int, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None
) -> list[Strategy]:
    _check_unpermute(permuted_tokens, sorted_indices, probs)
    return [Strategy([Shard(1)] + [Replicate()] * (1 if probs is None else 2), [Shard(1)])]


@register_sharding(_unpermute_strategies)
def moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None
) -> Tensor:
    """Each token's K rows, weighted by `probs` and summed: `[T, H]`.

    Without `probs` nothing is summed, and the result is `[T * K, H]`. Dropped rows and slots of
    probability 0 count as zeros.
    """
    _check_unpermute(permuted_tokens, sorted_indices, probs)
    if not sorted_indices.stop_gradient:
        sorted_indices = sorted_indices.detach()
    (count, width), slots = permuted_tokens.shape, sorted_indices.shape[0]
    index = reshape(sorted_indices, [slots, 1] if probs is None else probs.shape)
    if 0 in (count, width, slots):
        return zeros_from([index.shape[0], width], permuted_tokens, probs)
    # An accelerator's host would have to wait for this check.
    if index.place.is_cpu_place() and (lowest := int(index.min())) < 0:
        raise UsageError(f"sorted_indices holds {lowest}. Pass what moe_token_permute returned.")
    out = attempt("moe_token_unpermute", permuted_tokens, index, probs)
    if out is not None:
        return out
    wide = widened(permuted_tokens)
    padded = paddle.concat([wide, paddle.zeros([1, width], wide.dtype)])
    rows = paddle.index_select(padded, sorted_indices.clip(max=count))
    if probs is None:
        return cast(rows, permuted_tokens.dtype)
    weights = cast(probs, wide.dtype).reshape([slots, 1])
    garbage = (weights.detach() == 0) & ~paddle.isfinite(rows.detach())
    rows = paddle.where(garbage, paddle.zeros_like(rows), rows)
    return cast((rows * weights).reshape([*index.shape, width]).sum(1), permuted_tokens.dtype)
