"""Ascend's custom operators. Their code is in the emulator's plug-in, as the vendor's is in its."""

from vendor_layers.testing.emulator import runtime

calls = runtime.calls
runtime.define_operators(globals())


def version() -> dict[str, str]:
    """Prints the plug-in's versions, as the real one does, and returns them."""
    versions = {"version": "0.0.0", "commit": "emulated", "cann": "8.0.RC2"}
    for name, value in versions.items():
        print(f"{name}: {value}")
    return versions
