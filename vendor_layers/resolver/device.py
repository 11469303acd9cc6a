"""Which device to run on: Paddle's current place, or the one that VENDOR_LAYERS_DEVICE names.

Build flags say what Paddle could drive, not what is there, so they never decide.
"""

from __future__ import annotations

import paddle

from vendor_layers.backend import Device
from vendor_layers.core import settings
from vendor_layers.errors import BackendError
from vendor_layers.paddle_internals.devices import gpu_type, present_devices


def current_device() -> Device:
    kind, _, index = paddle.get_device().partition(":")
    return Device(gpu_type() if kind == "gpu" else kind, int(index or 0))


def _require_launchers_choice(kind: str, index: int) -> None:
    given = settings.text(f"FLAGS_selected_{'gpu' if kind == 'rocm' else kind}s")
    if paddle.distributed.get_world_size() > 1 and given and given.split(",")[0] != str(index):
        raise BackendError(
            f"VENDOR_LAYERS_DEVICE has the index {index}, but the launcher gave this rank device "
            f"{given}, so several ranks would share one. Set it to {kind}, and choose the indices "
            "with --devices."
        )


def select_device() -> Device:
    """The current device, after moving Paddle to the requested one, if any."""
    current = current_device()
    requested = settings.device()
    if requested is None:
        return current
    name, index = requested
    present = present_devices()
    spellings = {kind.lower(): kind for kind in present}
    if "rocm" in present:
        spellings["gpu"] = "rocm"
    kind = spellings.get(name)
    if kind is None or (index or 0) >= present[kind]:
        wanted = name if index is None else f"{name}:{index}"
        available = ", ".join(
            kind if count == 1 else f"{kind}:0 to {kind}:{count - 1}"
            for kind, count in present.items()
        )
        raise BackendError(
            f"VENDOR_LAYERS_DEVICE={wanted}, but there is no such device. Available: {available}. "
            "Choose one of those, unset the variable, or install Paddle's build for that device."
        )
    if index is not None and kind != "cpu":
        _require_launchers_choice(kind, index)
    if kind != current.type or index not in (None, current.index):
        paddle_kind = "gpu" if kind == "rocm" else kind
        # Without an index, Paddle takes the one that its launcher gave this rank.
        plain = index is None or kind == "cpu"
        paddle.set_device(paddle_kind if plain else f"{paddle_kind}:{index}")
    return current_device()
