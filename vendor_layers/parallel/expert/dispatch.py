"""Takes tokens to the ranks that hold their experts, and brings the results back."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from paddle import Tensor

from vendor_layers.core.layout import even_range
from vendor_layers.mesh.collectives import all_to_all_rows, scale_gradient
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.moe import moe_token_permute, moe_token_unpermute
from vendor_layers.paddle_internals.operators import sent_to_device
from vendor_layers.parallel.expert.routing import Routes

# Takes rows that are sorted by this rank's experts, and the number for each.
Experts = Callable[[Tensor, Sequence[int]], Tensor]


def through_experts(
    tokens: Tensor, routes: Routes, peers: ParallelGroup, experts: Experts
) -> Tensor:
    """The weighted sum of each token's experts. The host waits once, to learn the counts."""
    taken = routes.taken.unsqueeze(0)
    counts = (peers.comm.all_gather(taken) if peers.degree > 1 else taken).numpy()
    rows, places = moe_token_permute(tokens, routes.experts, int(counts[peers.rank].sum()))
    if peers.degree > 1:
        rows = _on_their_ranks(rows, counts, peers, experts)
    else:
        rows = experts(rows, counts[0].tolist())
    return moe_token_unpermute(rows, places, routes.weights)


def _on_their_ranks(
    rows: Tensor, counts: np.ndarray, peers: ParallelGroup, experts: Experts
) -> Tensor:
    """`counts[r, e]` rows go from rank r to expert e."""
    held = [slice(*even_range(counts.shape[1], peers.degree, r)) for r in range(peers.degree)]
    mine = counts[:, held[peers.rank]]
    sent, received = [int(counts[peers.rank, run].sum()) for run in held], mine.sum(1).tolist()
    # An expert sees the tokens of all these data ranks, so its gradient must become their mean.
    # Scaling the rows, down and up again, costs less than scaling the weights' gradients.
    rows = scale_gradient(all_to_all_rows(rows, peers.comm, sent, received), peers.degree)
    if mine.shape[1] > 1:  # they arrive by rank, and then by expert
        ids = np.tile(np.arange(mine.shape[1]), peers.degree).repeat(mine.ravel())
        rows, places = moe_token_permute(rows, sent_to_device(ids, "int64"))
        rows = moe_token_unpermute(experts(rows, mine.sum(0).tolist()), places)
    else:
        rows = experts(rows, mine.sum(0).tolist())
    return all_to_all_rows(scale_gradient(rows, 1 / peers.degree), peers.comm, received, sent)
