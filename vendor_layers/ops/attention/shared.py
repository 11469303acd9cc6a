"""Attention over a sequence that a group shares: the choice of a method, and the ring's set-up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from paddle import Tensor

from vendor_layers.backend import AttentionOptions
from vendor_layers.comm import calls
from vendor_layers.errors import UsageError
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.attention import blocks, masks, ring_plan, runs, segments, ulysses
from vendor_layers.ops.attention.ring import Ring
from vendor_layers.ops.attention.ring_plan import Layout
from vendor_layers.tensors.dtypes import dtype_name, require_local
from vendor_layers.tensors.views import join, narrow

RING, ULYSSES = METHODS = "ring", "ulysses"
_FEWEST_TOKENS = 1024  # on a rank. Below that, a ring's many small calls cost more than they save
_MOST_IMBALANCE = 1.25  # of the busiest rank's heads over the mean


class Choice(NamedTuple):
    method: str
    reason: str


def check_method(method: Any) -> None:
    if method is not None and method not in METHODS:
        raise UsageError(f'method must be "ring", "ulysses" or None to choose, not {method!r}.')


def choose(
    ranks: int, heads: int, key_heads: int, tokens: int, has_mask: bool, lacks_blocks: bool
) -> Choice:
    """`lacks_blocks` says that the backend's kernel would run under Ulysses, but not in a ring."""
    if lacks_blocks:
        return Choice(ULYSSES, "the backend's attention gives no log-sum-exp, which a ring needs")
    if heads < ranks:
        return Choice(RING, "there are more ranks than heads")
    most = max(stop - start for start, stop in ulysses.share_out_heads(heads, key_heads, ranks)[0])
    if most * ranks > _MOST_IMBALANCE * heads:
        return Choice(RING, "the heads do not divide evenly among the ranks")
    if has_mask:
        return Choice(ULYSSES, "there is a mask, with which a ring cannot balance its work")
    if tokens < _FEWEST_TOKENS * ranks:
        return Choice(ULYSSES, f"a rank has fewer than {_FEWEST_TOKENS:,} queries")
    return Choice(RING, "the sequence is long, and a ring needs less memory")


def note(peers: ParallelGroup, choice: Choice) -> None:
    """For `explain`."""
    peers.dispatcher.choices["attention over a group", choice.method, choice.reason] += 1


def attend(
    local: Callable[..., Any],
    peers: ParallelGroup,
    tensors: Sequence[Tensor],
    options: AttentionOptions,
    segment_ids: Tensor | None,
    return_lse: bool,
    method: str | None,
) -> Any:
    """`local(query, key, value, mask=, segment_ids=)` is the same attention on one rank."""
    (query, key, value), mask, dispatcher = tensors, options.mask, peers.dispatcher
    require_local("attention over a group", *tensors, mask, segment_ids)
    (batch, queries, heads, width), (_, keys, key_heads, _) = query.shape, key.shape
    if heads == 0:
        return local(*tensors, mask=None)
    lacks_blocks = isinstance(dispatcher.implementations["attention"], str)
    lacks_blocks &= not blocks.has_kernel()
    call = _describe(tensors, options, segment_ids is not None, method)
    told = peers.comm.share_integers(call, [queries, keys, int(lacks_blocks)])
    query_lengths, key_lengths, lacking = zip(*told, strict=True)
    totals = sum(query_lengths), sum(key_lengths)
    if mask is not None:
        _check_mask(mask, [batch, heads, *totals])
    if 0 in (batch, width, value.shape[3], *totals):
        choice = Choice(ULYSSES, "there is nothing to compute")
    elif method is not None:
        choice = Choice(method, "it was asked for")
    else:
        choice = choose(peers.degree, heads, key_heads, totals[0], mask is not None, any(lacking))
    note(peers, choice)
    ids = None if segment_ids is None else segments.of_whole_rows(segment_ids, peers, query_lengths)
    if choice.method == ULYSSES:
        whole_ids = None if ids is None else segments.on_host(ids)
        return ulysses.attend(local, peers, tensors, query_lengths, key_lengths, mask, whole_ids)
    if ids is not None:
        options = replace(options, documents=segments.documents_of(ids))
    layouts = ring_plan.consecutive(query_lengths), ring_plan.consecutive(key_lengths)
    return on_a_ring(peers, tensors, *layouts, options, return_lse)


def _describe(
    tensors: Sequence[Tensor], options: AttentionOptions, is_packed: bool, method: str | None
) -> bytes:
    """All that the ranks must have alike. Otherwise they could make other plans, or transfers
    of equal length that they could not tell apart."""
    query, key, value = tensors
    words = [
        f"{'packed ' * is_packed}attention, batch {query.shape[0]}",
        f"heads {query.shape[2]}/{key.shape[2]}x{key.shape[3]}/{value.shape[3]}",
        dtype_name(query.dtype),
        options.causal and "causal",
        options.window and f"window {options.window}",
        options.mask is not None and "mask",
        method,
    ]
    return calls.describe(", ".join(str(word) for word in words if word), "integers", (3,), ())


def _check_mask(mask: Tensor, scores: Sequence[int]) -> None:
    pairs = zip(reversed(list(mask.shape)), reversed(scores), strict=False)
    if mask.ndim not in (2, 4) or any(n not in (1, size) for n, size in pairs):
        raise UsageError(
            f"Over a group, the mask is that of the whole sequence: it must broadcast to "
            f"{list(scores)} (batch, heads, queries, keys). It has shape {list(mask.shape)}."
        )


def on_a_ring(
    peers: ParallelGroup,
    tensors: Sequence[Tensor],
    queries: Layout,
    keys: Layout,
    options: AttentionOptions,
    return_lse: bool = False,
) -> Any:
    """Ring attention for tokens that lie as `queries` and `keys` say, in any order.

    Args:
        tensors: This rank's query, key and value.
        options: Of the whole sequence.
    """
    query, key, value = tensors
    if options.mask is not None and options.mask.ndim == 2:
        options = replace(options, mask=options.mask.unsqueeze([0, 1]))
    spoilt = None
    if (options.causal or options.mask is not None) and _may_have_junk(peers, tensors):
        share = _share(peers, queries, keys)
        query, key, value, spoilt = masks.without_hidden_junk(query, key, value, options, share)
    found = Ring(peers.comm, queries, keys, options, return_lse)(query, key, value, options.mask)
    out, lse = found if return_lse else (found, None)
    return masks.finished(out, lse, spoilt)


def _may_have_junk(peers: ParallelGroup, tensors: Sequence[Tensor]) -> bool:
    """Alike on all ranks. An accelerator is not asked, since the host would wait for it."""
    if not tensors[0].place.is_cpu_place():
        return True
    filled = [x for x in tensors if 0 not in x.shape]
    is_wild = bool(filled) and not masks.are_tame(*filled)
    return peers.on_any_rank(is_wild, "the search for NaN in attention's inputs")


def _share(peers: ParallelGroup, queries: Layout, keys: Layout) -> masks.Share:
    def all_keys(flags: Tensor) -> Tensor:
        return runs.gathered(peers.comm, flags.transpose([2, 0, 1]), keys).transpose([1, 2, 0])

    def own(layout: Layout) -> Callable[[Tensor], Tensor]:
        mine = layout[peers.rank] or (range(0),)

        def cut(flags: Tensor) -> Tensor:
            flags = flags.expand([*flags.shape[:2], ring_plan.length(layout)])
            return join([narrow(flags, 2, run.start, run.stop) for run in mine], 2)

        return cut

    return masks.Share(ring_plan.length(queries), all_keys, own(queries), own(keys))
