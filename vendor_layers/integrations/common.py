"""What several patches share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.errors import UsageError
from vendor_layers.patching.wrappers import around
from vendor_layers.resolver import resolve

Function = Callable[..., Any]
Wrapper = Callable[[Function], Function]

# The library's attention layer whose forward is running, if any.
attention_layer: ContextVar[Any] = ContextVar("attention_layer", default=None)


def in_dynamic_mode(ours: Function) -> Wrapper:
    """As `around`, but static graphs keep the library's code."""

    def chosen(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if paddle.in_dynamic_mode():
            return ours(original, *args, **kwargs)
        return original(*args, **kwargs)

    return around(chosen)


@contextmanager
def overridden(config: Any, option: str, value: Any) -> Iterator[None]:
    """Not a copy: layers keep the config that they are given, and users change it later."""
    before = getattr(config, option)
    setattr(config, option, value)
    try:
        yield
    finally:
        setattr(config, option, before)


def fall_back(subject: str, refusal: Refusal) -> None:
    """Record that a patched function runs the library's own code for this call."""
    resolve().fallbacks.record(subject, refusal)


def only_the_library_fuses(operation: str) -> bool:
    """Whether a fused kernel that the model's config asks for beats our portable form."""
    dispatcher = resolve()
    if dispatcher.device == "cpu" or isinstance(dispatcher.implementations[operation], str):
        return False
    fall_back(operation, Refusal("the backend has no kernel, so the library's fused one runs"))
    return True


def remembered(tensor: Tensor, read: Callable[[Tensor], Any]) -> Any:
    """`read(tensor)`, once for all the layers of a forward pass: it waits for the device.

    `set_value` leaves no trace on a tensor, so a layer that asks again starts a new reading.
    """
    layer = attention_layer.get()
    if layer is None:
        return read(tensor)
    value, version, readers = vars(tensor).get("_vendor_layers_reading", (None, None, set()))
    if version != tensor.inplace_version or id(layer) in readers:
        value, readers = read(tensor), set()
    readers.add(id(layer))
    tensor._vendor_layers_reading = value, tensor.inplace_version, readers
    return value


def require_even_sequence(x: Tensor, degree: int) -> None:
    if x.ndim and x.shape[0] % degree:
        raise UsageError(
            f"Paddle's sequence parallel needs equal shares, but {x.shape[0]} rows (the sequence, "
            f"or batch size times sequence) do not divide among {degree} ranks. Pad the sequence "
            f"to a multiple of {degree}."
        )
