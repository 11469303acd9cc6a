"""The memory that tensors hold on the emulated device, and the size of its card."""

from __future__ import annotations

import atexit
import ctypes
import sys

from vendor_layers.core import settings
from vendor_layers.core.byte_sizes import format_size, parse_size
from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UsageError
from vendor_layers.testing.emulator.build import LIBRARY

_plugin: ctypes.CDLL | None = None
_card_size: int | None = None


class _Usage(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("now", "since_reset", "ever"))


def memory_allocated() -> int:
    """The bytes that this process's tensors now hold on its current emulated device."""
    return _usage(_current_device()).now


def max_memory_allocated() -> int:
    """The most that `memory_allocated()` has been since the start, or since the last reset."""
    return _usage(_current_device()).since_reset


def reset_max_memory_allocated() -> None:
    """Start a new measurement of `max_memory_allocated()`, from what is allocated now."""
    _loaded().emulator_reset_peak(_current_device())


def set_card_size(size: int | str | None) -> None:
    """Give each of this process's emulated devices so many bytes, or a size such as "64GiB".

    A tensor that does not fit then raises a MemoryError. None removes the limit.
    """
    global _card_size
    if isinstance(size, str):
        size = parse_size("The card's size", size)
    size = None if size is None else whole_number("The card's size", size)
    _loaded().emulator_set_card_size(ctypes.c_uint64(size or 0))
    _card_size = size


def start() -> None:
    global _plugin
    _plugin = ctypes.CDLL(LIBRARY)
    set_card_size(settings.emulated_card_size())
    atexit.register(_print_peaks, settings.emulated() or "", _device_count())


def _loaded() -> ctypes.CDLL:
    if _plugin is None and settings.emulated():
        import paddle  # noqa: F401  (which loads the plug-in)
    if _plugin is None:
        raise UsageError("No device is emulated. Use `vendor-layers run --emulate npu`.")
    return _plugin


def _device_count() -> int:
    return int(settings.text("VENDOR_LAYERS_EMULATED_COUNT") or 0)


def _current_device() -> int:
    _loaded()
    import paddle

    kind, _, index = paddle.get_device().partition(":")
    if kind != settings.emulated():
        raise UsageError(
            f"The current device is {kind}, whose memory the emulator does not count. "
            f"Call paddle.set_device('{settings.emulated()}') first."
        )
    return int(index or 0)


def _usage(device: int) -> _Usage:
    usage = _Usage()
    _loaded().emulator_read_usage(device, ctypes.byref(usage))
    return usage


def _print_peaks(kind: str, count: int) -> None:
    """Those of the whole run, whatever has been reset."""
    card = f" of {format_size(_card_size)}" if _card_size else ""
    for device in range(count):
        if peak := _usage(device).ever:
            line = f"peak memory on {kind}:{device} (emulated): {format_size(peak)}{card}"
            print(f"vendor_layers: {line}.", file=sys.stderr)
