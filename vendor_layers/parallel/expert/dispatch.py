"""Takes tokens to the ranks that hold their experts, and brings the results back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.core.layout import even_range
from vendor_layers.mesh.collectives import scale_gradient
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.arguments import zeros_from
from vendor_layers.ops.moe import PERMUTE, moe_token_unpermute, sorted_slots
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.operators import sent_to_device
from vendor_layers.parallel.expert.routing import Routes
from vendor_layers.parallel.expert.steps import (
    Start,
    as_one_step,
    transferred,
    transferred_during,
)
from vendor_layers.tensors import substitutes
from vendor_layers.tensors.dtypes import cast, widened
from vendor_layers.tensors.function import Map, Mapping
from vendor_layers.tensors.views import take_rows, view

# Takes rows that are sorted by this rank's experts, and the number for each.
Experts = Callable[[Tensor, Sequence[int]], Tensor]


def _rows_at(sources: Tensor, x: Tensor) -> Tensor:
    return PERMUTE(x, sources) if sources.shape[0] else zeros_from([0, x.shape[1]], x)


class Dispatch:
    """One call's way to the experts and back. `counts[r, e]` rows go from rank r to expert e.

    Attributes:
        there, back: Start the collective that brings the tokens, and its transpose.
        counts: The rows for each of this rank's experts.
    """

    there: Start
    back: Start

    def __init__(self, routes: Routes, counts: np.ndarray, peers: ParallelGroup) -> None:
        experts, ranks = counts.shape[1], range(peers.degree)
        self._held = [slice(*even_range(experts, peers.degree, rank)) for rank in ranks]
        self._arriving = counts[:, self._held[peers.rank]]
        self.counts: list[int] = self._arriving.sum(0).tolist()

    def outgoing(self, tokens: Tensor) -> Tensor:
        return tokens

    def by_expert(self, arrived: Tensor) -> Tensor:
        raise NotImplementedError

    def returning(self, results: Tensor) -> Tensor:
        raise NotImplementedError

    def by_token(self, returned: Tensor) -> Tensor:
        return returned


class AllToAll(Dispatch):
    """A copy of each token goes to each of its experts. The token's own rank sums the results."""

    def __init__(self, routes: Routes, counts: np.ndarray, peers: ParallelGroup) -> None:
        super().__init__(routes, counts, peers)
        sent = [int(counts[peers.rank, run].sum()) for run in self._held]
        sources, self._places = sorted_slots(routes.experts.flatten(), routes.experts.shape[1])
        self._sources, self._weights = take_rows(sources, 0, sum(sent)), routes.weights
        self._regroup: tuple[Map, Map] | None = None
        if peers.degree > 1:
            comm, received = peers.comm, self._arriving.sum(1).tolist()
            self.there = lambda rows: comm.start_all_to_all(rows, sent, received)
            self.back = lambda rows: comm.start_all_to_all(rows, received, sent)
            self._regroup = self._by_expert_and_by_rank()

    def _by_expert_and_by_rank(self) -> tuple[Map, Map]:
        """The rows arrive sorted by rank, and only then by expert."""
        ranks, held = self._arriving.shape
        if held < 2 or not any(self.counts):
            return view, view
        ids = np.tile(np.arange(held), ranks).repeat(self._arriving.ravel())
        order = np.argsort(ids, kind="stable")
        there, back = (sent_to_device(places, "int64") for places in (order, order.argsort()))
        return partial(_rows_at, there), partial(_rows_at, back)

    def outgoing(self, tokens: Tensor) -> Tensor:
        return as_one_step(partial(_rows_at, self._sources), tokens)

    def by_expert(self, arrived: Tensor) -> Tensor:
        return arrived if self._regroup is None else Mapping(*self._regroup)(arrived)

    def returning(self, results: Tensor) -> Tensor:
        return results if self._regroup is None else Mapping(*self._regroup[::-1])(results)

    def by_token(self, returned: Tensor) -> Tensor:
        return as_one_step(moe_token_unpermute, returned, self._places, self._weights)


class AllGather(Dispatch):
    """Every rank gets every token, and picks its experts'. A reduce-scatter sums the results."""

    def __init__(self, routes: Routes, counts: np.ndarray, peers: ParallelGroup) -> None:
        super().__init__(routes, counts, peers)
        (tokens, top_k), comm = routes.experts.shape, peers.comm
        sizes = peers.tell(tokens, "an all-gather of tokens for experts")
        self.there = lambda rows: comm.start_all_gather(rows, sizes)
        self.back = lambda rows: comm.start_reduce_scatter(rows, sizes)
        self._weights = transferred(routes.weights, self.there, self.back)
        # Sorted by expert, the choices of this rank's experts are one run.
        slots = sorted_slots(comm.all_gather(routes.experts, sizes).flatten(), 1)[0]
        first = int(counts[:, : self._held[peers.rank].start].sum())
        self._slots = self._sources = take_rows(slots, first, first + sum(self.counts))
        if any(self.counts):
            owners = sent_to_device(np.arange(sum(sizes)).repeat(top_k), "int32")
            self._sources = paddle.gather(owners, self._slots).astype("int64")

    def by_expert(self, arrived: Tensor) -> Tensor:
        return as_one_step(partial(_rows_at, self._sources), arrived)

    def returning(self, results: Tensor) -> Tensor:
        return as_one_step(self._weighted_sums, results, self._weights)

    def _weighted_sums(self, results: Tensor, weights: Tensor) -> Tensor:
        """Not by `moe_token_unpermute`, which may hold a row for every choice of every rank."""
        tokens, sources = weights.shape[0], self._sources
        if not any(self.counts):
            return zeros_from([tokens, results.shape[1]], results, weights)
        summing = Mapping(
            lambda rows: substitutes.add_rows(rows, sources, tokens), partial(_rows_at, sources)
        )
        with without_autocast():
            wide = widened(results)
            own = substitutes.select_rows(weights.reshape([-1, 1]), self._slots)
            return cast(summing(wide * cast(own, wide.dtype)), results.dtype)


DISPATCHERS: dict[str, type[Dispatch]] = {"all_to_all": AllToAll, "all_gather": AllGather}


def through_experts(
    tokens: Tensor,
    routes: Routes,
    peers: ParallelGroup,
    dispatcher: str | None,
    experts: Experts,
    shared: tuple[Map, Map] | None,
) -> tuple[Tensor, Tensor | None]:
    """The weighted sum of each token's experts. The host waits once, to learn the counts.

    `shared` is the shared expert in two halves, one for the time of each transfer. Its result is
    the second.
    """
    taken, kind = routes.taken.unsqueeze(0), DISPATCHERS["all_to_all"]
    if peers.degree > 1:
        usual = "all_to_all" if peers.comm.has_all_to_all else "all_gather"
        taken, kind = peers.comm.all_gather(taken), DISPATCHERS[dispatcher or usual]
    way = kind(routes, taken.numpy(), peers)

    def move(x: Tensor, half: int, other: Tensor) -> tuple[Tensor, Tensor]:
        if peers.degree == 1:
            return x, other if shared is None else shared[half](other)
        there, back = (way.back, way.there) if half else (way.there, way.back)
        if shared is None:
            return transferred(x, there, back), other
        return transferred_during(x, there, back, shared[half], other)

    arrived, inner = move(way.outgoing(tokens), 0, tokens)
    # An expert sees the tokens of all these data ranks, so its gradient must become their mean.
    # Scaling the rows, down and up again, costs less than scaling the weights' gradients.
    results = experts(scale_gradient(way.by_expert(arrived), peers.degree), way.counts)
    returned, extra = move(way.returning(scale_gradient(results, 1 / peers.degree)), 1, inner)
    return way.by_token(returned), None if shared is None else extra
