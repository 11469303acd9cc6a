"""What the operators share: counting, settings and argument checks.

Refusals are built-in exceptions, as the vendor's are, so that no caller comes to rely on ours.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import paddle

from vendor_layers import settings
from vendor_layers.errors import UsageError

_P = ParamSpec("_P")
_R = TypeVar("_R")

HALF_TYPES = (paddle.float16, paddle.bfloat16)
FLOAT_TYPES = (*HALF_TYPES, paddle.float32)

calls: Counter[str] = Counter()
"""Successful calls in this process, by operator name, and of `get_comm_name`."""


def custom_op(name: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Makes a function behave as a custom operator: device tensors only, and no auto_cast."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            for value in (*args, *kwargs.values()):
                if isinstance(value, paddle.Tensor) and not value.place.is_custom_place():
                    raise ValueError(f"{name} got a tensor on {value.place}. Move it to the NPU.")
            with paddle.amp.auto_cast(enable=False):
                result = function(*args, **kwargs)
            calls[name] += 1
            return result

        return run

    return decorate


def choice(variable: str, options: tuple[str, ...]) -> str:
    """The variable's value. The first option is the default."""
    value = settings.word(variable) or options[0]
    if value not in options:
        raise UsageError(f"{variable}={value!r} is not known. Use one of {', '.join(options)}.")
    return value


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_one_type(allowed: tuple[paddle.dtype, ...], **tensors: paddle.Tensor) -> None:
    types = [tensor.dtype for tensor in tensors.values()]
    require(
        types[0] in allowed and all(dtype == types[0] for dtype in types),
        f"{', '.join(tensors)} must have one dtype out of {_names(allowed)}, not {_names(types)}.",
    )


def uninitialised(dtype: paddle.dtype) -> paddle.Tensor:
    """An output that the real kernel never writes. NaN makes any use of it show."""
    return paddle.full([1], float("nan"), dtype)


def _names(types: tuple[paddle.dtype, ...] | list[paddle.dtype]) -> str:
    return ", ".join(str(dtype).removeprefix("paddle.") for dtype in types)
