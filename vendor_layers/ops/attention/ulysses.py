"""Attention over a sequence that a group shares. The ranks trade tokens for heads, and back."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from vendor_layers.comm import Communicator
from vendor_layers.core.layout import Layout, Range
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.arguments import zeros_from
from vendor_layers.tensors.dtypes import cast, widened
from vendor_layers.tensors.function import Function, Saved
from vendor_layers.tensors.placement import TOKENS, Boundary
from vendor_layers.tensors.views import join, narrow, reshape, take_rows

_TOKENS, _HEADS = 1, 2
# How one tensor is shared out: each rank's number of tokens, and each rank's heads.
TradePlan = tuple[Sequence[int], Sequence[Range]]


def share_out_heads(heads: int, key_heads: int, degree: int) -> tuple[list[Range], list[Range]]:
    """Each rank's query heads, and the key heads that they read. Ranks may share a key head."""
    group, queries, keys = heads // key_heads, [], []
    layout = Layout((heads,), 0, kv_heads=key_heads)
    for rank in range(degree):
        ((start, stop),) = layout.ranges(degree, rank)
        is_idle = start == stop or not layout.owns(degree, rank)[0]
        queries.append((0, 0) if is_idle else (start, stop))
        keys.append((0, 0) if is_idle else (start // group, -(-stop // group)))
    return queries, keys


def _trade(
    comm: Communicator, outgoing: list[list[Tensor]], shapes: list[list[list[int]]]
) -> list[list[Tensor]]:
    """All tensors in one all-to-all. Both lists go by rank, and then by tensor."""
    flat = join([reshape(x, [math.prod(x.shape)]) for row in outgoing for x in row], 0)
    sent = [sum(math.prod(x.shape) for x in row) for row in outgoing]
    outgoing.clear()  # before room is made for what arrives
    arrived = comm.all_to_all(flat, sent, [sum(map(math.prod, row)) for row in shapes])
    sizes = (math.prod(shape) for row in shapes for shape in row)
    runs = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [[reshape(take_rows(arrived, *next(runs)), shape) for shape in row] for row in shapes]


def _resized(x: Tensor, tokens: int, heads: Range) -> list[int]:
    return [x.shape[0], tokens, heads[1] - heads[0], x.shape[3]]


def _to_heads(
    comm: Communicator, plans: Sequence[TradePlan], tensors: Sequence[Tensor]
) -> list[Tensor]:
    pairs, ranks = list(zip(tensors, plans, strict=True)), range(comm.size)
    arrived = _trade(
        comm,
        [[narrow(x, _HEADS, *heads[rank]) for x, (_, heads) in pairs] for rank in ranks],
        [[_resized(x, n[rank], heads[comm.rank]) for x, (n, heads) in pairs] for rank in ranks],
    )
    return [join(runs, _TOKENS) for runs in zip(*arrived, strict=True)]


def _to_tokens(
    comm: Communicator, plans: Sequence[TradePlan], tensors: Sequence[Tensor]
) -> list[Tensor]:
    pairs, ranks = list(zip(tensors, plans, strict=True)), range(comm.size)
    arrived = _trade(
        comm,
        [[narrow(x, _TOKENS, sum(n[:r]), sum(n[: r + 1])) for x, (n, _) in pairs] for r in ranks],
        [[_resized(x, n[comm.rank], heads[rank]) for x, (n, heads) in pairs] for rank in ranks],
    )
    by_tensor = zip(zip(*arrived, strict=True), plans, strict=True)
    return [_joined_heads(pieces, heads) for pieces, (_, heads) in by_tensor]


def _joined_heads(pieces: Sequence[Tensor], heads: Sequence[Range]) -> Tensor:
    """The gradients of a head that several ranks have read are summed."""
    found: dict[Range, Tensor] = {}
    for piece, span in zip(pieces, heads, strict=True):
        is_again = span in found and 0 not in piece.shape
        found[span] = widened(found[span]) + widened(piece) if is_again else piece
    return join([cast(found[span], pieces[0].dtype) for span in sorted(found)], _HEADS)


class _Trade(Function):
    """One node for all the tensors, so that backward cannot order them differently on a rank."""

    label = "ops.attention over a group"
    twice = True

    def __init__(self, comm: Communicator, plans: Sequence[TradePlan], for_heads: bool) -> None:
        self._comm, self._plans, self._for_heads = comm, plans, for_heads
        self.boundary = Boundary(comm.group, (TOKENS,), TOKENS)

    def forward(self, *inputs: Any) -> tuple[Any, Saved]:
        move = _to_heads if self._for_heads else _to_tokens
        outputs = move(self._comm, self._plans, [x.detach() for x in inputs])
        return (tuple(outputs) if len(outputs) > 1 else outputs[0]), ()

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor]:
        found = _Trade(self._comm, self._plans, not self._for_heads)(*grads)
        return found if len(grads) > 1 else [found]


def _own_mask(mask: Tensor, heads: Range) -> Tensor:
    if mask.ndim == 2 or mask.shape[1] == 1:
        return mask
    if heads[0] == heads[1]:
        return zeros_from([mask.shape[0], 0, *mask.shape[2:]], mask)
    return narrow(mask, 1, *heads)


def attend(
    local: Callable[..., Any],
    peers: ParallelGroup,
    tensors: Sequence[Tensor],
    query_lengths: Sequence[int],
    key_lengths: Sequence[int],
    mask: Tensor | None,
    segment_ids: Tensor | None,
) -> Any:
    """`local(query, key, value, mask=, segment_ids=)` is attention on one rank. The last two are
    the whole sequence's."""
    query, key, value = tensors
    own_queries, own_keys = share_out_heads(query.shape[2], key.shape[2], peers.degree)
    if mask is not None:
        mask = _own_mask(mask, own_queries[peers.rank])
    of_queries, of_keys = (query_lengths, own_queries), (key_lengths, own_keys)
    whole = _Trade(peers.comm, [of_queries, of_keys, of_keys], for_heads=True)(query, key, value)
    back = functools.partial(_Trade, peers.comm, [of_queries], for_heads=False)
    out = local(*whole, mask=mask, segment_ids=segment_ids)
    if isinstance(out, Tensor):
        return back()(out)
    lse = out[1].transpose([0, 2, 1]).unsqueeze(-1)
    return back()(out[0]), back()(lse).squeeze(-1).transpose([0, 2, 1])
