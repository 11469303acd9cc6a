"""Our one pair of hooks on a parameter's gradient.

A gradient that has been summed over a group, or unscaled, may be cleared before the next backward,
or added to. No one tells us which. So it gets a *fix-up*: a linear map back to the form in which
new gradients arrive, applied just before the next addition. On a cleared gradient it does nothing.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import paddle
from paddle import Tensor

from vendor_layers.mesh.checksums import checksum
from vendor_layers.mesh.records import has_reducer
from vendor_layers.paddle_internals import main_grad
from vendor_layers.paddle_internals.autograd import GRAD, watched_grad
from vendor_layers.paddle_internals.leaf_hooks import around_accumulation, leaf_hooks
from vendor_layers.patching.engine import install
from vendor_layers.training.gradients import gradient_of, squares
from vendor_layers.training.observation import Observation, running

HOOKS = "vendor_gradient_hooks"
tick = itertools.count(1).__next__  # orders this process's additions, finishes and steps
GradientFixup = Callable[[Tensor], None]  # changes a parameter's gradient in place


class Listener(Protocol):
    def after_addition(self, parameter: Tensor) -> None: ...


class Scatterer(Listener, Protocol):
    def refuse_assignment(self, parameter: Tensor) -> None: ...


class GradientHooks:
    """It holds its parameter and its listener weakly, or neither would ever be freed.

    Attributes:
        added_at: The `tick` of the latest addition.
        used_at: The `tick` of the latest update from the gradient.
        unattended: Called after each addition while no `GradientReducer` is at work.
        is_attended: Whether its gradient has ever been completed.
        scatterer: What takes each addition away, to the rank that keeps that gradient.
        observation: What backward has shown of the gradient.
    """

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)
        self._listener: weakref.ref[Listener] | None = None
        self._fixups: list[GradientFixup] = []
        self._error: Exception | None = None
        self.added_at = self.used_at = 0
        self.is_attended = False
        self.unattended: Callable[[Tensor], None] | None = None
        self.scatterer: weakref.ref[Scatterer] | None = None
        earlier = around_accumulation(parameter, self._before, self._after)
        self.observation = Observation(has_hooks=earlier > main_grad.uses_main_grad(parameter))
        install("gradient hooks", lambda: _PATCHES)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the parameter has no hooks

    @property
    def listener(self) -> Listener | None:
        return None if self._listener is None else self._listener()

    def listen(self, listener: Listener | None) -> None:
        self._listener = None if listener is None else weakref.ref(listener)

    def add_fixups(self, fixups: Sequence[GradientFixup]) -> None:
        parameter = self._parameter()
        if fixups and parameter is not None and gradient_of(parameter) is not None:
            self._drop_outdated_fixups(parameter)
            self._fixups += fixups
            leaf_hooks(parameter).before_write = self.apply_fixups
            if main_grad.uses_main_grad(parameter) and parameter.main_grad is not None:
                main_grad.before_next_addition(parameter, self._apply)

    def has_fixup(self, fixup: GradientFixup | None) -> bool:
        return fixup in self._fixups

    def drop_fixup(self, fixup: GradientFixup) -> None:
        self._fixups = [other for other in self._fixups if other is not fixup]

    def take_fixups(self) -> list[GradientFixup]:
        """For a gradient that is about to be set aside."""
        if self._fixups and getattr(parameter := self._parameter(), "main_grad", None) is not None:
            self._drop_outdated_fixups(parameter)
            main_grad.forget_next_addition(parameter)
        fixups, self._fixups = self._fixups, []
        return fixups

    def apply_fixups(self, but: GradientFixup | None = None) -> None:
        """Apply the fix-ups now, for a reduction of a gradient that nothing was added to."""
        if self._fixups and (parameter := self._parameter()) is not None:
            self._drop_outdated_fixups(parameter)
            kept = [fixup for fixup in self._fixups if fixup is but]
            self._fixups = [fixup for fixup in self._fixups if fixup is not but]
            self._apply()
            self._fixups = kept

    def _drop_outdated_fixups(self, parameter: Tensor) -> None:
        if getattr(parameter, "main_grad", None) is not None:
            self._fixups *= main_grad.awaits_addition(parameter)

    def _apply(self) -> None:
        fixups, self._fixups, parameter = self._fixups, [], self._parameter()
        if parameter is not None and gradient_of(parameter) is not None:
            with paddle.no_grad():
                for fixup in fixups:
                    fixup(parameter)

    def before_assignment(self, parameter: Tensor, value: Tensor) -> None:
        """In place of a gradient that is cleared or used, it is a new one. Else it is an edit."""
        is_used = self.used_at > self.added_at
        if is_used or (_is_blank(gradient_of(parameter)) and not _is_blank(value)):
            if self.scatterer is not None and (scatterer := self.scatterer()) is not None:
                scatterer.refuse_assignment(parameter)
            self.added_at, self._fixups = tick(), []

    def raise_kept_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _before(self, grad: Tensor) -> None:
        if self._error is not None:
            self.raise_kept_error()
        if self._fixups and not main_grad.uses_main_grad(self._parameter()):
            self._apply()

    def _after(self) -> None:
        self.added_at, parameter = tick(), self._parameter()
        self._fixups.clear()  # left only if `main_grad` is a new tensor
        try:
            seen = self.observation
            if seen.wants_values and seen.first_checksum is None and running.depth:
                with paddle.no_grad():
                    seen.first_checksum = checksum(gradient_of(parameter, skips_sparse=True))
            if self._listener is not None and (listener := self._listener()) is not None:
                listener.after_addition(parameter)
            if self.unattended is not None and not has_reducer(parameter):
                self.unattended(parameter)
            if self.scatterer is not None and (scatterer := self.scatterer()) is not None:
                self._fixups.clear()  # they are for the gradient that it takes
                scatterer.after_addition(parameter)
        except Exception as error:  # Paddle loses what this kind of hook raises
            self._error = error


def existing_hooks(parameter: Tensor) -> GradientHooks | None:
    return getattr(parameter, HOOKS, None)


def _is_blank(grad: Tensor | None) -> bool:
    return grad is None or 0 in grad.shape or not squares(grad).item()


def _notice_assignment(parameter: Tensor, value: Tensor) -> None:
    if (hooks := existing_hooks(parameter)) is not None and hooks.listener is not None:
        hooks.before_assignment(parameter, value)


noticing_grad = watched_grad(_notice_assignment)
_PATCHES = {
    GRAD: [{"patch_import": f"{__name__}.noticing_grad", "kind": "replace", "copies": False}]
}


def hooks_of(parameter: Tensor) -> GradientHooks:
    if (hooks := existing_hooks(parameter)) is None:
        setattr(parameter, HOOKS, hooks := GradientHooks(parameter))
    return hooks


def listener_of(parameter: Tensor) -> Listener | None:
    hooks = existing_hooks(parameter)
    return None if hooks is None else hooks.listener


def drop_copy(parameter: Tensor) -> None:
    """The fix-up of all but the first rank of a sum, which would count the gradient again."""
    if (grad := gradient_of(parameter)) is not None:
        grad.zero_()


def drop_tied_copy(parameter: Tensor) -> None:
    """Likewise after a pipeline's schedule has summed it between stages."""
    drop_copy(parameter)
