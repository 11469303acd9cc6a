"""Optimizers' steps on complete gradients, which every rank takes or skips alike.

Several optimizers, and the reducers that share a scaler, may each step after one backward. That is
a *round*: it has one loss scale, one update of the scaler, and one norm for each model.
"""

from __future__ import annotations

import functools
import math
import warnings
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from paddle import Tensor, nn

from vendor_layers.errors import UsageError
from vendor_layers.mesh.records import record_of
from vendor_layers.paddle_internals import amp, optimizers
from vendor_layers.training import clipping, guards
from vendor_layers.training.clipping import Member, clip_factor
from vendor_layers.training.completion import Completion
from vendor_layers.training.gradients import scale_gradient
from vendor_layers.training.watch import Carry, listener_of, tick, watch_of


@dataclass
class _Round:
    """A gradient is `scale` times the true one, unless `factors` has another by its `id`."""

    scale: float
    scaler_state: Any
    began_at: int = field(default_factory=tick)
    overflowed: bool = False
    factors: dict[int, float] = field(default_factory=dict)
    steppers: WeakSet[Stepper] = field(default_factory=WeakSet)


_scalers_rounds: WeakKeyDictionary[Any, _Round] = WeakKeyDictionary()


class Stepper:
    """`norm` is the whole model's in this round, unscaled and before any clipping."""

    def __init__(self, completion: Completion) -> None:
        self._completion = completion
        self._round: _Round | None = None
        self._optimizers: set[int] = set()
        self._norm_taken_at = 0
        self._first_clip = 1.0
        self._rescales: dict[int, Carry] = {}
        self.norm = math.nan

    def finish(self) -> None:
        """Between the steps of a round there is nothing to do, and no carry is due yet."""
        completion = self._completion
        if not self._rescales or completion.has_additions_since(self._norm_taken_at):
            completion.finish()

    def clip(self, max_norm: float) -> float:
        clipping.check_limit(max_norm)
        self._complete()
        self._round, members = None, self._completion.members()
        (norm,) = clipping.whole_norms(
            self._completion.duties, members, [self._completion.duty], {}
        )
        if (factor := clip_factor(norm, max_norm)) != 1:
            for parameter, duty in members:
                if duty.record.is_clipped:
                    scale_gradient(parameter, factor)
        return norm

    def _complete(self) -> None:
        """Finish, unless the caller just has."""
        completion = self._completion
        completion.require_open()
        is_fresh = completion.finished_at > self._norm_taken_at
        if not is_fresh or completion.has_additions_since(completion.finished_at):
            completion.finish()
        self._norm_taken_at = tick()

    def step(self, optimizer: Any, max_norm: float | None, scaler: Any) -> bool:
        completion = self._completion
        completion.require_open()
        scaler = scaler if scaler is not None and scaler.is_enable() else None
        own = [p for group in optimizers.parameter_groups(optimizer) for p in group]
        _check(optimizer, own, max_norm, scaler)
        members = [*completion.members(), *self._outsiders(own)]
        current = self._continued_round(optimizer)
        is_first = current is None
        self._round = current = current or self._new_round(scaler)
        self._optimizers.add(id(optimizer))
        limits = _own_limits(optimizer, own)
        factors = {id(p): current.factors.get(id(p), current.scale) for p, _ in members}
        subsets = [completion.duty, *(subset for _, subset in limits)]
        norm, *own_norms = clipping.whole_norms(completion.duties, members, subsets, factors)
        if is_first:
            self.norm, self._first_clip = norm, clip_factor(norm, max_norm or math.inf)
        finite = math.isfinite(norm) and math.isfinite(self.norm)
        if finite:
            clip = self._first_clip if max_norm is None else clip_factor(self.norm, max_norm)
            pairs = zip(limits, own_norms, strict=True)
            clips = [(clip_factor(own_norm, limit), subset) for (limit, subset), own_norm in pairs]
            # The first step leaves the whole model unscaled and clipped, for whoever reads it next.
            chosen = {*map(id, own), *(completion.duty if is_first else ())}
            for parameter, duty in (member for member in members if id(member[0]) in chosen):
                key = id(parameter)
                wanted = [f for f, subset in [(clip, completion.duty), *clips] if key in subset]
                current.factors[key] = min([1.0, *wanted]) if duty.record.is_clipped else 1.0
                if current.factors[key] != factors[key]:
                    scale_gradient(parameter, current.factors[key] / factors[key])
            with optimizers.without_global_clips(optimizer):
                optimizer.step()
        elif scaler is None:
            warnings.warn("A gradient is not finite, so every rank skips this step.", stacklevel=5)
        if scaler is not None:
            current.overflowed |= not finite
            amp.update_scaler(scaler, current.scaler_state, current.overflowed)
            self._rescale_later(own, scaler, is_first, 1.0 if finite else current.scale)
        return finite

    def _continued_round(self, optimizer: Any) -> _Round | None:
        if self._round is None or id(optimizer) in self._optimizers:
            return None
        return None if self._completion.has_additions_since(self._round.began_at) else self._round

    def _new_round(self, scaler: Any) -> _Round:
        self._complete()
        self._optimizers.clear()
        if scaler is None:
            return _Round(1.0, None)
        shared = _scalers_rounds.get(scaler)
        if (
            shared is None
            or self in shared.steppers
            or self._completion.has_additions_since(shared.began_at)
        ):
            shared = _scalers_rounds[scaler] = _Round(
                amp.loss_scale(scaler), amp.scaler_state(scaler)
            )
        shared.steppers.add(self)
        return shared

    def _outsiders(self, own: list[Tensor]) -> list[Member]:
        """The optimizer's parameters that are not in the model."""
        found = []
        for parameter in (p for p in own if id(p) not in self._completion.duty):
            if isinstance(other := listener_of(parameter), Completion):
                if other.has_additions_since(other.finished_at):
                    other.finish()
                found.append((parameter, other.duty[id(parameter)]))
            else:
                duty = self._completion.duties.of(parameter.name, parameter, record_of(parameter))
                found.append((parameter, duty))
        return found

    def _rescale_later(self, own: list[Tensor], scaler: Any, is_first: bool, scale: float) -> None:
        """A gradient that no optimizer has used may go on accumulating, at the next loss scale."""
        used = set(map(id, own))
        for parameter in own:
            if carry := self._rescales.pop(id(parameter), None):
                watch_of(parameter).drop_carry(carry)
        if is_first:
            self._rescales.clear()
            for parameter, _ in self._completion.members():
                if id(parameter) not in used and not parameter.stop_gradient:
                    self._rescales[id(parameter)] = functools.partial(_rescale, scaler, scale)
                    watch_of(parameter).add_carries([self._rescales[id(parameter)]])


def _rescale(scaler: Any, old_scale: float, parameter: Tensor) -> None:
    scale_gradient(parameter, amp.loss_scale(scaler) / old_scale)


def _check(optimizer: Any, own: list[Tensor], max_norm: float | None, scaler: Any) -> None:
    """Before anything changes."""
    if not callable(getattr(optimizer, "step", None)):
        raise UsageError(
            f"step takes one optimizer, not {type(optimizer).__name__}. Call it for each."
        )
    if max_norm is not None:
        clipping.check_limit(max_norm)
    layers = optimizers.nesting(optimizer)
    for taker in (*layers, optimizers.clips(optimizer)[0]):
        guards.refuse_statistics(taker, own)
    if scaler is not None and any(amp.has_unscaled(scaler, layer) for layer in layers):
        raise UsageError(
            "scaler.unscale_ has already run, and reducer.step would unscale again. Leave it "
            "out: step also clips, to max_norm, and keeps the unscaled norm in grad_norm."
        )


def _own_limits(optimizer: Any, own: list[Tensor]) -> list[tuple[float, set[int]]]:
    """The limit of each `ClipGradByGlobalNorm` of the optimizer, and the ids that it covers."""
    shared, by_group = optimizers.clips(optimizer)
    apart = {id(parameter) for _, members in by_group for parameter in members}
    found = [(shared, set(map(id, own)) - apart), *((c, set(map(id, m))) for c, m in by_group)]
    return [(c.clip_norm, ids) for c, ids in found if isinstance(c, nn.ClipGradByGlobalNorm)]
