"""What the plug-in asks of Python, and Python of it. Paddle loads both in mid-import."""

from __future__ import annotations

import ctypes
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from vendor_layers.core import settings
from vendor_layers.errors import UsageError
from vendor_layers.testing.emulator import chips, cpu_fallbacks, memory, tables, unwritten
from vendor_layers.testing.emulator.build import LIBRARY

calls: Counter[str] = Counter()
"""Forward calls in this process to each of the vendor's fused operators, and to `get_comm_name`."""

_plugin: Any = None
note_unwritten = unwritten.note_unwritten
_SOC_NAMES = {
    "a2": "Ascend910B3",
    "a3": "Ascend910_9391",
    "950": "Ascend950PR_9579",
    "910a": "Ascend910A",
}
_EVERY_DTYPE = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"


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


@functools.cache
def _kernels() -> dict[tuple[str, str], chips.Kernel]:
    if settings.emulated() != "xpu":
        return chips.plugin_kernels()
    from vendor_layers.testing.emulator.kunlunxin import registry  # which imports Paddle

    return registry.kernels()


# The plug-in calls the rest by name.


def start() -> None:
    from paddle.base import libpaddle

    global _plugin
    _plugin = ctypes.CDLL(LIBRARY)
    _plugin.emulator_host_waits.restype = ctypes.c_uint64
    memory.start()
    libpaddle.task.is_completed = _as_users_poll(libpaddle.task.is_completed)
    for kind in (libpaddle.CustomDeviceEvent, libpaddle.CustomDeviceStream):
        kind.query = _as_users_poll(kind.query)
    if settings.emulated() == "xpu":
        from vendor_layers.testing.emulator.kunlunxin import wheel

        wheel.install()


def _as_users_poll(poll: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(poll)
    def marked(*arguments: Any) -> bool:
        _plugin.emulator_set_polling(True)
        try:
            return poll(*arguments)
        finally:
            _plugin.emulator_set_polling(False)

    return marked


def vendor() -> str:
    """Empty for a generic device."""
    return tables.TITLES.get(chips.table_name() or "", "")


def kernel_table() -> str:
    return "\n".join(f"{name} {dtype} {how}" for (name, dtype), how in _kernels().items())


def collective_rules() -> str:
    if not vendor():
        return f"{_EVERY_DTYPE} names"
    collectives = chips.table()["collectives"]
    return " ".join(collectives["dtypes"] + collectives["rules"])


def chip() -> str:
    return chips.chip()


def soc_name() -> str:
    return _SOC_NAMES[chip()] if settings.emulated() == "npu" else ""


def attention_signature() -> str:
    return chips.choice("VENDOR_LAYERS_EMULATED_ATTENTION", ("2025", "2024"))


def run_kernel(name: str, *arguments: str) -> None:
    from vendor_layers.testing.emulator import python_kernels  # the launcher needs no NumPy

    note_call(name)
    python_kernels.run(name, *arguments)


def round_factor(address: str, count: str) -> None:
    from vendor_layers.testing.emulator import python_kernels
    from vendor_layers.testing.emulator.kunlunxin import products

    values = python_kernels.memory(int(address), "float32", [int(count)])
    values[:] = products.for_matmul(values)


def note_no_kernel(operator: str, dtype: str, kind: str) -> None:
    known = _kernels().items()
    others = [other for (name, other), how in known if name == operator and how.status == "runs"]
    cpu_fallbacks.note(vendor(), operator, dtype, kind, others)


def note_call(operator: str) -> None:
    if not operator.endswith("_grad"):
        calls[operator] += 1
