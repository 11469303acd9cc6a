"""Parameters of `paddle.LazyGuard`, and changing a parameter's shape for all who hold it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase
from paddle.nn.initializer.kaiming import MSRAInitializer
from paddle.nn.initializer.lazy_init import lazy_init_helper
from paddle.nn.initializer.normal import NormalInitializer, TruncatedNormalInitializer
from paddle.nn.initializer.uniform import UniformInitializer
from paddle.nn.initializer.xavier import XavierInitializer

Start = Callable[[Tensor, Any], object]
_BLANK = "vendor_is_blank"
_BY_VALUE = NormalInitializer, TruncatedNormalInitializer, UniformInitializer
_BY_FANS = XavierInitializer, MSRAInitializer


@contextmanager
def lazily(is_on: bool = True) -> Iterator[None]:
    """As `LazyGuard`, whose exit would also end a guard around it."""
    helper = lazy_init_helper()
    before, helper._state = helper._state, is_on
    try:
        yield
    finally:
        helper._state = before


def is_lazy(parameter: Tensor) -> bool:
    return getattr(parameter, "_init_func", None) is not None and not parameter._is_initialized()


def initializer_of(parameter: Tensor) -> Any:
    """What `initialize` would call, as the initializer itself where it is one."""
    start = parameter._init_func
    return getattr(getattr(start, "func", None), "__self__", start)


def initialize_later(parameter: Tensor, start: Start) -> None:
    # Under a guard, calling an initializer itself would put the work off again.
    parameter.set_init_func(functools.partial(getattr(start, "forward", start)))


def replace_values(parameter: Tensor, values: Tensor) -> None:
    """`values` may have another shape and dtype. Its memory is taken over."""
    parameter._set_impl(values.detach())


def fill_later(parameter: Tensor, memory: Tensor) -> None:
    """Give a lazy one this memory, whose values are about to be loaded."""
    initialize_later(parameter, lambda *_: None)
    replace_values(parameter, memory)
    vars(parameter)[_BLANK] = True


def claim_blank(parameter: Tensor) -> bool:
    """True once after `fill_later`, when a load that fails would have no values to lose."""
    return vars(parameter).pop(_BLANK, False)


def replace_shape(parameter: Tensor, shape: Sequence[int], dtype: Any) -> None:
    """Of a lazy one."""
    parameter._set_impl(EagerParamBase(list(shape), dtype))


def keep_dtypes(layer: nn.Layer) -> None:
    """Have `paddle.amp.decorate` leave the layer's own parameters as they are."""
    layer._cast_to_low_precision = False


def for_runs_of_rows(initializer: Any, shape: Sequence[int]) -> Any:
    """One that draws a matrix, run by run, as `initializer` draws it whole on the CPU; or None."""
    is_known = type(initializer).__module__.startswith("paddle.")
    if not (is_known and isinstance(initializer, _BY_VALUE + _BY_FANS)) or initializer._seed:
        return None
    twin = copy.copy(initializer)
    if isinstance(twin, XavierInitializer):
        twin._fan_in, twin._fan_out = twin._fan_in or shape[0], twin._fan_out or shape[1]
    elif isinstance(twin, MSRAInitializer):
        twin._fan_in = twin._fan_in or shape[getattr(twin, "_mode", "fan_in") != "fan_in"]
    return twin
