"""Ring attention: the queries stay, and the keys and values pass from rank to rank.

A ring of one rank is attention in blocks, which serves `dropout` and `return_lse`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from paddle import Tensor

from vendor_layers.backend import AttentionOptions
from vendor_layers.comm import Communicator
from vendor_layers.ops.attention import blocks, ring_plan
from vendor_layers.ops.attention.blocks import Sum
from vendor_layers.ops.attention.portable_blocks import at_least_some, finite_or_zero
from vendor_layers.ops.attention.ring_plan import Layout
from vendor_layers.ops.attention.runs import Kind, Run, joined, kinds_of, moved, split, with_length
from vendor_layers.ops.attention.tiles import Visibility
from vendor_layers.paddle_internals import random
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import cast
from vendor_layers.tensors.function import Function, Saved
from vendor_layers.tensors.placement import TOKENS, Boundary
from vendor_layers.tensors.views import contiguous, join

_MANY_VALUES = 1 << 20  # in a rank's result. From here, fresh pages cost little next to attention


def _cast(sums: Sequence[Sum], kinds: Sequence[Kind]) -> list[Run]:
    dtypes = [dtype for _, dtype in kinds]
    return [Run(each.tokens, list(map(cast, each.tensors, dtypes))) for each in sums]


class Ring(Function):
    """Call it with a query, a key, a value and the whole sequence's mask or None.

    Args:
        queries, keys: Where the caller has the tokens. The results are laid out like the queries.
        options: Of the whole sequence. Their mask is not used.
    """

    label = "ops.attention"
    remedy = 'Set VENDOR_LAYERS_BACKEND=native, and pass method="ulysses" over a group.'

    def __init__(
        self,
        comm: Communicator | None,
        queries: Layout,
        keys: Layout,
        options: AttentionOptions,
        return_lse: bool,
    ) -> None:
        self._comm, self._rank = comm, 0 if comm is None else comm.rank
        self._queries, self._keys, self._return_lse = queries, keys, return_lse
        seed = random.device_generator().random() if options.dropout else 0
        self._options = replace(options, mask=None, seed=seed)
        if comm is not None:
            self.boundary = Boundary(comm.group, (TOKENS,), TOKENS)

    def forward(self, *inputs: Any) -> tuple[Any, Saved]:
        query, key, value, mask = (None if x is None else x.detach() for x in inputs)
        assert query is not None and key is not None and value is not None
        lengths = map(ring_plan.length, (self._queries, self._keys))
        visibility = Visibility.of(self._options, query.shape[0], *lengths)
        trains_mask = self.needs[3]
        plan = ring_plan.plan(visibility, self._queries, self._keys, self._rank, not trains_mask)
        self._plan, self._blocks = plan, blocks.Blocks(self._options, trains_mask)
        self._of_query, self._of_keys = kinds_of([query]), kinds_of([key, value])
        blocks.note_if_portable()
        wide, leading = blocks.wide_dtype(query.dtype), query.shape[:3]
        kinds = [([*leading, value.shape[3]], query.dtype), *[([*leading, 1], wide)] * 2]
        self._blocks.mask = mask
        with without_autocast():
            queries = self._spread([query], self._queries, plan.queries)
            keys = self._spread([key, value], self._keys, plan.keys)
            results = _cast(self._attend(queries, keys, value.shape[3]), kinds)
            outputs = [Run(tokens, [out]) for tokens, (out, _, _) in results]
            if self._return_lse:
                outputs = [Run(n, [out, peak + total.log()]) for n, (out, peak, total) in results]
            kinds = kinds[: 1 + self._return_lse]
            out, *lse = joined(
                moved(self._comm, outputs, kinds, plan.queries, self._queries), kinds
            )
        self._blocks.mask = None
        # The result is kept as the caller has it, where the next layer keeps it too.
        saved = [mask, out.detach(), *(x for run in keys for x in run.tensors)]
        for (_, (own,)), (_, (_, peak, total)) in zip(queries, results, strict=True):
            saved += own, finite_or_zero(peak), at_least_some(total)
        return (out, *lse) if lse else out, tuple(saved)

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        plan, (mask, out, *rest) = self._plan, saved
        if self._comm is not None and self._comm.on_host and out.size >= _MANY_VALUES:
            # The later layers have just freed their activations into the backend's pool, and
            # what arrives here cannot be put there. It would come on top of their peak.
            resolve().backend.release_memory()
        tensors = iter(rest)
        keys = [Run(run, list(itertools.islice(tensors, 2))) for run in plan.keys[self._rank]]
        queries = self._with_results(tensors, [out, *(x.detach() for x in grads)])
        dquery = [Sum.of_gradients(Run(run.tokens, run.tensors[:1])) for run in queries]
        self._blocks.mask, dmask = mask, None
        if self.needs[3]:
            dmask = Sum(range(0), [mask.shape], blocks.wide_dtype(out.dtype))
        self._blocks.mask_gradient = dmask
        dkeys = self._differentiate(queries, keys, dquery)
        self._blocks.mask = self._blocks.mask_gradient = None
        del queries
        found = self._collected(dquery, self._of_query, plan.queries, self._queries)
        found += self._collected(dkeys, self._of_keys, plan.keys, self._keys)
        return *found, None if dmask is None else cast(dmask.tensors[0], mask.dtype)

    def _with_results(self, saved: Iterator[Tensor], given: Sequence[Tensor]) -> list[Run]:
        """The runs of queries as `Blocks.backward` takes them. `given` is laid out as the caller
        has it: the result, and the gradients."""
        runs = split(given, self._queries[self._rank])
        runs = moved(self._comm, runs, kinds_of(given), self._queries, self._plan.queries)
        return [
            Run(tokens, [next(saved), out, next(saved), next(saved), *grads])
            for tokens, (out, *grads) in runs
        ]

    def _attend(self, queries: Sequence[Run], keys: Sequence[Run], value_width: int) -> list[Sum]:
        sums = [Sum.of_results(run, value_width) for run in queries]
        for step, tasks in enumerate(self._plan.steps):
            arriving = self._pass_on(keys, self._of_keys, step)
            for own, seen, tiles in tasks:
                self._blocks.forward(tiles, queries[own], keys[seen], sums[own])
            keys = arriving()
        return sums

    def _differentiate(
        self, queries: Sequence[Run], keys: Sequence[Run], dquery: Sequence[Sum]
    ) -> list[Sum]:
        """The gradients of the keys follow them around the ring, one step behind."""
        kinds = [(shape, blocks.wide_dtype(x)) for shape, x in self._of_keys]
        at_home: list[Sum] = []
        following: Callable[[], list[Run]] = list
        for step, tasks in enumerate(self._plan.steps):
            arriving = self._pass_on(keys, self._of_keys, step)
            dkeys = [Sum.of_gradients(run) for run in keys]
            for own, seen, tiles in tasks:
                self._blocks.backward(tiles, queries[own], keys[seen], dquery[own], dkeys[seen])
            keys = arriving()
            _add(dkeys, following())
            del arriving, following  # which hold what they have sent and received
            if step == 0:
                at_home, following = dkeys, list
            else:
                following = self._pass_on(_cast(dkeys, kinds), kinds, step, returns=True)
        _add(at_home, following())
        return at_home

    def _pass_on(
        self, runs: Sequence[Run], kinds: Sequence[Kind], step: int, returns: bool = False
    ) -> Callable[[], list[Run]]:
        """Begin to send what belongs to this step's keys to the next rank, and to receive the
        like from the one before. After the last step it goes to its owner, if it `returns`."""
        is_last = step + 1 == len(self._plan.steps)
        if self._comm is None or (is_last and not returns):
            return list
        rank, ranks, distance = self._rank, self._comm.size, -step if is_last else 1
        source, destination = (rank - distance) % ranks, (rank + distance) % ranks
        coming = self._plan.keys[(source - step) % ranks]
        wait = self._comm.start_transfers(
            [(x, destination) for run in runs for x in run.tensors],
            [(with_length(shape, len(run)), x, source) for run in coming for shape, x in kinds],
        )

        def arrived() -> list[Run]:
            tensors = iter(wait())
            return [Run(run, list(itertools.islice(tensors, len(kinds)))) for run in coming]

        return arrived

    def _spread(self, tensors: Sequence[Tensor], source: Layout, target: Layout) -> list[Run]:
        """The runs are kept for backward, so none may be a view that holds on to other tokens."""
        runs = split(tensors, source[self._rank])
        if source != target:
            return moved(self._comm, runs, kinds_of(tensors), source, target, copies=True)
        copy = contiguous if len(runs) == 1 else lambda x: join([x], 1)
        return [Run(run.tokens, list(map(copy, run.tensors))) for run in runs]

    def _collected(
        self, sums: list[Sum], kinds: Sequence[Kind], source: Layout, target: Layout
    ) -> list[Tensor]:
        """It empties `sums`, to free them early."""
        runs = _cast(sums, kinds)
        sums.clear()
        runs = moved(self._comm, runs, kinds, source, target)
        return joined(runs, kinds)


def _add(sums: Sequence[Sum], runs: Sequence[Run]) -> None:
    for total, run in zip(sums, runs, strict=False):
        total.add(range(run.tensors[0].shape[0]), run.tokens, run.tensors)
