"""The vendor keeps its layers in `paddle_xpu.layers.nn`."""
