"""Scaled dot-product attention, with its masks, its samples and its form over several ranks."""

from vendor_layers.ops.attention.fused_rotary import rotary_attention
from vendor_layers.ops.attention.operation import attention

__all__ = ["attention", "rotary_attention"]
