"""Which tokens each rank of a ring works on, and the tiles of each of its steps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vendor_layers.core.layout import even_sizes
from vendor_layers.ops.attention.tiles import Tile, Visibility

Runs = tuple[range, ...]  # the tokens that one rank holds, in order. No run is empty
Layout = tuple[Runs, ...]  # by rank
_WORTH_MOVING = 0.9  # moving the tokens costs too, so it must save a tenth of the time


class Task(NamedTuple):
    """The tiles of one of this rank's runs of queries with one of the runs of keys at hand."""

    query_run: int
    key_run: int
    tiles: list[Tile]


class Plan(NamedTuple):
    """In step s, a rank has the keys of the rank that is s places before it.

    Attributes:
        queries, keys: Where the tokens are while the ring runs.
        steps: All ranks have as many. They end once no rank needs keys from further away.
    """

    queries: Layout
    keys: Layout
    steps: list[list[Task]]


def _runs(lengths: Sequence[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)])))


def length(layout: Layout) -> int:
    return sum(len(run) for runs in layout for run in runs)


def consecutive(lengths: Sequence[int]) -> Layout:
    return tuple((run,) if run else () for run in _runs(lengths))


def zigzag(tokens: int, ranks: int) -> Layout:
    """Rank r has the r-th run from the start and the r-th from the end, which see equally much."""
    runs = _runs(even_sizes(tokens, 2 * ranks))
    return tuple(tuple(filter(None, (runs[rank], runs[-1 - rank]))) for rank in range(ranks))


def work(visibility: Visibility, queries: Layout, keys: Layout) -> np.ndarray:
    """`[step, rank]`: how many pairs of a query and a key are computed."""
    (first, stop), ranks = visibility.spans(), len(queries)
    pairs = np.zeros((ranks, ranks), np.int64)
    for owner, runs in enumerate(keys):
        for run in runs:
            seen = (stop.clip(max=run.stop) - first.clip(min=run.start)).clip(min=0).sum(0)
            for rank, own in enumerate(queries):
                pairs[(rank - owner) % ranks, rank] += sum(
                    seen[x.start : x.stop].sum() for x in own
                )
    return pairs


@functools.lru_cache(maxsize=16)  # each layer asks for the same
def plan(visibility: Visibility, queries: Layout, keys: Layout, rank: int, packs: bool) -> Plan:
    """`queries` and `keys` are where the caller has the tokens. They stay there if that is even
    enough, as it is without `causal`, and with short documents or a short window."""
    ranks, count = len(queries), 1
    if ranks > 1:
        given = work(visibility, queries, keys)
        others = zigzag(visibility.queries, ranks), zigzag(visibility.keys, ranks)
        balanced = work(visibility, *others)
        if balanced.max(1).sum() < _WORTH_MOVING * given.max(1).sum():  # a step awaits its slowest
            (queries, keys), given = others, balanced
        count += int(np.flatnonzero(given.any(1)).max(initial=0))
    steps = []
    for step in range(count):
        pairs = itertools.product(enumerate(queries[rank]), enumerate(keys[(rank - step) % ranks]))
        tasks = (Task(i, j, visibility.tiles(own, seen, packs)) for (i, own), (j, seen) in pairs)
        steps.append([task for task in tasks if task.tiles])
    return Plan(queries, keys, steps)
