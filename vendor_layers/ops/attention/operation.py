"""Scaled dot-product attention."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import Replicate, Shard

from vendor_layers.backend import AttentionOptions, Refusal, recording
from vendor_layers.errors import UsageError
from vendor_layers.mesh.dropout import is_masking, masking
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.arguments import require_floats, zeros_from
from vendor_layers.ops.attention import (
    blocks,
    masks,
    packed_samples,
    pieces,
    portable,
    reference,
    ring_plan,
    samples,
    segments,
    shared,
)
from vendor_layers.ops.attention.ring import Ring
from vendor_layers.ops.declaration import Operation
from vendor_layers.ops.sharding import Strategy
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import widened
from vendor_layers.tensors.views import narrow

_LONGEST_WINDOW = 2**62  # kernels take 64-bit integers
_WRITTEN_OUT = Refusal(
    "with dropout or return_lse, a trained mask, a static graph or a Replay has the scores whole",
    "Leave dropout at 0 and return_lse off where you can.",
)


def check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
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


def check_window(window: Any, causal: bool) -> None:
    if window is None:
        return
    if isinstance(window, bool) or not isinstance(window, numbers.Integral) or int(window) < 1:
        raise UsageError(
            "window is how many keys a query sees, its own included: a whole number from 1, or "
            f"None for no limit. It got {window!r}."
        )
    if not causal:
        raise UsageError("window counts the keys up to a query's own, so it needs causal=True.")


def check_segments(query: Tensor, key: Tensor, segment_ids: Tensor | None) -> None:
    if segment_ids is None:
        return
    segments.check(segment_ids)
    (batch, queries), keys = query.shape[:2], key.shape[1]
    if queries != keys:
        raise UsageError(
            f"segment_ids needs as many queries as keys, not {queries} and {keys}. To decode "
            "against a cache, give each document a row of its own, or pass a mask."
        )
    if list(segment_ids.shape) != [batch, queries]:
        raise UsageError(
            f"segment_ids must have an id for each query, {[batch, queries]} (batch, tokens), not "
            f"{list(segment_ids.shape)}. Over a group, it is this rank's share, like the queries."
        )


def _strategies(
    ranks: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    return_lse: bool = False,
    **_: Any,
) -> list[Strategy]:
    check(query, key, value, mask)
    check_segments(query, key, segment_ids)

    def split(axis: int, mask_axis: int, keys: Any) -> Strategy:
        inputs = [Shard(axis), keys, keys]
        if mask is not None:
            broadcasts = mask.ndim == 2 or mask.shape[mask_axis] == 1
            inputs.append(Replicate() if broadcasts else Shard(mask_axis))
        if segment_ids is not None:
            inputs.append(Shard(0) if axis == 0 else Replicate())
        return Strategy(inputs, [Shard(axis), Shard(mask_axis)][: 1 + bool(return_lse)])

    found = [split(0, 0, Shard(0))]
    if key.shape[2] == query.shape[2] or key.shape[2] % ranks == 0:
        found.append(split(2, 1, Shard(2)))
    if key.shape[2] == 1:
        found.append(split(2, 1, Replicate()))
    return found


def _in_pieces(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Each piece runs on the backend's plain attention, if it has one."""
    # A recorded kernel would go on without the window once the cache has outgrown it.
    plain = ATTENTION if recording.active.get() is None else portable.attend
    return pieces.attend(lambda *call: [plain(*call)], query, key, value, options)[0]


ATTENTION = Operation(
    "attention",
    portable.attend,
    _strategies,
    tuple(samples.VARIANTS),
    samples.sample,
    reference.plain,
    family=samples.FAMILY,
    non_finite=("one_query", "one_key_head"),
    may_round=True,
)
# An operation of its own, so that a kernel which knows no documents or windows never gets any.
PACKED_ATTENTION = Operation(
    "packed_attention",
    _in_pieces,
    _strategies,
    tuple(packed_samples.VARIANTS),
    packed_samples.sample,
    reference.packed,
    family=packed_samples.FAMILY,
    may_round=True,
)


@ATTENTION.entry
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    group: Group | None = None,
    method: str | None = None,
) -> Any:
    """`softmax(query · key * scale + mask) · value`, on `[batch, sequence, heads, width]`.

    Consecutive query heads share a key-value head. A query that can see no key gives zeros.
    A hidden key or value has no effect on the result or a gradient, even if it is NaN. A bias
    of -1e4 or less hides it from a query that has another key to see.

    Args:
        causal: Hide later keys. The last query is aligned with the last key, as decoding needs.
        mask: Floats to add to the scores, or bools in which **True attends**, as in Paddle's
            `scaled_dot_product_attention`. It applies in addition to `causal`.
        segment_ids: Integers `[batch, tokens]`, for packed documents. A token attends only within
            its run of equal ids, so 0, 0, 1, 1, 0, 0 marks three documents. They are read on the
            host, and may be a CPU tensor on any device.
        window: How many keys a causal query sees, its own included.
        scale: `width ** -0.5` by default.
        dropout: The chance that a weight of the softmax is dropped. Pass 0 outside training.
        return_lse: Also return the log-sum-exp of each query's scores, before dropout:
            `[batch, heads, queries]`, at least float32, differentiable, and -inf with no key.
        group: The ranks that share the sequence. The inputs and results are this rank's run of it,
            of any length, and so is `segment_ids`. A mask is still the whole sequence's.
        method: How the group attends. With "ring", keys and values pass from rank to rank. With
            "ulysses", the ranks trade tokens for heads. By default one is chosen for each call,
            and `explain()` says which and why.
    """
    peers = None if group is None else ParallelGroup(group)
    is_shared = peers is not None and peers.degree > 1
    check(query, key, value, None if is_shared else mask)
    check_segments(query, key, segment_ids)
    check_window(window, causal)
    shared.check_method(method)
    if not isinstance(dropout, numbers.Real) or not 0 <= dropout < 1:
        raise UsageError(f"dropout must be at least 0 and less than 1, not {dropout!r}.")
    if is_shared or dropout:
        given = {"causal": causal, "window": window, "scale": scale, "return_lse": return_lse}
        again = partial(attention, dropout=dropout, **given)
        if dropout and not is_masking():  # here, since a rank with no heads draws nothing
            with masking(query):
                hidden = {"mask": mask, "segment_ids": segment_ids}
                return again(query, key, value, **hidden, group=group, method=method)
        if peers is not None and is_shared:
            scale = max(query.shape[3], 1) ** -0.5 if scale is None else float(scale)
            window = None if window is None else min(int(window), _LONGEST_WINDOW)
            options = AttentionOptions(bool(causal), mask, scale, None, window, float(dropout))
            tensors = query, key, value
            return shared.attend(again, peers, tensors, options, segment_ids, return_lse, method)
    batch, queries, heads, width = query.shape
    if 0 in query.shape or 0 in value.shape:
        out = zeros_from([batch, queries, heads, value.shape[3]], query, key, value, mask)
        if not return_lse:
            return out
        return out, zeros_from([batch, heads, queries], widened(query), key, mask) - math.inf
    scale = width**-0.5 if scale is None else float(scale)
    if mask is not None and mask.ndim == 2:
        mask = mask.unsqueeze([0, 1])
    options = AttentionOptions(bool(causal) and queries != 1, mask, scale, dropout=float(dropout))
    if segment_ids is not None or window is not None:
        key, value, options = narrowed(query, key, value, options, segment_ids, window)
    return attend(query, key, value, options, return_lse)


@PACKED_ATTENTION.entry
def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """`attention` with `segment_ids` or `window`, by the name that its kernels have."""
    return attention(
        query,
        key,
        value,
        causal=causal,
        mask=mask,
        segment_ids=segment_ids,
        window=window,
        scale=scale,
    )


def narrowed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    segment_ids: Tensor | None,
    window: int | None,
) -> tuple[Tensor, Tensor, AttentionOptions]:
    """Adds the documents and the window, unless they hide nothing. Drops keys before the window."""
    (batch, queries), keys, mask = query.shape[:2], key.shape[1], options.mask
    documents = None if segment_ids is None else segments.documents_of(segment_ids.numpy())
    if documents is not None and len(documents.lengths) > batch:
        options = replace(options, documents=documents)
    if window is None:
        return key, value, options
    window = min(int(window), _LONGEST_WINDOW)
    if recording.active.get() is None:  # or the keys are a cache, which is longer at each replay
        if (first := keys - queries - window + 1) > 0:
            key, value = narrow(key, 1, first, keys), narrow(value, 1, first, keys)
            mask = None if mask is None else masks.cut(mask, 3, first, keys)
        if window >= (key.shape[1] if documents is None else documents.longest):
            return key, value, replace(options, mask=mask)
    return key, value, replace(options, causal=True, mask=mask, window=window)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    return_lse: bool,
) -> Any:
    spoilt = lse = None
    hides = options.causal and query.shape[1] != 1  # a kernel keeps documents apart by itself
    if (hides or options.mask is not None) and not masks.are_tame(query, key, value):
        query, key, value, spoilt = masks.without_hidden_junk(query, key, value, options)
    if options.dropout or return_lse:
        out, lse = _with_statistics(query, key, value, options, return_lse)
    elif options.is_packed:
        out = PACKED_ATTENTION(query, key, value, options)
    else:
        out = ATTENTION(query, key, value, options.causal, options.mask, options.scale)
    return masks.finished(out, lse, spoilt)


def _with_statistics(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Attention with dropout, or with its log-sum-exp as `[batch, queries, heads, 1]`."""
    mask = options.mask
    if not blocks.has_kernel():
        blocks.note_if_portable()
    elif (
        not paddle.in_dynamic_mode()
        or recording.active.get() is not None
        or (mask is not None and not mask.stop_gradient and paddle.is_grad_enabled())
    ):
        resolve().decline("attention", _WRITTEN_OUT)
    else:
        queries, keys = (ring_plan.consecutive([x.shape[1]]) for x in (query, key))
        found = Ring(None, queries, keys, options, return_lse)(query, key, value, mask)
        return found if return_lse else (found, None)

    def written_out(*call: Any) -> Sequence[Tensor]:
        out, lse = portable.written_out(*call, options.dropout, return_lse)  # type: ignore[call-arg]
        return [out] if lse is None else [out, lse.transpose([0, 2, 1]).unsqueeze(-1)]

    out, *rest = pieces.attend(written_out, query, key, value, options)
    return out, rest[0] if rest else None
