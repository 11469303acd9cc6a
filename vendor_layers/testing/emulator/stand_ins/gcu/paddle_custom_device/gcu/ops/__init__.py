"""Enflame's custom operators. Their code is in the emulator's plug-in."""

from vendor_layers.testing.emulator import runtime

calls = runtime.calls
runtime.define_operators(globals())
