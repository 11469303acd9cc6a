"""Chooses the device and the backend, and keeps the reason for every fallback."""

from __future__ import annotations

import copyreg
from typing import Any

from vendor_layers.paddle_internals.devices import current_place
from vendor_layers.resolver.device import select_device
from vendor_layers.resolver.dispatcher import Dispatcher
from vendor_layers.resolver.registry import choose_backend


class _Dispatchers:
    """One for each device. The variables are read when it is made."""

    def __init__(self) -> None:
        self._by_device: dict[str, Dispatcher] = {}
        self._latest: tuple[Any, Dispatcher] | None = None

    def resolve(self) -> Dispatcher:
        """That of Paddle's current place."""
        if self._latest is None or self._latest[0] is not current_place():
            device = select_device()
            if (key := f"{device.type}:{device.index}") not in self._by_device:
                self._by_device[key] = Dispatcher(device, *choose_backend(device))
            self._latest = current_place(), self._by_device[key]
        return self._latest[1]

    def latest(self) -> Dispatcher | None:
        """The one last used, if any. Asking chooses no device and loads no backend."""
        return None if self._latest is None else self._latest[1]

    def close_communicators(self) -> None:
        for dispatcher in self._by_device.values():
            dispatcher.close_communicators()

    def reset(self) -> None:
        """Forget every choice and record, so that the variables are read again."""
        self.close_communicators()
        self._by_device, self._latest = {}, None


_all = _Dispatchers()
resolve, close_communicators, reset = _all.resolve, _all.close_communicators, _all.reset
latest = _all.latest


def _resolve_anew() -> Dispatcher:
    return resolve()


# An unpickled layer takes the backend of its new process.
copyreg.pickle(Dispatcher, lambda dispatcher: (_resolve_anew, ()))


def get_env_device() -> str:
    """The device's type: "cpu", "gpu", "rocm", "npu", "xpu" or a plug-in's."""
    return select_device().type


def release_memory() -> None:
    """Give the system back the memory that the backend keeps for reuse."""
    resolve().backend.release_memory()
