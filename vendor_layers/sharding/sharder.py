"""Moves one model's gradients and parameters between the ranks that share them out."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import paddle
from paddle import Tensor, nn

from vendor_layers.comm.base import Pending
from vendor_layers.core.sharding_levels import PARAMETERS, STATE
from vendor_layers.errors import UnsupportedError
from vendor_layers.mesh.axes import EXPERT
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.portion import Portion
from vendor_layers.mesh.records import declare_portion, portion_of, record_of
from vendor_layers.paddle_internals import operators, runs
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.storage import has_value, note_change, shared_run
from vendor_layers.sharding import edits, partition, rounds
from vendor_layers.sharding.gathering import Gatherer
from vendor_layers.sharding.scattering import Scatterer, buckets, flattened
from vendor_layers.training import portions, replica_check
from vendor_layers.training.gradient_hooks import hooks_of

# In the order of their making, which all ranks share.
living: weakref.WeakValueDictionary[int, ModelSharder] = weakref.WeakValueDictionary()
_LEAST_ALONE = 2**18  # elements that are worth a broadcast of their own


@dataclass(frozen=True)
class Options:
    """Attributes:
    bucket: How many elements of whole gradients a rank may hold during backward.
    prefetches: Whether an accelerator gathers the next block while it computes this one.
    """

    level: str
    bucket: int
    prefetches: bool = True


class ModelSharder:
    """`shares` has each parameter with its group, and its owner there, or None for runs."""

    _made = 0  # unlike `len(living)`, it does not depend on when a rank collects its garbage

    def __init__(
        self,
        model: nn.Layer,
        group: Group,
        shares: Sequence[tuple[Tensor, Group, int | None]],
        options: Options,
    ) -> None:
        self._peers, self._options = ParallelGroup(group), options
        self._parameters = [parameter for parameter, *_ in shares]
        self._places = {id(parameter): place for place, parameter in enumerate(self._parameters)}
        self._weights = _bucket_shares(self._parameters, options.bucket)
        for parameter, holders, owner in shares:
            size = int(parameter.size)
            portion = Portion(options.level, size, holders, owner, weakref.ref(self))
            declare_portion(parameter, portion)
            if portion.is_run:
                runs.give_run(parameter, portion.length)
                portions.put_away(parameter)
        self._is_moving = options.level != STATE and bool(shares)
        self._scatterer = Scatterer(self._parameters, options.bucket)
        self._unreduced: dict[int, float] = {}
        self._arriving: dict[int, Pending] = {}
        self._reductions = self._cleared_at = self._steps = 0
        self._norms: Tensor | None = None
        self._is_in_backward = self._is_generating = False
        self.gatherer: Gatherer | None = None
        if options.level == PARAMETERS and shares:
            self.gatherer = Gatherer(model, self._parameters, self._fetch, self._put_away)
        for parameter in self._parameters if self._is_moving else ():
            hooks_of(parameter).scatterer = weakref.ref(self)
        self._number = ModelSharder._made = ModelSharder._made + 1
        living[self._number] = self

    @property
    def _is_checked(self) -> bool:
        return self._is_moving and replica_check.is_due(self._steps + 1)

    def run_backward(self, backward: Callable[[], None]) -> None:
        if not self._is_moving or self._is_in_backward:
            backward()
            return
        self._is_in_backward = True
        self._scatterer.begin_backward()
        try:
            if self.gatherer is not None:
                self.gatherer.begin_backward()
            backward()
            if self._unreduced:
                self._take_part(reduces=True)
        finally:
            self._is_in_backward, self._unreduced = False, {}
            with paddle.no_grad(), without_autocast():
                self._scatterer.end_backward()
            if self.gatherer is not None:
                self.gatherer.end_backward()
        self.note_gradients()

    def after_addition(self, parameter: Tensor) -> None:
        place = self._places[id(parameter)]
        self._unreduced[place] = self._weights[place]
        if self.gatherer is not None:
            self.gatherer.after_addition(parameter)
        if self._weights[place] and sum(self._unreduced.values()) >= 1:
            self._take_part(reduces=True)

    def refuse_assignment(self, parameter: Tensor) -> None:
        raise UnsupportedError(
            f"A new gradient was assigned to {parameter.name}, of which this rank keeps only its "
            "part of the ranks' average. Call backward, or use group_sharded_parallel's \"os\"."
        )

    def _take_part(
        self, wanted: Sequence[Tensor] = (), reduces: bool = False, is_busy: bool = True
    ) -> rounds.Round:
        """In one round, after any that the other ranks need for other models."""
        while ModelSharder._made > 1:
            turn = rounds.whose_turn(self._peers, self._number if is_busy else None)
            if turn is None or turn == self._number:
                break
            living[turn].serve()
        return self._exchange(wanted, reduces, is_busy)

    def serve(self) -> None:
        """In a round that only other ranks have asked for."""
        self._exchange((), reduces=False, is_busy=True)
        self._await_reductions()

    @paddle.no_grad()
    def _await_reductions(self) -> None:
        with without_autocast():
            self._scatterer.wait()

    @paddle.no_grad()
    def _exchange(self, wanted: Sequence[Tensor], reduces: bool, is_busy: bool) -> rounds.Round:
        places, members = [self._places[id(p)] for p in wanted], self._parameters
        agreed = rounds.agree(
            self._peers,
            len(members),
            places,
            self._unreduced,
            reduces,
            is_busy,
            self._is_generating,
        )
        with without_autocast():
            if agreed.unreduced:
                self._reductions, self._unreduced, self._norms = self._reductions + 1, {}, None
                self._scatterer.reduce([members[place] for place in agreed.unreduced])
            for place in agreed.wanted:
                run, portion = portions.held_values(members[place]), portion_of(members[place])
                assert portion is not None
                pending = ParallelGroup(portion.group).comm.start_all_gather(run.detach())
                if place in places:
                    self._arriving[place] = pending
                else:
                    pending()
        return agreed

    def _fetch(self, now: Sequence[Tensor], soon: Sequence[Tensor]) -> None:
        is_ahead = self._options.prefetches and not self._peers.comm.on_host
        candidates = [*now, *soon] if is_ahead else now
        wanted = [p for p in candidates if not has_value(p) and 0 not in p.shape]
        if wanted := [p for p in wanted if self._places[id(p)] not in self._arriving]:
            self._take_part(wanted)
        for parameter in now:
            pending = self._arriving.pop(self._places[id(parameter)], None)
            runs.restore(
                parameter, paddle.empty([0], parameter.dtype) if not pending else pending()
            )

    def drop_fetched(self, parameter: Tensor) -> None:
        if stale := self._arriving.pop(self._places[id(parameter)], None):
            stale()

    def _put_away(self, parameter: Tensor) -> None:
        if has_value(parameter):
            self.drop_fetched(parameter)  # there is one only if a write has made it whole
            portions.put_away(parameter)

    def before_read(self, parameter: Tensor) -> None:
        if self.gatherer is not None:
            self.gatherer.before_read(parameter)

    def gather_all(self, onto_host: bool) -> None:
        """Until the next update. On the host they stay only until they are next used."""
        if self.gatherer is None:
            return
        self.gatherer.is_pinned = not onto_host
        for parameter in self._parameters:
            if not onto_host and portions.is_parked(parameter):
                self._put_away(parameter)
            if not has_value(parameter):
                self._fetch([parameter], [])
            if onto_host:
                runs.move_to_host(parameter)

    @contextmanager
    def generating(self) -> Iterator[None]:
        needs_others = self.gatherer is not None and not self.gatherer.is_pinned
        self._is_generating = needs_others
        try:
            yield
        finally:
            self._is_generating = False
        while needs_others and self._take_part().is_generating:
            pass

    def meet(self) -> None:
        if not self._is_moving:
            return
        while not self._take_part(is_busy=False).is_last:
            pass
        self._await_reductions()
        edits.refuse_uneven_clearing(self._cleared_at, self._peers)
        self._refuse_own_clip()

    def check_loaded_state(self, state: Mapping[str, object]) -> None:
        edits.refuse_shared_state(state, self._parameters, self._peers)

    def note_clearing(self) -> None:
        self._cleared_at, self._norms = self._reductions, None

    def note_gradients(self) -> None:
        self._norms = edits.squared_norms(self._parameters) if self._is_checked else None

    def excuse_gradients(self) -> None:
        self._norms = None

    def _refuse_own_clip(self) -> None:
        if self._is_checked:
            before, self._norms = self._norms, edits.squared_norms(self._parameters)
            edits.refuse_own_clip(before, self._norms, self._peers)

    def drop_copies(self) -> None:
        """Before the runs change."""
        while self._arriving:
            self._arriving.popitem()[1]()
        if self.gatherer is not None:
            self.gatherer.release_all()

    def before_update(self) -> None:
        self._refuse_own_clip()
        self._steps, self._norms = self._steps + 1, None
        self.drop_copies()

    @paddle.no_grad()
    def after_update(self, parameters: Sequence[Tensor]) -> None:
        """Below the last level, each owner sends its new values to the others."""
        by_owner: dict[int, list[Tensor]] = {}
        for parameter in (p for p in parameters if id(p) in self._places and not p.stop_gradient):
            if (portion := portion_of(parameter)) and portion.owner is not None:
                by_owner.setdefault(portion.owner, []).append(parameter)
            else:
                note_change(parameter)
        with without_autocast():
            for owner, owned in by_owner.items():
                for bucket in buckets(owned, _LEAST_ALONE):
                    _share([p for p, _ in bucket], owner, ParallelGroup(bucket[0][1].group))


def _share(parameters: Sequence[Tensor], owner: int, peers: ParallelGroup) -> None:
    parts = [flattened(parameter.detach()) for parameter in parameters]
    joined = peers.comm.broadcast(parts[0] if len(parts) == 1 else paddle.concat(parts), owner)
    start = 0
    for parameter in parameters if peers.rank != owner else ():
        stop = start + int(parameter.size)
        parameter.copy_(operators.reshape(shared_run(joined, start, stop), parameter.shape), False)
        note_change(parameter)
        start = stop


def _bucket_shares(parameters: Sequence[Tensor], bucket: int) -> Mapping[int, float]:
    """How much of a bucket each gradient fills.

    A rank's experts may get no token. If they counted, it would not stop to reduce where the others
    do, and would wait for those in its next exchange of tokens. So the rest count for them.
    """
    records = list(map(record_of, parameters))
    sizes = list(map(partition.nominal_size, parameters, records))
    counted = [size * (EXPERT not in r.axes) for size, r in zip(sizes, records, strict=True)]
    scale = sum(sizes) / max(sum(counted), 1) / max(bucket, 1)
    return {place: size * scale for place, size in enumerate(counted)}
