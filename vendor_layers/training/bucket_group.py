"""One reduction of some parameters over one group, in buckets.

Buckets reduce copies, and `finish` writes the results back. So a gradient that changes after its
bucket began costs a second all-reduce, and is never summed twice. Only the device knows of such a
change, so it is the device that leaves the gradients alone, until the host next has to wait.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable

import paddle
from paddle import Tensor

from vendor_layers.comm.quorum import Quorum
from vendor_layers.mesh.checksums import checksum
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.tensors.dtypes import cast
from vendor_layers.training.gradients import (
    FusedReduction,
    gradient_of,
    gradient_or_zeros,
    set_gradient,
)
from vendor_layers.training.observation import running

Run = list[Tensor]
_SECONDS_FOR_A_LATE_RANK = 2.0  # after which this step goes without overlap


def _fingerprint(run: Run) -> Tensor:
    """Of the values, since `clear_grad` and `set_value` leave no other trace on a tensor."""
    return paddle.concat([checksum(gradient_of(parameter)) for parameter in run])


class BucketGroup:
    """`buckets` holds its parameters in the order of backward, and `never_early` some ids.

    Attributes:
        is_stale: Until `confirm`, one float32: not 0 if `finish` has left the early buckets undone.
    """

    def __init__(
        self,
        peers: ParallelGroup,
        average: bool,
        buckets: Iterable[Run],
        never_early: Collection[int] = (),
    ) -> None:
        self.peers, self.average, self._carrier = peers, average, peers
        self.is_stale: Tensor | None = None
        self._quorum: Quorum | None = None
        self._never_early = never_early
        self._unconfirmed: list[Run] = []
        self._used: set[int] = set()
        self.buckets = [bucket for bucket in buckets if bucket]
        self._reset()

    def overlap_in(self, carrier: ParallelGroup) -> None:
        """Begin buckets during backward, in another group of the same ranks: the model's own
        collectives may fall between different buckets on different ranks."""
        self._carrier, self._quorum = carrier, Quorum(carrier.group, "the start of backward")
        carrier.comm.all_reduce(paddle.zeros([1]))  # a group's first call waits for all its ranks

    def _reset(self) -> None:
        # Fixed now, when all ranks are here: they need not all take part in each backward.
        self._queue = self._trainable(excepting=self._never_early)
        self._started: list[tuple[FusedReduction, Tensor]] = []
        self._all_take_part: bool | None = None
        self._added: set[int] = set()
        self._added_again: set[int] = set()

    def _trainable(self, excepting: Collection[int]) -> list[Run]:
        runs = (
            [p for p in b if not p.stop_gradient and id(p) not in excepting] for b in self.buckets
        )
        return [run for run in runs if run]

    def _start(self, run: Run) -> FusedReduction:
        return FusedReduction(run, self._carrier.comm, self.average)

    def start_early(self, parameter: Tensor) -> None:
        """After an addition to this gradient, begin each bucket that has had one to all of its."""
        (self._added_again if id(parameter) in self._added else self._added).add(id(parameter))
        # A device would wait for a bucket that another rank, with no batch, has yet to begin.
        if self._all_take_part is None and self._quorum is not None and running.depth:
            self._all_take_part = self._quorum.is_complete(_SECONDS_FOR_A_LATE_RANK)
            running.at_the_end += [self._start_the_rest] * self._all_take_part
        # In order, so that ranks whose gradients arrive differently still agree.
        for run in self._queue[len(self._started) :] if self._all_take_part else ():
            if not all(id(member) in self._added for member in run):
                break
            self._started.append((self._start(run), _fingerprint(run)))

    @paddle.no_grad()
    def _start_the_rest(self) -> None:
        """Those with a parameter that this rank has not used."""
        self._started += [
            (self._start(run), _fingerprint(run)) for run in self._queue[len(self._started) :]
        ]
        self._added.update(id(member) for run in self._queue for member in run)

    def finish(self, total_flag: Callable[[Tensor], Tensor] | None) -> list[Tensor]:
        """Reduce the gradients, and return their parameters. One that no rank has stays None.

        If buckets may have begun early, on any rank, `total_flag` sums a flag over all the ranks
        whose gradients meet these.
        """
        queue, started, again = self._queue if total_flag else [], self._started, self._added_again
        self._reset()
        later = self._trainable(excepting={id(parameter) for run in queue for parameter in run})
        members = [parameter for run in (*queue, *later) for parameter in run]
        if not members:
            return []
        reductions = [early for early, _ in started] + [*map(self._start, queue[len(started) :])]
        # The host does know of a second backward, so that costs no wait.
        mine = [n < len(started) and not again.isdisjoint(map(id, r)) for n, r in enumerate(queue)]
        mine += [gradient_of(parameter) is not None for parameter in members]
        flags = self.peers.each_on_any_rank(mine, "the search for unused parameters")
        if self._quorum is not None:
            self._quorum.next_turn()
        used = itertools.compress(members, flags[len(queue) :])
        self._used = {id(parameter) for parameter in used if not parameter.stop_gradient}
        is_current = [not is_outdated for is_outdated in flags[: len(queue)]]
        if total_flag and queue:
            pairs = itertools.compress(zip(started, queue, strict=False), is_current)
            changes = [(then != _fingerprint(run)).astype("float32") for (_, then), run in pairs]
            changes.append(paddle.zeros([1], "float32"))
            self.is_stale = total_flag(paddle.concat(changes).sum(keepdim=True))
            self._unconfirmed = list(itertools.compress(queue, is_current))
        for reduction, run, counts in zip(reductions, queue, is_current, strict=True):
            if counts:
                self._store(reduction, unless=self.is_stale)
            else:
                later.append(run)
        for run in later:
            self._store(self._start(run))
        return [parameter for parameter in members if not parameter.stop_gradient]

    def confirm(self, may_be_stale: bool) -> None:
        """Other reductions may have gone ahead meanwhile, which is harmless: sums commute."""
        is_stale, runs = self.is_stale, self._unconfirmed
        self.is_stale, self._unconfirmed = None, []
        for run in runs if may_be_stale and is_stale else ():
            self._store(self._start(run))

    def _store(self, reduction: FusedReduction, unless: Tensor | None = None) -> None:
        keeps_own = None if unless is None else (unless != 0).reshape([])
        for parameter, grad in reduction.wait():
            if id(parameter) not in self._used:
                continue
            if keeps_own is not None:
                own = cast(gradient_or_zeros(parameter), grad.dtype)
                grad = paddle.where(keeps_own.expand(grad.shape), own, grad)
            set_gradient(parameter, grad)
