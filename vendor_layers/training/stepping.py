"""Optimizers' steps on complete gradients, which every rank takes or skips alike.

Several optimizers, and the reducers that share a scaler, may each step after one backward. That is
a *round*: it has one loss scale, one update of the scaler, and one norm for each model.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import PIPELINE
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import has_reducer, record_of
from vendor_layers.paddle_internals import amp, optimizers
from vendor_layers.training import clipping, optimizer_patches
from vendor_layers.training.automatic_sync import complete
from vendor_layers.training.clipping import Member, clip_factor
from vendor_layers.training.fused_update import scale_and_step
from vendor_layers.training.gradient_hooks import (
    GradientFixup,
    existing_hooks,
    hooks_of,
    listener_of,
    tick,
)
from vendor_layers.training.gradient_sync import GradientSync
from vendor_layers.training.gradients import (
    gradient_of,
    gradient_shape,
    scale_gradient,
    set_gradient,
    squares,
)
from vendor_layers.training.reduction_plan import ReductionPlan


@dataclass
class _Round:
    """A gradient is `scale` times the true one, unless `factors` has another by its `id`."""

    scale: float
    scaler_state: Any
    began_at: int = field(default_factory=tick)
    users: WeakSet[Stepper] = field(default_factory=WeakSet)  # all that the scaler has ever had
    overflowed: bool = False
    factors: dict[int, float] = field(default_factory=dict)
    steppers: WeakSet[Stepper] = field(default_factory=WeakSet)


_scalers_rounds: WeakKeyDictionary[Any, _Round] = WeakKeyDictionary()


class Stepper:
    """`norm` is the whole model's in this round, unscaled and before any clipping."""

    def __init__(self, sync: GradientSync) -> None:
        self._sync = sync
        self._round: _Round | None = None
        self._optimizers: set[int] = set()
        self._norm_taken_at = 0
        self._first_clip = 1.0
        self._fixups: dict[int, GradientFixup] = {}
        self.norm = math.nan

    def finish(self) -> None:
        if not self._is_between_steps():
            self._sync.finish()

    def _is_between_steps(self) -> bool:
        """Of a round. The gradients are complete and unscaled, and no fix-up is due yet."""
        return bool(self._fixups) and not self._sync.has_additions_since(self._norm_taken_at)

    def clip(self, max_norm: float) -> float:
        clipping.check_limit(max_norm)
        self._sync.require_open()
        if not self._is_between_steps():
            self._complete()
            self._round = None
        members = self._sync.members()
        (norm,) = self._norms(members, [self._sync.plan], {})
        if (factor := clip_factor(norm, max_norm)) != 1:
            for parameter, plan in members:
                if plan.record.is_clipped:
                    scale_gradient(parameter, factor)
        return norm

    def _norms(
        self, members: list[Member], subsets: list[Collection[int]], factors: dict[int, float]
    ) -> list[float]:
        """Alike on every rank. All are infinite if any rank has a gradient that is not finite.

        Reading them is the step's one wait for an accelerator, so the pending checks ride along.
        """
        sync = self._sync
        while True:
            mine = [clipping.own_squares(members, subsets, factors), *sync.pending_flags()]
            totals = sync.planner.total(paddle.concat(mine)).tolist()
            if sync.resolve_pending_flags(totals[len(subsets) :]):
                break
        squared = totals[: len(subsets)]
        return [math.sqrt(x) if math.isfinite(sum(squared)) else math.inf for x in squared]

    def _complete(self) -> None:
        """Finish, unless the caller just has. `_norms` must follow."""
        sync = self._sync
        sync.require_open()
        is_fresh = sync.finished_at > self._norm_taken_at
        if not is_fresh or sync.has_additions_since(sync.finished_at):
            sync.reduce()
        self._norm_taken_at = tick()

    def step(self, optimizer: Any, max_norm: float | None, scaler: Any) -> bool:
        sync = self._sync
        sync.require_open()
        scaler = scaler if scaler is not None and scaler.is_enable() else None
        own = optimizers.parameters_of(optimizer)
        _check(optimizer, own, max_norm, scaler)
        sync.meet()
        members = [*sync.members(), *self._outsiders(optimizer, own)]
        current = self._continued_round(optimizer)
        is_first = current is None
        self._round = current = current or self._new_round(scaler)
        self._optimizers.add(id(optimizer))
        limits = _own_limits(optimizer)
        if stages := sync.planner.axes.get(PIPELINE):
            clipping.require_as_many_norms(stages, len(limits))
        factors = {id(p): current.factors.get(id(p), current.scale) for p, _ in members}
        subsets: list[Collection[int]] = [sync.plan, *(subset for _, subset in limits)]
        norm, *own_norms = self._norms(members, subsets, factors)
        if is_first:
            self.norm, self._first_clip = norm, clip_factor(norm, max_norm or math.inf)
        finite = math.isfinite(norm) and math.isfinite(self.norm)
        if finite:
            clip = self._first_clip if max_norm is None else clip_factor(self.norm, max_norm)
            pairs = zip(limits, own_norms, strict=True)
            clips = [(clip_factor(own_norm, limit), subset) for (limit, subset), own_norm in pairs]
            # The first step leaves the whole model unscaled and clipped, for whoever reads it next.
            chosen = {*map(id, own), *(sync.plan if is_first else ())}
            changes = []
            for parameter, plan in (member for member in members if id(member[0]) in chosen):
                key = id(parameter)
                wanted = [f for f, subset in [(clip, sync.plan), *clips] if key in subset]
                current.factors[key] = min([1.0, *wanted]) if plan.record.is_clipped else 1.0
                if current.factors[key] != factors[key]:
                    changes.append((parameter, current.factors[key] / factors[key]))
            with optimizers.without_global_clips(optimizer), sync.stepping():
                scale_and_step(optimizer, changes)
        elif scaler is None:
            warnings.warn("A gradient is not finite, so every rank skips this step.", stacklevel=5)
        if scaler is not None:
            current.overflowed |= not finite
            amp.update_scaler(scaler, current.scaler_state, current.overflowed)
            for other in current.users - current.steppers:
                other.follow_scale(scaler, current.scale)
        self._fix_up_unused(own, scaler, is_first, None if finite else current.scale)
        return finite

    def _continued_round(self, optimizer: Any) -> _Round | None:
        if self._round is None or id(optimizer) in self._optimizers:
            return None
        return None if self._sync.has_additions_since(self._round.began_at) else self._round

    def _new_round(self, scaler: Any) -> _Round:
        self._complete()
        self._optimizers.clear()
        if scaler is None:
            return _Round(1.0, None)
        shared = _scalers_rounds.get(scaler)
        if (
            shared is None
            or self in shared.steppers
            or self._sync.has_additions_since(shared.began_at)
        ):
            users = WeakSet() if shared is None else shared.users
            shared = _Round(amp.loss_scale(scaler), amp.scaler_state(scaler), users=users)
            _scalers_rounds[scaler] = shared
        shared.steppers.add(self)
        shared.users.add(self)
        return shared

    def _outsiders(self, optimizer: Any, own: list[Tensor]) -> list[Member]:
        """The optimizer's parameters that are not in the model."""
        found, asked = [], set()
        complete([p for p in own if not has_reducer(p)], optimizer)
        for parameter in (p for p in own if id(p) not in self._sync.plan):
            if isinstance(other := listener_of(parameter), GradientSync):
                if other not in asked and other.has_additions_since(other.finished_at):
                    other.finish()
                asked.add(other)
                found.append((parameter, other.plan[id(parameter)]))
            else:
                plan = self._sync.planner.of(parameter.name, parameter, record_of(parameter))
                found.append((parameter, plan))
        return found

    def _fix_up_unused(
        self, own: list[Tensor], scaler: Any, is_first: bool, skipped_at: float | None
    ) -> None:
        """A gradient that no optimizer has used may go on accumulating, at the next loss scale.

        One that has overflowed starts again, since nothing may ever clear it.
        """
        used, members = set(map(id, own)), self._sync.members()
        for parameter, _ in members:
            if id(parameter) in used and not parameter.stop_gradient:
                hooks_of(parameter).used_at = tick()
            if is_first or id(parameter) in used:
                self._set_fixup(parameter, None)
        for parameter, plan in members if is_first else ():
            if id(parameter) in used or parameter.stop_gradient:
                continue
            if skipped_at is not None and _has_overflowed(parameter, plan):
                self._set_fixup(parameter, _discard)
            elif scaler is not None:
                self._set_fixup(parameter, functools.partial(_rescale, scaler, skipped_at or 1.0))

    def follow_scale(self, scaler: Any, old_scale: float) -> None:
        """Another reducer has updated the scaler, while this one may be accumulating."""
        for parameter, _ in self._sync.members():
            hooks = existing_hooks(parameter)
            is_new = hooks is not None and hooks.added_at > self._norm_taken_at
            if is_new and not hooks_of(parameter).has_fixup(self._fixups.get(id(parameter))):
                self._set_fixup(parameter, functools.partial(_rescale, scaler, old_scale))

    def _set_fixup(self, parameter: Tensor, fixup: GradientFixup | None) -> None:
        if earlier := self._fixups.pop(id(parameter), None):
            hooks_of(parameter).drop_fixup(earlier)
        if fixup is not None:
            self._fixups[id(parameter)] = fixup
            hooks_of(parameter).add_fixups([fixup])


def _has_overflowed(parameter: Tensor, plan: ReductionPlan) -> bool:
    grad = gradient_of(parameter)
    found = grad is not None and 0 not in grad.shape and not math.isfinite(squares(grad).item())
    for group in clipping.spread_of(plan.record, has_experts=False):
        found = ParallelGroup(group).on_any_rank(found, "a skipped step")
    return found


def _discard(parameter: Tensor) -> None:
    set_gradient(parameter, paddle.zeros(gradient_shape(parameter)))


def _rescale(scaler: Any, old_scale: float, parameter: Tensor) -> None:
    # For the sake of a reducer that has yet to take its step in the scaler's latest round.
    scale = _scalers_rounds[scaler].factors[id(parameter)] = amp.loss_scale(scaler)
    if scale != old_scale:
        scale_gradient(parameter, scale / old_scale)


def _check(optimizer: Any, own: list[Tensor], max_norm: float | None, scaler: Any) -> None:
    """Before anything changes."""
    if not callable(getattr(optimizer, "step", None)):
        raise UsageError(
            f"step takes one optimizer, not {type(optimizer).__name__}. Call it for each."
        )
    if max_norm is not None:
        clipping.check_limit(max_norm)
    layers = optimizers.nesting(optimizer)
    for taker in (*layers, *(clip for clip, _ in optimizers.clips(optimizer))):
        optimizer_patches.refuse_statistics(taker, own)
    if scaler is not None and any(amp.has_unscaled(scaler, layer) for layer in layers):
        raise UsageError(
            "scaler.unscale_ has already run, and reducer.step would unscale again. Leave it "
            "out: step also clips, to max_norm, and keeps the unscaled norm in grad_norm."
        )


def _own_limits(optimizer: Any) -> list[tuple[float, set[int]]]:
    """Paddle's `ClipGradByGlobalNorm` limits each parameter group's norm: these, by their ids."""
    found = optimizers.clips(optimizer)
    return [
        (c.clip_norm, set(map(id, m))) for c, m in found if isinstance(c, nn.ClipGradByGlobalNorm)
    ]
