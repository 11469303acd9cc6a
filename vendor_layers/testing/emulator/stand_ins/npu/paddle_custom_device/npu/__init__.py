"""Ascend's custom operators, with the signatures and limits that the vendor documents.

The limits are written out here on purpose. Sharing them with the NPU backend would hide its
mistakes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle.base import core

from . import _kernels
from ._mc2 import fused_allgather_mm, fused_mm_allreduce, fused_mm_reduce_scatter
from ._support import calls, choice

__all__ = [
    "calls",
    "flash_attention_npu",
    "fused_allgather_mm",
    "fused_mm_allreduce",
    "fused_mm_reduce_scatter",
    "fused_rope",
    "rms_norm_npu",
    "version",
]

rms_norm_npu = _kernels.rms_norm_npu
fused_rope = _kernels.fused_rope
flash_attention_npu: Callable[..., Any] = (
    _kernels.flash_attention_2024
    if choice("VENDOR_LAYERS_EMULATED_ATTENTION", ("2025", "2024")) == "2024"
    else _kernels.flash_attention_2025
)


def version() -> dict[str, str]:
    """Prints the plug-in's versions, as the real one does, and returns them."""
    versions = {"version": "0.0.0", "commit": "emulated", "cann": "8.0.RC2"}
    for name, value in versions.items():
        print(f"{name}: {value}")
    return versions


_OPERATORS = {name: globals()[name] for name in __all__ if name not in ("calls", "version")}
_run_registered_op = core.eager._run_custom_op


def _run_custom_op(name: str, *arguments: Any) -> Any:
    if name not in _OPERATORS:
        return _run_registered_op(name, *arguments)
    outputs = _OPERATORS[name](*arguments)
    return outputs if isinstance(outputs, list) else [outputs]


# Importing the real package registers its operators with Paddle; PaddleNLP calls them that way.
core.eager._run_custom_op = _run_custom_op
