"""Tensors of a run of a sequence's tokens, and how they move from one layout to another."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from vendor_layers.comm import Communicator
from vendor_layers.ops.attention.ring_plan import Layout, Runs
from vendor_layers.ops.attention.tiles import overlap
from vendor_layers.tensors.views import contiguous, join, narrow

Kind = tuple[list[int], Any]  # a tensor's shape, with any number of tokens, and its dtype


class Run(NamedTuple):
    """Tensors of `[batch, these tokens, heads, any]`."""

    tokens: range
    tensors: Sequence[Tensor]

    def at(self, rows: range, tokens: range) -> list[Tensor]:
        return [part_of(x, place_in(self.tokens, rows, tokens)) for x in self.tensors]


def place_in(run: range, rows: range, tokens: range) -> list[range]:
    return [rows, range(tokens.start - run.start, tokens.stop - run.start)]


def part_of(x: Tensor, place: Sequence[range]) -> Tensor:
    """`place` has a range for each of the leading axes."""
    if all(len(span) == size for span, size in zip(place, x.shape, strict=False)):
        return x
    starts, stops = [span.start for span in place], [span.stop for span in place]
    return paddle.slice(x, list(range(len(place))), starts, stops)


def kinds_of(tensors: Sequence[Tensor]) -> list[Kind]:
    return [(list(x.shape), x.dtype) for x in tensors]


def with_length(shape: Sequence[int], tokens: int) -> list[int]:
    return [shape[0], tokens, *shape[2:]]


def split(tensors: Sequence[Tensor], runs: Runs) -> list[Run]:
    """Views of a rank's tensors, whose tokens are these runs laid end to end."""
    if len(runs) == 1:
        return [Run(runs[0], tensors)]
    places = itertools.pairwise([0, *itertools.accumulate(map(len, runs))])
    return [
        Run(run, [narrow(x, 1, *place) for x in tensors])
        for run, place in zip(runs, places, strict=True)
    ]


def joined(runs: Sequence[Run], kinds: Sequence[Kind]) -> list[Tensor]:
    if not runs:
        return [paddle.zeros(with_length(shape, 0), dtype) for shape, dtype in kinds]
    each = zip(*(run.tensors for run in runs), strict=True)
    return [contiguous(parts[0]) if len(parts) == 1 else join(parts, 1) for parts in each]


def in_order(layout: Layout) -> list[tuple[range, int, int]]:
    """Every run with its rank, and its number among that rank's."""
    found = [(run, rank, n) for rank, runs in enumerate(layout) for n, run in enumerate(runs)]
    return sorted(found, key=lambda each: each[0].start)


def gathered(comm: Communicator, x: Tensor, layout: Layout) -> Tensor:
    """The whole sequence on every rank, for a small tensor with its tokens along axis 0."""
    lengths = [sum(map(len, runs)) for runs in layout]
    by_rank = comm.all_gather(contiguous(x), lengths)
    parts = []
    for run, rank, n in in_order(layout):
        start = sum(lengths[:rank]) + sum(map(len, layout[rank][:n]))
        parts.append(by_rank[start : start + len(run)])
    return join(parts, 0)


def moved(
    comm: Communicator | None,
    runs: list[Run],
    kinds: Sequence[Kind],
    source: Layout,
    target: Layout,
    copies: bool = False,
) -> list[Run]:
    """This rank's runs of `target`, from its runs of `source`. With `copies`, none is a view."""
    if comm is None or source == target:
        return runs
    rank, rows, held = comm.rank, range(kinds[0][0][0]), in_order(source)
    # Both sides go by the run that the tokens are for, and then by their place in it.
    sends = [
        (x, destination)
        for destination, wanted in enumerate(target)
        for tokens, run in itertools.product(wanted, runs)
        if destination != rank and (both := overlap(tokens, run.tokens))
        for x in run.at(rows, both)
    ]
    origins = [
        [(both, owner, n) for run, owner, n in held if (both := overlap(tokens, run))]
        for tokens in target[rank]
    ]
    receives = [
        (with_length(shape, len(both)), dtype, owner)
        for both, owner, _ in itertools.chain(*origins)
        for shape, dtype in kinds
        if owner != rank
    ]
    arrived = iter(comm.start_transfers(sends, receives)())

    def piece(tokens: range, owner: int, n: int) -> Run:
        if owner != rank:
            return Run(tokens, list(itertools.islice(arrived, len(kinds))))
        own = runs[n].at(rows, tokens)
        return Run(tokens, [join([x], 1) for x in own] if copies else own)

    found = [list(itertools.starmap(piece, parts)) for parts in origins]
    return [
        pieces[0] if len(pieces) == 1 else Run(tokens, joined(pieces, kinds))
        for tokens, pieces in zip(target[rank], found, strict=True)
    ]
