"""Chooses the device and the backend, and keeps the reason for every fallback."""

from __future__ import annotations

import copyreg
from typing import Any

from vendor_layers.paddle_internals.devices import current_place
from vendor_layers.resolver.device import select_device
from vendor_layers.resolver.dispatcher import Dispatcher
from vendor_layers.resolver.registry import choose_backend

_selections: dict[str, Dispatcher] = {}
_latest: tuple[Any, Dispatcher] | None = None


def resolve() -> Dispatcher:
    """The selection for Paddle's current place. The variables are read once for each device."""
    global _latest
    if _latest is not None and _latest[0] is current_place():
        return _latest[1]
    device = select_device()
    key = f"{device.type}:{device.index}"
    if key not in _selections:
        _selections[key] = Dispatcher(device, *choose_backend(device))
    _latest = (current_place(), _selections[key])
    return _selections[key]


# An unpickled layer takes the backend of its new process.
copyreg.pickle(Dispatcher, lambda dispatcher: (resolve, ()))


def get_env_device() -> str:
    """The device's type: "cpu", "gpu", "rocm", "npu", "xpu" or a plug-in's."""
    return select_device().type


def release_memory() -> None:
    """Give the system back the memory that the backend keeps for reuse."""
    resolve().backend.release_memory()


def close_communicators() -> None:
    for dispatcher in _selections.values():
        dispatcher.close_communicators()


def reset() -> None:
    """Forget every choice and record, so that the variables are read again."""
    global _latest
    close_communicators()
    _selections.clear()
    _latest = None
