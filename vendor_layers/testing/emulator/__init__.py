"""Emulated devices, for running vendor code paths on a machine without the hardware.

`plugin` is the device, and `stand_ins` are the vendors' packages. The launcher builds the one and
puts the others on the path.
"""

from vendor_layers.launch.emulation import environment

__all__ = ["environment"]
