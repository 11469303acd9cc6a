"""Keeps a second run of a function from updating its layers' running statistics again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from paddle import nn

from vendor_layers.paddle_internals.layer_state import State, put_state, state_of
from vendor_layers.patching.interception import intercepted

# A larger buffer is mostly a constant, such as a mask, and too costly to keep until backward.
_MOST_KEPT_VALUES = 1 << 16
# Outermost first: an inner checkpoint must keep the state that an outer one has lent.
_visitors: ContextVar[tuple[Callable[[Any], None], ...]] = ContextVar("visitors", default=())


@contextmanager
def _before_each_layer(function: Any, visit: Callable[[nn.Layer], None]) -> Iterator[None]:
    """`visit` gets each layer once, just before its first call."""
    seen: set[int] = set()

    def note(layer: Any) -> None:
        if isinstance(layer, nn.Layer) and id(layer) not in seen:
            seen.add(id(layer))
            visit(layer)

    def call(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        for visitor in visitors:
            visitor(layer)
        return original(layer, *args, **kwargs)

    token = _visitors.set(visitors := (*_visitors.get(), note))
    try:
        with intercepted(nn.Layer, "__call__", call):
            call(lambda _: None, getattr(function, "__self__", None))
            yield
    finally:
        _visitors.reset(token)


class LayerStates:
    """The state in which the first run of a function found its layers."""

    def __init__(self) -> None:
        self._first: dict[int, State] = {}

    def recording(self, function: Any) -> Any:
        def keep(layer: nn.Layer) -> None:
            small = {k: x for k, x in state_of(layer).items() if x.size <= _MOST_KEPT_VALUES}
            self._first[id(layer)] = {key: x.detach().clone() for key, x in small.items()}

        return _before_each_layer(function, keep)

    @contextmanager
    def replaying(self, function: Any) -> Iterator[None]:
        """The layers work on copies of that state, and get their own back afterwards."""
        present: list[tuple[nn.Layer, State]] = []

        def lend(layer: nn.Layer) -> None:
            present.append((layer, own := state_of(layer)))
            first = self._first.get(id(layer), {})
            put_state(layer, {k: first[k] if k in first else x.clone() for k, x in own.items()})

        try:
            with _before_each_layer(function, lend):
                yield
        finally:
            for layer, own in present:
                put_state(layer, own)
