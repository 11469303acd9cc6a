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
_NO_KERNEL = Refusal("the config asks for a fused kernel, but the backend has none")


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
    """Record that a patched function takes a slower path for this call."""
    resolve().fallbacks.record(subject, refusal)


def note_if_unfused(operation: str) -> None:
    """For a model whose config asks for a fused kernel. The library's own is never called."""
    dispatcher = resolve()
    if dispatcher.device != "cpu" and not isinstance(dispatcher.implementations[operation], str):
        fall_back(operation, _NO_KERNEL)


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
