"""Which chip is emulated, and what the plug-in registers for it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from vendor_layers.core import settings
from vendor_layers.errors import UsageError
from vendor_layers.testing.emulator import tables

# The first of each is the default.
_CHIPS = {"npu": ("a2", "a3", "950", "910a"), "xpu": ("p800", "xpu2")}


@dataclass(frozen=True)
class Kernel:
    """One kernel of the device, in one dtype.

    Attributes:
        status: It "runs", it "throws", or Paddle passes it over since it is "unlisted".
        host_inputs: Those that may stay on the host.
        factors: The inputs that are rounded before a float32 product.
        signature: That of its function in `python_kernels`, if the CPU's kernel does not serve.
    """

    status: str = "runs"
    host_inputs: list[int] = field(default_factory=list)
    factors: tuple[int, ...] = ()
    signature: str = "-"

    def __str__(self) -> str:
        on_host, factors = (sum(1 << i for i in some) for some in (self.host_inputs, self.factors))
        return f"{self.status} {on_host} {factors} {self.signature}"


def choice(variable: str, options: tuple[str, ...]) -> str:
    """The first option is the default."""
    value = settings.env_lower(variable) or options[0]
    if value not in options:
        raise UsageError(f"{variable}={value!r} is not known. Use one of {', '.join(options)}.")
    return value


def chip(device: str | None = None) -> str:
    """The device's own name, if it has only one chip."""
    device = device or settings.emulated() or ""
    return choice("VENDOR_LAYERS_EMULATED_CHIP", _CHIPS[device]) if device in _CHIPS else device


@functools.cache
def table_name() -> str | None:
    """None for a generic device."""
    device = settings.emulated() or ""
    if device == "xpu":
        return chip()
    return device if device in tables.TITLES else None


def table() -> tables.Table:
    """A generic device registers Ascend's kernels, and takes on the rest at their first use."""
    return tables.shipped(table_name() or "npu")


def plugin_kernels() -> dict[tuple[str, str], Kernel]:
    """By name and dtype."""
    known = table()
    return {
        (name, dtype): Kernel(
            "throws" if name in known["throwing"] else "runs", known["host_inputs"].get(name, [])
        )
        for name, dtypes in known["kernels"].items()
        for dtype in dtypes
    }
