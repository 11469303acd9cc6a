"""Values in tuples, lists and dicts. Paddle's helpers sort keys, and enter any sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

_CONSTANTS = (type(None), type(...), bool, int, float, complex, str, bytes, range)


def is_constant(value: Any) -> bool:
    """Whether it cannot change, and its type and `repr` say all about it."""
    return type(value) in _CONSTANTS or isinstance(value, np.number | np.bool_ | paddle.dtype)


def members(value: Any) -> Any:
    """What a nest holds, with a dict's keys first. None if `value` is no nest."""
    kind = type(value)
    if kind is dict:
        return [*value, *value.values()]
    if kind is slice:
        return value.start, value.stop, value.step
    is_named_tuple = kind.__bases__ == (tuple,) and "_fields" in vars(kind)
    return value if kind is list or kind is tuple or is_named_tuple else None


def leaves(value: Any) -> list[Any]:
    held = members(value)
    return [value] if held is None else [leaf for member in held for leaf in leaves(member)]


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A nest of the same form, with `function` applied to each leaf."""
    if (held := members(value)) is None:
        return function(value)
    new, kind = [mapped(function, member) for member in held], type(value)
    if kind is dict:
        return dict(zip(new, new[len(value) :], strict=False))
    if kind is slice:
        return slice(*new)
    return new if kind is list else tuple.__new__(kind, new)
