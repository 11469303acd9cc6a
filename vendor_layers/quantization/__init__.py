"""`quantize`: frozen weights in bfloat16, int8 or NF4, equal at every degree."""

from vendor_layers.quantization.layers import quantize

__all__ = ["quantize"]
