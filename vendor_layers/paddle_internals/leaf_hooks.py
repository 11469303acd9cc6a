"""Who watches the additions to a leaf's gradient.

Paddle lists no tensor's hooks, but it numbers them in turn. So the next number, less those that we
have taken, is how many hooks others have registered.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from paddle import Tensor

MAIN_GRAD_HOOK = (
    "paddle.distributed.fleet.utils.mix_precision_utils.MixPrecisionLayer._update_main_grad_hook"
)
_HOOKS = "vendor_leaf_hooks"
_FIRST_NUMBERS = 16  # are used up at once, so that a fresh numbering shows as a lower number


class LeafHooks:
    """What we know of one leaf's gradient hooks.

    Attributes:
        before_write: To be called, once, before an addition that passes the hooks by.
        fills_main_grad: Whether one of the others' hooks is fleet's, which adds to `main_grad`.
    """

    def __init__(self, leaf: Tensor) -> None:
        self.leaf, self._ours = weakref.ref(leaf), 0
        self.before_write: Callable[[], None] | None = None
        self.fills_main_grad = False
        self._latest = -1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the leaf has no hooks

    def count_others(self, leaf: Tensor) -> int:
        """Those that have been removed count too. The leaf must not be frozen."""
        for _ in range(_FIRST_NUMBERS if self._latest < 0 else 0):
            leaf._remove_grad_hook(leaf._register_grad_hook(id))
            self._ours += 1
        leaf._remove_grad_hook(number := leaf._register_grad_hook(id))
        # `detach_` makes Paddle number them afresh, and then none of the hooks is ours.
        if number <= self._latest:
            self._ours, self._latest, self.fills_main_grad = 1, -1, False
            return self.count_others(leaf)
        self._ours, self._latest = self._ours + 1, number
        return number + 1 - self._ours

    def add_own(self, leaf: Tensor, hook: Callable[[Tensor], None]) -> None:
        """For a hook that does not read the gradient which it is given."""
        leaf._register_grad_hook(hook)
        self._ours += 1


def leaf_hooks(leaf: Tensor) -> LeafHooks:
    hooks = getattr(leaf, _HOOKS, None)
    if hooks is None or hooks.leaf() is not leaf:  # as when attributes have been copied
        setattr(leaf, _HOOKS, hooks := LeafHooks(leaf))
    return hooks


def around_accumulation(
    leaf: Tensor, before: Callable[[Tensor], None], after: Callable[[], None]
) -> int:
    """Hook each addition to the leaf's `grad`, even if it is frozen now. What `after` raises is
    lost, and a `main_grad` hook that was there first has added by the time of `before`. So has a
    linear layer that adds in place, which calls `LeafHooks.before_write` first.

    Returns how many gradient hooks others had given the leaf before.
    """
    frozen, leaf.stop_gradient = leaf.stop_gradient, False
    hooks = leaf_hooks(leaf)
    earlier = hooks.count_others(leaf)
    hooks.add_own(leaf, before)
    leaf._register_backward_hook(after)
    leaf.stop_gradient = frozen
    return earlier


def main_grad_hook_wrapper(make_hook: Callable[..., Any]) -> Callable[..., Any]:
    """For `MAIN_GRAD_HOOK`. A subclass that overrides it may do more than add, and is not noted."""

    @functools.wraps(make_hook)
    def _update_main_grad_hook(layer: Any, parameter: Tensor) -> Any:
        if type(layer)._update_main_grad_hook is _update_main_grad_hook:
            leaf_hooks(parameter).fills_main_grad = True
        return make_hook(layer, parameter)

    return _update_main_grad_hook
