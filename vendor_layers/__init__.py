"""The device-backend layer for PaddlePaddle.

Names resolve on first use, so importing this package does not import Paddle.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from vendor_layers.core import lazy

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "ColumnParallelLinear",
    "ColumnParallelLinear2D",
    "ColumnSequenceParallelLinear",
    "Colwise",
    "Head",
    "LayerNorm2D",
    "Linear",
    "MixtureOfExperts",
    "ParallelCrossEntropy",
    "RMSNorm2D",
    "Replay",
    "Replicated",
    "RowParallelLinear",
    "RowParallelLinear2D",
    "RowSequenceParallelLinear",
    "Rowwise",
    "VendorLayersError",
    "VocabParallelEmbedding",
    "Vocabwise",
    "compare",
    "explain",
    "get_env_device",
    "matmul_precision",
    "parallelize",
    "profile",
    "quantize",
    "record",
    "release_memory",
    "retrofit",
]

if TYPE_CHECKING:
    from vendor_layers.backend import Backend
    from vendor_layers.decoding import Replay
    from vendor_layers.diagnostics.alignment.comparison import compare
    from vendor_layers.diagnostics.alignment.session import record
    from vendor_layers.diagnostics.profiling import profile
    from vendor_layers.diagnostics.report import explain
    from vendor_layers.errors import VendorLayersError
    from vendor_layers.integrations import retrofit
    from vendor_layers.layers.embedding import VocabParallelEmbedding
    from vendor_layers.layers.experts import MixtureOfExperts
    from vendor_layers.layers.grid import (
        ColumnParallelLinear2D,
        LayerNorm2D,
        RMSNorm2D,
        RowParallelLinear2D,
    )
    from vendor_layers.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
    from vendor_layers.layers.loss import ParallelCrossEntropy
    from vendor_layers.layers.sequence import (
        ColumnSequenceParallelLinear,
        RowSequenceParallelLinear,
    )
    from vendor_layers.plan import Colwise, Head, Replicated, Rowwise, Vocabwise, parallelize
    from vendor_layers.quantization import quantize
    from vendor_layers.resolver import get_env_device, release_memory
    from vendor_layers.training.precision import matmul_precision
else:
    _HOMES = {
        "Backend": "backend",
        "ColumnParallelLinear2D": "layers.grid",
        "LayerNorm2D": "layers.grid",
        "MixtureOfExperts": "layers.experts",
        "RMSNorm2D": "layers.grid",
        "RowParallelLinear2D": "layers.grid",
        "VendorLayersError": "errors",
        "compare": "diagnostics.alignment.comparison",
        "record": "diagnostics.alignment.session",
        "explain": "diagnostics.report",
        "get_env_device": "resolver",
        "matmul_precision": "training.precision",
        "profile": "diagnostics.profiling",
        "quantize": "quantization",
        "release_memory": "resolver",
        "Replay": "decoding",
        "retrofit": "integrations",
        **dict.fromkeys(("Colwise", "Head", "Replicated", "Rowwise", "Vocabwise"), "plan"),
        "parallelize": "plan",
    }
    _SUBPACKAGES = ("backend", "checkpoint", "comm", "errors", "mpu", "ops", "patching")
    _SUBPACKAGES += ("lora", "models", "offload", "tensors", "testing", "toolkit")

    def __getattr__(name: str) -> Any:
        with lazy.showing_the_cause(f"{__name__}.{name}"):
            if name in _SUBPACKAGES:
                return importlib.import_module(f"{__name__}.{name}")
            if name in _HOMES:
                return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
            if name in __all__:
                # Not cached: the class follows Paddle's current device.
                return importlib.import_module(f"{__name__}.layers").layer_class(name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*__all__, *_SUBPACKAGES])
