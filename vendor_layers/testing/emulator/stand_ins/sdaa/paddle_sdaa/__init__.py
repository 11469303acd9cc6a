"""A stand-in for the package of Tecorigin's custom operators."""

from vendor_layers.testing.emulator import runtime

calls = runtime.calls
runtime.define_operators(globals())
