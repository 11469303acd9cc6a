"""What the plug-in asks of Python, and Python of it. Paddle loads both in mid-import."""

from __future__ import annotations

import ctypes
import functools
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from vendor_layers.core import settings
from vendor_layers.errors import UsageError
from vendor_layers.testing.emulator import ascend_kernels, cpu_fallbacks
from vendor_layers.testing.emulator.build import LIBRARY

calls: Counter[str] = Counter()
"""Forward calls in this process to each of the vendor's operators, and to `get_comm_name`."""

_plugin: Any = None
note_no_kernel = cpu_fallbacks.note


def host_waits() -> int:
    """How often this process has waited for work on the emulated device."""
    if _plugin is None:
        raise UsageError("No device is emulated. Use `vendor-layers run --emulate npu`.")
    return _plugin.emulator_host_waits()


def define_operators(namespace: dict[str, Any]) -> None:
    """Register the vendor's operators, and have Paddle write their functions, as its wheel does."""
    from paddle.utils.cpp_extension import extension_utils

    for name in extension_utils.load_op_meta_info_and_register_op(LIBRARY):
        exec(extension_utils._custom_api_content(name), namespace)


# The plug-in calls the rest by name.


def start() -> None:
    from paddle.base import libpaddle

    global _plugin
    _plugin = ctypes.CDLL(LIBRARY)
    _plugin.emulator_host_waits.restype = ctypes.c_uint64
    libpaddle.task.is_completed = _as_users_poll(libpaddle.task.is_completed)
    for kind in (libpaddle.CustomDeviceEvent, libpaddle.CustomDeviceStream):
        kind.query = _as_users_poll(kind.query)


def _as_users_poll(poll: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(poll)
    def marked(*arguments: Any) -> bool:
        _plugin.emulator_set_polling(True)
        try:
            return poll(*arguments)
        finally:
            _plugin.emulator_set_polling(False)

    return marked


def kernel_table() -> str:
    """A line for each kernel and dtype, which ends with the inputs that may stay on the host."""
    table = ascend_kernels.shipped()
    return "\n".join(
        " ".join([name, dtype, *map(str, table["host_inputs"].get(name, ()))])
        for name, dtypes in table["kernels"].items()
        for dtype in dtypes
    )


def chip() -> str:
    return _choice("VENDOR_LAYERS_EMULATED_CHIP", ("a2", "a3", "950", "910a"))


def attention_signature() -> str:
    return _choice("VENDOR_LAYERS_EMULATED_ATTENTION", ("2025", "2024"))


def _choice(variable: str, options: tuple[str, ...]) -> str:
    """The first option is the default."""
    value = settings.env_lower(variable) or options[0]
    if value not in options:
        raise UsageError(f"{variable}={value!r} is not known. Use one of {', '.join(options)}.")
    return value


def note_call(operator: str) -> None:
    if not operator.endswith("_grad"):
        calls[operator] += 1


def note_unwritten(operator: str, rule: str) -> None:
    warnings.warn(
        f"vendor_layers: {operator} needs {rule}. The card would return unwritten memory without "
        "an error, so the emulator returns NaN.",
        RuntimeWarning,
        stacklevel=3,
    )
