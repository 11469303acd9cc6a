"""Which devices there are, and which is in use."""

from __future__ import annotations

import paddle
from paddle.base import core
from paddle.base.framework import _current_expected_place_

current_place = _current_expected_place_  # the same object until the device is set again


def gpu_type() -> str:
    return "rocm" if paddle.is_compiled_with_rocm() else "gpu"


def launchers_labels() -> list[str]:
    """How Paddle's launcher names each visible device: as in CUDA_VISIBLE_DEVICES and the like."""
    from paddle.distributed.launch.context.device import Device

    return list(Device.parse_device().labels)


def present_devices() -> dict[str, int]:
    """How many devices of each type this process can really use."""
    counts = {"cpu": 1}
    if paddle.is_compiled_with_cuda():
        counts[gpu_type()] = core.get_cuda_device_count()
    if paddle.is_compiled_with_xpu():
        counts["xpu"] = core.get_xpu_device_count()
    for plugin in core.get_all_custom_device_type() or []:
        counts[plugin] = core.get_custom_device_count(plugin)
    return {kind: count for kind, count in counts.items() if count > 0}
