"""Sorting tokens by expert, and back."""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Replicate, Shard

from vendor_layers.backend import Refusal
from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UsageError
from vendor_layers.ops.arguments import require_floats, zeros_from
from vendor_layers.ops.declaration import (
    Axis,
    Choose,
    Draw,
    Family,
    Operation,
    Reference,
    Sample,
    graded,
)
from vendor_layers.ops.sharding import Strategy
from vendor_layers.paddle_internals.operators import sent_to_device
from vendor_layers.resolver import resolve
from vendor_layers.tensors import substitutes
from vendor_layers.tensors.dtypes import cast, widened
from vendor_layers.tensors.views import reshape

_AXES = {"tokens": Axis((6, 1, 17)), "slots": Axis((2, 1, 3, 8), 513), "width": Axis((64, 2, 21))}

_NO_SORT = Refusal("the device has no such kernel, so the expert ids are sorted on the host")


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


def _take_rows(tokens: Tensor, sources: Tensor) -> Tensor:
    return cast(substitutes.select_rows(widened(tokens), sources), tokens.dtype)


def _expert_ids(draw: Draw, *shape: int, experts: int = 4) -> np.ndarray:
    return (np.abs(draw(*shape)) * 997).astype("int64") % experts


def _permute_sample(variant: str, draw: Draw) -> Sample:
    shape = {"one_expert": (9,), "many_experts": (9, 300)}.get(variant, (9, 3))
    ids = _expert_ids(draw, *shape, experts=1 if variant == "in_order" else 4)
    if variant == "in_order":  # nothing moves, and the result must still be a copy
        ids = ids[:, 0]
    arguments = {
        "tokens": graded(draw, 9, 21) if variant == "graded" else draw(9, 21),
        "indices": ids.astype("int32") if variant == "int32" else ids,
        "num_out_tokens": {"keep_first": 20, "drop_last": -4, "keep_few": 2}.get(variant),
    }
    return Sample(arguments, by_row=variant == "graded")


def _sized_permute(draw: Draw, choose: Choose, tokens: int, slots: int, width: int) -> Sample:
    ids = _expert_ids(draw, tokens, slots, experts=choose(8, 2, 300))
    arguments = {
        "tokens": draw(tokens, width),
        "indices": ids.astype(choose("int64", "int32")),
        "num_out_tokens": choose(None, None, ids.size - ids.size // 16),
    }
    return Sample(arguments)


def _added_at(rows: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    total = np.zeros((count, rows.shape[-1]))
    np.add.at(total, places, rows)
    return total


def _permute_reference(
    tokens: np.ndarray, indices: np.ndarray, num_out_tokens: int | None = None
) -> Reference:
    order = np.argsort(indices.ravel(), kind="stable")
    sources = order[:num_out_tokens] // (indices.size // len(tokens))
    outputs = tokens[sources], np.argsort(order).astype("int32")
    return outputs, lambda grad: (_added_at(grad, sources, len(tokens)),)


PERMUTE = Operation(
    "moe_token_permute",
    _take_rows,
    _permute_strategies,
    (
        *("plain", "one_expert", "keep_first", "drop_last", "keep_few", "many_experts"),
        *("in_order", "int32", "graded"),
    ),
    _permute_sample,
    _permute_reference,
    family=Family(_AXES, _sized_permute),
)


@PERMUTE.entry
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
    ids = cast(indices.detach(), paddle.int64)  # Ascend sorts no int32
    sources, sorted_indices = sorted_slots(ids.flatten(), slots // tokens.shape[0])
    if kept == 0 or tokens.shape[1] == 0:
        return zeros_from([kept, tokens.shape[1]], tokens), sorted_indices
    return PERMUTE(tokens, sources[:kept]), sorted_indices


def sorted_slots(ids: Tensor, choices: int) -> tuple[Tensor, Tensor]:
    """The token of each row, and the row of each slot."""
    if substitutes.has_kernel("argsort", ids):
        order = paddle.argsort(ids, stable=True)
        return order // choices, paddle.argsort(order).astype("int32")
    resolve().fallbacks.record("argsort in int64", _NO_SORT)  # Paddle would not say so
    on_host = np.argsort(ids.numpy(), kind="stable")
    return sent_to_device(on_host // choices, "int64"), sent_to_device(on_host.argsort(), "int32")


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


def _combine_rows(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    count, width = permuted_tokens.shape
    wide = widened(permuted_tokens)
    padded = paddle.concat([wide, paddle.zeros([1, width], wide.dtype)])
    rows = substitutes.select_rows(padded, substitutes.at_most(sorted_indices.flatten(), count))
    if probs is None:
        return cast(rows, permuted_tokens.dtype)
    weights = cast(probs, wide.dtype).reshape([-1, 1])
    garbage = (weights.detach() == 0) & ~substitutes.is_finite(rows.detach())
    rows = paddle.where(garbage, paddle.zeros_like(rows), rows)
    total = (rows * weights).reshape([*sorted_indices.shape, width]).sum(1)
    return cast(total, permuted_tokens.dtype)


def _shuffled(draw: Draw, count: int) -> np.ndarray:
    return np.argsort(draw(count), kind="stable").astype("int32")


def _unpermute_sample(variant: str, draw: Draw) -> Sample:
    slots = _shuffled(draw, 27)
    rows = draw(20 if "dropped" in variant else 27, 21)
    probs = draw(9, 3) * (np.arange(3) < 2)
    if variant == "graded":
        probs = graded(draw, 9, 3)
    elif variant == "one_slot":
        probs = draw(27, 1)
    elif variant == "shared_rows":
        slots = slots // 4
    elif variant == "in_order":
        slots = np.sort(slots)
    elif variant == "unused_junk":
        rows[slots[2::3]] = np.nan
    arguments = {
        "permuted_tokens": rows,
        "sorted_indices": slots.astype("int64") if variant == "int64" else slots,
        "probs": None if "no_probs" in variant or variant == "in_order" else probs,
    }
    return Sample(
        arguments,
        constant=("probs",) if variant in ("unused_junk", "graded") else (),
        wide=("probs",) if variant == "float32_probs" else (),
        by_row=variant == "graded",
    )


def _sized_unpermute(draw: Draw, choose: Choose, tokens: int, slots: int, width: int) -> Sample:
    count = tokens * slots
    arguments = {
        "permuted_tokens": draw(choose(count, count, count - count // 16), width),
        "sorted_indices": _shuffled(draw, count).astype(choose("int32", "int64")),
        "probs": choose(draw(tokens, slots), draw(tokens, slots), None),
    }
    return Sample(arguments, wide=choose((), ("probs",)))


def _unpermute_reference(
    permuted_tokens: np.ndarray, sorted_indices: np.ndarray, probs: np.ndarray | None = None
) -> Reference:
    weights = (np.ones((len(sorted_indices), 1)) if probs is None else probs)[..., None]
    count, width = permuted_tokens.shape
    places = np.minimum(sorted_indices, count).reshape(weights.shape[:2])
    rows = np.concatenate([permuted_tokens, np.zeros((1, width))])[places]
    rows = np.where((weights == 0) & ~np.isfinite(rows), 0, rows)

    def gradients(grad: np.ndarray) -> tuple[np.ndarray, ...]:
        drows = _added_at(grad[:, None] * weights, places, count + 1)[:count]
        return drows, (rows * grad[:, None]).sum(-1)

    return (rows * weights).sum(1), gradients


UNPERMUTE = Operation(
    "moe_token_unpermute",
    _combine_rows,
    _unpermute_strategies,
    (
        *("plain", "no_probs", "dropped", "dropped_no_probs", "one_slot", "shared_rows"),
        *("in_order", "unused_junk", "int64", "float32_probs", "graded"),
    ),
    _unpermute_sample,
    _unpermute_reference,
    family=Family(_AXES, _sized_unpermute),
    non_finite=("no_probs", "one_slot"),
)


@UNPERMUTE.entry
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
    return UNPERMUTE(permuted_tokens, index, probs)
