"""The variables that put a rank on an emulated device.

Nothing here imports Paddle: a plug-in has to be in the environment before Paddle loads.
"""

from __future__ import annotations

import os
import re

from vendor_layers import settings
from vendor_layers.errors import UsageError
from vendor_layers.launch.plugin_build import EMULATOR, plugin_folder

_STAND_INS = EMULATOR / "stand_ins"
_MAX_DEVICES = 64
# Names that Paddle or VENDOR_LAYERS_DEVICE would not read as a plug-in's type.
_RESERVED = re.compile(r"auto|cpu|cuda|rocm|dcu|ipu|(gpu|xpu).*")


def environment(device: str, device_count: int) -> dict[str, str]:
    """The variables that give a new Python process `device_count` emulated devices.

    `device` is "npu", "mlu", "sdaa" or "gcu" (a plug-in with the vendor's operators), "xpu" (a
    stand-in `paddle_xpu` over CPU tensors) or any other plug-in type (a plug-in alone).
    `device_count` must exceed the highest device index in use. The first call for a plug-in
    compiles it, and raises BackendError if it cannot.
    """
    device = _device_type(device)
    if type(device_count) is not int or not 1 <= device_count <= _MAX_DEVICES:
        raise UsageError(
            f"Cannot emulate {device_count!r} devices. "
            f"Give a whole number from 1 to {_MAX_DEVICES}."
        )
    settings.timeout()  # The plug-in reads it too, but has no good way to refuse a bad value.
    variables = {
        "VENDOR_LAYERS_EMULATED": device,
        "VENDOR_LAYERS_EMULATED_COUNT": str(device_count),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if device == "xpu":
        variables |= {
            "CUSTOM_DEVICE_ROOT": "",
            "PADDLE_DISTRI_BACKEND": "gloo",
            "VENDOR_LAYERS_BACKEND": "xpu",
            # The launcher takes --devices only from a list of visible ones.
            "XPU_VISIBLE_DEVICES": ",".join(map(str, range(device_count))),
        }
    else:
        variables |= {
            "CUSTOM_DEVICE_ROOT": str(plugin_folder()),
            "PADDLE_DISTRI_BACKEND": "xccl",
            "PADDLE_XCCL_BACKEND": device,
            # The plug-in then sees each tensor come and go, as its check for missing waits needs.
            "FLAGS_free_idle_chunk": "1",
        }
    if (_STAND_INS / device).is_dir():
        paths = (str(_STAND_INS / device), settings.text("PYTHONPATH"))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return variables


def _device_type(device: object) -> str:
    name = device.strip().lower() if isinstance(device, str) else ""
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,30}", name):
        raise UsageError(
            f"{device!r} is not a device type. Use npu, xpu or a plug-in's type such as mlu: "
            "up to 31 letters, digits and underscores, starting with a letter, with no index."
        )
    if name != "xpu" and _RESERVED.fullmatch(name):
        raise UsageError(
            f"Cannot emulate {name!r}: the name is reserved for Paddle's built-in devices. "
            "Use npu, xpu or a plug-in's type such as mlu."
        )
    return name
