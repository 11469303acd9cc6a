"""Emulated devices, for running vendor code paths on a machine without the hardware.

`plugin` is the device, `runtime` is its Python half, and `stand_ins` are the vendors' packages. The
launcher builds the first and puts the last on the path.
"""

from vendor_layers.testing.emulator.memory import (
    max_memory_allocated,
    memory_allocated,
    reset_max_memory_allocated,
    set_card_size,
)
from vendor_layers.testing.emulator.runtime import calls, host_waits
from vendor_layers.testing.emulator.variables import environment

__all__ = [
    "calls",
    "environment",
    "host_waits",
    "max_memory_allocated",
    "memory_allocated",
    "reset_max_memory_allocated",
    "set_card_size",
]
