"""Chooses each rank's device. It imports Paddle only where there may be real accelerators."""

from __future__ import annotations

from typing import NamedTuple

from vendor_layers.core import settings
from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.installation import has_only_the_cpu


class _Accelerators(NamedTuple):
    """`labels` names each visible one, as CUDA_VISIBLE_DEVICES and the like do."""

    type: str
    labels: list[str]
    present: int


def _find_accelerators() -> _Accelerators | None:
    """None if the job runs on the CPU."""
    if settings.device() is None:
        if has_only_the_cpu():
            return None
        kind, count = settings.emulated(), settings.text("VENDOR_LAYERS_EMULATED_COUNT")
        if kind and count and not settings.text(f"{kind.upper()}_VISIBLE_DEVICES"):
            return _Accelerators(kind, list(map(str, range(int(count)))), int(count))
    from vendor_layers.paddle_internals.devices import launchers_labels, present_devices
    from vendor_layers.resolver.device import select_device

    kind = select_device().type
    if kind == "cpu":
        return None
    return _Accelerators(kind, launchers_labels(), present_devices()[kind])


def _indices(found: _Accelerators, ranks: int, devices: list[int] | None) -> list[int]:
    """Each rank's position among the visible devices."""
    index = (settings.device() or (None, None))[1]
    if index is not None and ranks > 1:
        raise UsageError(
            "VENDOR_LAYERS_DEVICE has an index, which would put every rank on one device. "
            f"Set it to {found.type}, and choose the indices with --devices."
        )
    if devices and set(found.labels).issuperset(map(str, devices)):
        return [found.labels.index(str(device)) for device in devices]
    indices = devices or (list(range(ranks)) if index is None else [index])
    count = min(len(found.labels), found.present)
    if max(indices) >= count:
        wanted = f"Device {max(indices)} is asked for" if devices or index is not None else ""
        raise UsageError(
            f"{wanted or f'{ranks} ranks need as many devices'}, and there are {count} of type "
            f"{found.type}. Use fewer ranks or lower indices, or set VENDOR_LAYERS_DEVICE=cpu."
        )
    return indices


def device_variables(ranks: int, devices: list[int] | None) -> list[dict[str, str]]:
    """For each rank, the variables from which Paddle takes its device and collective library."""
    found = _find_accelerators()
    if found is None:
        if devices and settings.emulated() is None:
            raise UsageError("--devices chooses accelerators, and the device is the CPU.")
        return [{"PADDLE_DISTRI_BACKEND": "gloo"}] * ranks
    kind = "gpu" if found.type == "rocm" else found.type
    library = {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": kind}
    return [
        {f"FLAGS_selected_{kind}s": str(index), **({} if kind in ("gpu", "xpu") else library)}
        for index in _indices(found, ranks, devices)
    ]
