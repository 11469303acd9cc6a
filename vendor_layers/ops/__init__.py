"""Fused operations: one name each, on every device, for local and distributed tensors.

An operation is declared in a module of this package, and is found here by that alone.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from vendor_layers.ops.attention.segments import segment_positions
from vendor_layers.ops.cache import KeyValueCache
from vendor_layers.ops.declaration import Axis, Family, Operation, Sample, declarations
from vendor_layers.ops.sharding import Strategy, register_sharding

__all__ = [
    "Axis",
    "Family",
    "KeyValueCache",
    "LayerNorm",
    "Operation",
    "RMSNorm",
    "Sample",
    "Strategy",
    "declarations",
    "register_sharding",
    "segment_positions",
]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
globals().update({name: operation.function for name, operation in declarations().items()})
__all__ += sorted(declarations())

if TYPE_CHECKING:  # for editors only: an operation that is not listed here is untyped
    from vendor_layers.layers.norm import LayerNorm, RMSNorm
    from vendor_layers.ops.activation import swiglu as swiglu
    from vendor_layers.ops.attention.fused_rotary import rotary_attention as rotary_attention
    from vendor_layers.ops.attention.operation import attention as attention
    from vendor_layers.ops.gelu import gelu as gelu
    from vendor_layers.ops.grouped import grouped_matmul as grouped_matmul
    from vendor_layers.ops.layer_norm import layer_norm as layer_norm
    from vendor_layers.ops.moe import moe_token_permute as moe_token_permute
    from vendor_layers.ops.moe import moe_token_unpermute as moe_token_unpermute
    from vendor_layers.ops.norm import add_rms_norm as add_rms_norm
    from vendor_layers.ops.norm import rms_norm as rms_norm
    from vendor_layers.ops.quantized import dequantize as dequantize
    from vendor_layers.ops.quantized import quantized_matmul as quantized_matmul
    from vendor_layers.ops.rotary import rotary_mul as rotary_mul

    def __getattr__(name: str) -> Any: ...
else:

    def __getattr__(name: str) -> Any:
        if name in __all__:  # a layer: those are built on this package
            return getattr(importlib.import_module("vendor_layers.layers.norm"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
