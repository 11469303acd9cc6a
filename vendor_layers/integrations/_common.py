"""What several patches share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.errors import UsageError
from vendor_layers.mpu.linear import autocast_dtype
from vendor_layers.resolver import resolve

Function = Callable[..., Any]
Wrapper = Callable[[Function], Function]


def in_dynamic_mode(ours: Function) -> Wrapper:
    """Makes a wrapper of `ours(original, *arguments)`. Static graphs keep the library's code."""

    def wrapper(original: Function) -> Function:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if paddle.in_dynamic_mode():
                return ours(original, *args, **kwargs)
            return original(*args, **kwargs)

        return patched

    return wrapper


def fall_back(subject: str, refusal: Refusal) -> None:
    """Record that a patched function runs the library's own code for this call."""
    resolve().fallbacks.record(subject, refusal)


def only_the_library_fuses(operation: str) -> bool:
    """Whether a fused kernel that the model's config asks for beats our portable form."""
    selection = resolve()
    if selection.device == "cpu" or isinstance(selection.implementations[operation], str):
        return False
    fall_back(operation, Refusal("the backend has no kernel, so the library's fused one runs"))
    return True


def without_autocast(wanted: bool = True) -> Any:
    """Keeps `auto_cast` from narrowing what a portable form computes in float32."""
    if wanted and autocast_dtype() is not None:
        return paddle.amp.auto_cast(False)
    return contextlib.nullcontext()


def remembered(tensor: Tensor, read: Callable[[Tensor], Any]) -> Any:
    """`read(tensor)`, once for all the layers that get this tensor: it waits for the device."""
    known = vars(tensor).setdefault("_vendor_layers_readings", {})
    key = (read, tensor.inplace_version, tensor.data_ptr())
    if key not in known:
        known.clear()
        known[key] = read(tensor)
    return known[key]


def require_even_sequence(x: Tensor, degree: int) -> None:
    if x.ndim and x.shape[0] % degree:
        raise UsageError(
            f"Paddle's sequence parallel needs equal shares, but {x.shape[0]} rows (the sequence, "
            f"or batch size times sequence) do not divide among {degree} ranks. Pad the sequence "
            f"to a multiple of {degree}."
        )
