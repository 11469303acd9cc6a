"""Scaled dot-product attention."""

from __future__ import annotations

import math
import numbers
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Replicate, Shard

from vendor_layers.backend import Refusal
from vendor_layers.errors import UsageError
from vendor_layers.mesh.dropout import is_masking, masking
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.arguments import require_floats, zeros_from
from vendor_layers.ops.attention import masks, samples, ulysses
from vendor_layers.ops.declaration import Operation, Reference, sum_to
from vendor_layers.ops.sharding import Strategy
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import cast, widened

_WRITTEN_OUT = Refusal(
    "a backend's attention has no dropout and gives no log-sum-exp, so the scores are held whole",
    "Leave dropout at 0 and return_lse off where you can.",
)


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    require_floats("attention", query=query, key=key, value=value)
    q, k, v = query.shape, key.shape, value.shape
    if not (
        len(q) == len(k) == len(v) == 4
        and (q[0], q[3]) == (k[0], k[3])
        and k[:3] == v[:3]
        and (q[2] % k[2] == 0 if k[2] else q[2] == 0)
    ):
        raise UsageError(
            "attention takes [batch, sequence, heads, width], with keys and values of one length "
            "and with key heads that divide the query heads. It got "
            f"{list(q)}, {list(k)} and {list(v)}."
        )
    if (key.dtype, value.dtype) != (query.dtype,) * 2:
        raise UsageError(f"attention needs one dtype: {query.dtype}, {key.dtype}, {value.dtype}.")
    if mask is None:
        return
    if mask.dtype != paddle.bool:
        require_floats("attention", **{"a mask that is not bool": mask})
    scores = [q[0], q[2], q[1], k[1]]
    pairs = zip(reversed(list(mask.shape)), reversed(scores), strict=False)
    if mask.ndim not in (2, 4) or any(n != 1 and n != size > -1 for n, size in pairs):
        raise UsageError(
            f"The mask must be [queries, keys], or have four axes that broadcast to {scores} "
            f"(batch, heads, queries, keys). It has shape {list(mask.shape)}."
        )


def _strategies(
    ranks: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    return_lse: bool = False,
    **_: Any,
) -> list[Strategy]:
    _check(query, key, value, mask)

    def split(axis: int, mask_axis: int, keys: Any) -> Strategy:
        inputs = [Shard(axis), keys, keys]
        if mask is not None:
            broadcasts = mask.ndim == 2 or mask.shape[mask_axis] == 1
            inputs.append(Replicate() if broadcasts else Shard(mask_axis))
        return Strategy(inputs, [Shard(axis), Shard(mask_axis)][: 1 + bool(return_lse)])

    found = [split(0, 0, Shard(0))]
    if key.shape[2] == query.shape[2] or key.shape[2] % ranks == 0:
        found.append(split(2, 1, Shard(2)))
    if key.shape[2] == 1:
        found.append(split(2, 1, Replicate()))
    return found


def _portable(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> Tensor:
    return _written_out(query, key, value, causal, mask, scale)[0]


def _written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    mask: Tensor | None,
    scale: float,
    dropout: float = 0.0,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    batch, queries, heads, _ = query.shape
    keys, key_heads = key.shape[1:3]
    q, k, v = (widened(x).transpose([0, 2, 1, 3]) for x in (query, key, value))
    # The queries of all the heads that share a key head become the rows of one product.
    grouped = (q * scale).reshape([0, key_heads, -1, q.shape[3]])
    scores = paddle.matmul(grouped, k, transpose_y=True).reshape([batch, heads, queries, keys])
    scores = widened(scores)  # under auto_cast
    bias = None if mask is None else _as_bias(mask, scores.dtype)
    if causal:
        future = _as_bias(masks.causal_visibility(queries, keys), scores.dtype)
        bias = future if bias is None else bias + future
    # Written out: Paddle's CPU softmax swallows NaN, and gives hidden keys a weight of e^-64.
    scores = scores if bias is None else scores + bias
    peak = scores.detach().max(-1, keepdim=True)
    blind = peak == -math.inf
    weights = (scores - paddle.where(blind, paddle.zeros_like(peak), peak)).exp()
    total = weights.sum(-1, keepdim=True) + blind.astype(weights.dtype)
    weights = weights / total
    if dropout:
        weights = paddle.nn.functional.dropout(weights, dropout)
    out = paddle.matmul(weights.reshape([batch, key_heads, -1, keys]), v)
    out = out.reshape([batch, heads, queries, v.shape[3]]).transpose([0, 2, 1, 3])
    return cast(out, query.dtype), (total.log() + peak).squeeze(-1) if return_lse else None


def _as_bias(mask: Tensor, dtype: Any) -> Tensor:
    return mask.astype(dtype).log() if mask.dtype == paddle.bool else cast(mask, dtype)


def _reference(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    causal: bool,
    mask: np.ndarray | None,
    scale: float | None,
) -> Reference:
    scale = query.shape[3] ** -0.5 if scale is None else scale
    group = query.shape[2] // key.shape[2]
    q, k, v = (x.swapaxes(1, 2) for x in (query, key.repeat(group, 2), value.repeat(group, 2)))
    scores = q @ k.swapaxes(2, 3) * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        queries, keys = scores.shape[2:]
        scores = np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(np.isinf(peak), 0, peak))
    weights = weights / np.maximum(weights.sum(-1, keepdims=True), 1)

    def shared(grad: np.ndarray) -> np.ndarray:
        batch, _, keys, width = grad.shape
        return grad.reshape(batch, -1, group, keys, width).sum(2).swapaxes(1, 2)

    def gradients(grad: np.ndarray) -> tuple[np.ndarray, ...]:
        grad = grad.swapaxes(1, 2)
        dweights = grad @ v.swapaxes(2, 3)
        dscores = weights * (dweights - (dweights * weights).sum(-1, keepdims=True))
        dkey, dvalue = dscores.swapaxes(2, 3) @ q * scale, weights.swapaxes(2, 3) @ grad
        found = (dscores @ k * scale).swapaxes(1, 2), shared(dkey), shared(dvalue)
        return found if mask is None or mask.dtype == bool else (*found, sum_to(dscores, mask))

    return (weights @ v).swapaxes(1, 2), gradients


ATTENTION = Operation(
    "attention",
    _portable,
    _strategies,
    tuple(samples.VARIANTS),
    samples.sample,
    _reference,
    family=samples.FAMILY,
    non_finite=("one_query", "one_key_head"),
)


@ATTENTION.entry
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    group: Group | None = None,
) -> Any:
    """`softmax(query · key * scale + mask) · value`, on `[batch, sequence, heads, width]`.

    Consecutive query heads share a key-value head. A query that can see no key gives zeros.
    A hidden key or value has no effect on the result or a gradient, even if it is NaN. A bias
    of -1e4 or less hides it from a query that has another key to see.

    Args:
        causal: Hide later keys. The last query is aligned with the last key, as decoding needs.
        mask: Floats to add to the scores, or bools in which **True attends**, as in Paddle's
            `scaled_dot_product_attention`. It applies in addition to `causal`.
        scale: `width ** -0.5` by default.
        dropout: The chance that a weight of the softmax is dropped. Pass 0 outside training.
        return_lse: Also return the log-sum-exp of each query's scores, before dropout:
            `[batch, heads, queries]`, at least float32, differentiable, and -inf with no key.
        group: The ranks that share the sequence, for Ulysses attention. The inputs and results are
            this rank's run of it, of any length. A mask is still the whole sequence's.
    """
    peers = None if group is None else ParallelGroup(group)
    is_shared = peers is not None and peers.degree > 1
    _check(query, key, value, None if is_shared else mask)
    if not isinstance(dropout, numbers.Real) or not 0 <= dropout < 1:
        raise UsageError(f"dropout must be at least 0 and less than 1, not {dropout!r}.")
    if dropout and not is_masking():  # here, since a rank with no heads draws nothing
        with masking(query):
            given = {"causal": causal, "mask": mask, "scale": scale, "return_lse": return_lse}
            return attention(query, key, value, dropout=dropout, group=group, **given)
    if peers is not None and is_shared:
        options = {"causal": causal, "scale": scale, "dropout": dropout, "return_lse": return_lse}
        return ulysses.attend(partial(attention, **options), peers, query, key, value, mask)
    batch, queries, heads, width = query.shape
    if 0 in query.shape or 0 in value.shape:
        out = zeros_from([batch, queries, heads, value.shape[3]], query, key, value, mask)
        if not return_lse:
            return out
        return out, zeros_from([batch, heads, queries], widened(query), key, mask) - math.inf
    scale = width**-0.5 if scale is None else float(scale)
    causal = bool(causal) and queries != 1
    if mask is not None and mask.ndim == 2:
        mask = mask.unsqueeze([0, 1])
    spoilt = lse = None
    if (mask is not None or causal) and not masks.are_tame(query, key, value):
        query, key, value, spoilt = masks.without_hidden_junk(query, key, value, causal, mask)
    if dropout or return_lse:
        resolve().decline("attention", _WRITTEN_OUT)
        out, lse = _written_out(query, key, value, causal, mask, scale, dropout, return_lse)
    else:
        out = ATTENTION(query, key, value, causal, mask, scale)
    if spoilt is not None:
        wide = widened(out)
        spoilt = cast(spoilt, wide.dtype)
        out = cast(wide + spoilt, out.dtype)
        lse = None if lse is None else lse + spoilt.squeeze(-1).transpose([0, 2, 1])
    return (out, lse) if return_lse else out
