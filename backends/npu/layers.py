"""PaddleNLP's names for the sequence-parallel layers under MC2.

The fusion itself happens in the backend, for all four parallel layers. These classes add only a
promise: where MC2 cannot run at all, building one is an error and not a quiet fallback.
"""

from __future__ import annotations

from typing import Any

from vendor_layers.backend import Refusal
from vendor_layers.backends.npu.plugin import INSTALL
from vendor_layers.layers.dummies import unavailable
from vendor_layers.layers.sequence import ColumnSequenceParallelLinear, RowSequenceParallelLinear
from vendor_layers.resolver import resolve


def _require_mc2(layer: object) -> None:
    selection = resolve()
    backend = selection.backend
    if hasattr(backend, "mc2_refusal"):
        refusal = backend.mc2_refusal()
    elif selection.device == "npu":
        refusal = Refusal(f"the backend is {backend.name}", "Set VENDOR_LAYERS_BACKEND=npu.")
    else:
        reason = (
            f"it needs an Ascend NPU and paddle_custom_device; the device is {selection.device}"
        )
        refusal = Refusal(reason, INSTALL)
    if refusal:
        raise unavailable(type(layer).__name__, refusal)


class MC2ColumnSeqParallelLinear(ColumnSequenceParallelLinear):
    """On `fused_allgather_mm` in forward and `fused_mm_reduce_scatter` in backward."""

    __module__ = "vendor_layers.backends.npu"

    def _join(self, mp_group: Any, name: str | None) -> None:
        _require_mc2(self)
        super()._join(mp_group, name)


class MC2RowSeqParallelLinear(RowSequenceParallelLinear):
    """On `fused_mm_reduce_scatter` in forward and `fused_allgather_mm` in backward."""

    __module__ = "vendor_layers.backends.npu"

    def _join(self, mp_group: Any, name: str | None) -> None:
        _require_mc2(self)
        super()._join(mp_group, name)
