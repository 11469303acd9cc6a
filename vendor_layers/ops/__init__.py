"""Fused operations: one name each, on every device, for local and distributed tensors."""

from vendor_layers.ops.activation import swiglu
from vendor_layers.ops.attend import attention
from vendor_layers.ops.cache import KeyValueCache
from vendor_layers.ops.moe import moe_token_permute, moe_token_unpermute
from vendor_layers.ops.norm import RMSNorm, add_rms_norm, rms_norm
from vendor_layers.ops.rotary import rotary_mul
from vendor_layers.ops.sharding import Strategy, register_sharding

__all__ = [
    "KeyValueCache",
    "RMSNorm",
    "Strategy",
    "add_rms_norm",
    "attention",
    "moe_token_permute",
    "moe_token_unpermute",
    "register_sharding",
    "rms_norm",
    "rotary_mul",
    "swiglu",
]
