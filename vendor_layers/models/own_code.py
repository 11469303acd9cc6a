"""Tells whether a user has put code of their own into one of our layers.

A path that passes the layers by is right only if they have not. A method is judged by where it was
written, since a script may well replace it before any of this is imported.
"""

from __future__ import annotations

from typing import Any

from vendor_layers.paddle_internals.layers import forward_hooks
from vendor_layers.parallel.tensor.adapters import adapted_forward

_PACKAGE = "vendor_layers."
_BASES = "paddle", "builtins"


class NeedsLayers(Exception):
    """The layers cannot be passed by. The message says why, for `explain`."""


def _is_ours(method: Any, homes: tuple[str, ...] = (_PACKAGE,)) -> bool:
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    return bool(getattr(method, "__globals__", {}).get("__name__", "").startswith(homes))


def has_own_hook(layer: Any) -> bool:
    """Ours, such as those that gather a sharded weight, do not count."""
    return not all(_is_ours(getattr(hook, "func", hook)) for hook in forward_hooks(layer))


def _methods(kind: type) -> dict[str, Any]:
    """All but those that it inherits from Paddle."""
    bases = (base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _BASES)
    members = {name: getattr(kind, name, None) for base in bases for name in vars(base)}
    return {name: member for name, member in members.items() if callable(member)}


class OwnCode:
    """It looks at each class once, so make a new one whenever the user's code may have run."""

    def __init__(self) -> None:
        self._names: dict[type, set[str] | None] = {}  # None if a method has been replaced

    def is_in(self, layer: Any) -> bool:
        """Whether its class or the layer itself replaces a method. An adapter does not count."""
        if (kind := type(layer)) not in self._names:
            methods = _methods(kind)
            is_plain = all(map(_is_ours, methods.values()))
            is_plain = is_plain and _is_ours(kind.__call__, (_PACKAGE, "paddle."))
            self._names[kind] = set(methods) if is_plain else None
        if (names := self._names[kind]) is None:
            return True
        own = vars(layer)
        return not all(_is_adapter(own[name], layer) for name in own.keys() & names)


def _is_adapter(method: Any, layer: Any) -> bool:
    return getattr(method, "func", None) is adapted_forward and method.args[0] is layer
