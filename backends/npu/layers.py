"""PaddleNLP's names for the sequence-parallel layers under MC2.

The fusion itself happens in the backend, for all four parallel layers. These classes add only a
promise: where MC2 cannot run at all, building one is an error and not a quiet fallback.
"""

from __future__ import annotations

import functools
from typing import Any

from vendor_layers import toolkit
from vendor_layers.backend import Refusal
from vendor_layers.backends.npu.limits import INSTALL

_Column: Any = toolkit.PORTABLE_LAYERS["ColumnSequenceParallelLinear"]
_Row: Any = toolkit.PORTABLE_LAYERS["RowSequenceParallelLinear"]


def _require_mc2(layer: object) -> None:
    backend, device = toolkit.active_backend(), toolkit.get_env_device()
    if hasattr(backend, "mc2_refusal"):
        refusal = backend.mc2_refusal()
    elif device == "npu":
        refusal = Refusal(f"the backend is {backend.name}", "Set VENDOR_LAYERS_BACKEND=npu.")
    else:
        reason = f"it needs an Ascend NPU and paddle_custom_device; the device is {device}"
        refusal = Refusal(reason, INSTALL)
    if refusal:
        raise toolkit.unavailable(type(layer).__name__, refusal)


def _checked(portable: Any) -> Any:
    @functools.wraps(portable.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        _require_mc2(self)
        portable.__init__(self, *args, **kwargs)

    return __init__


class MC2ColumnSeqParallelLinear(_Column):
    """On `fused_allgather_mm` in forward and `fused_mm_reduce_scatter` in backward."""

    __module__ = "vendor_layers.backends.npu"
    __init__ = _checked(_Column)


class MC2RowSeqParallelLinear(_Row):
    """On `fused_mm_reduce_scatter` in forward and `fused_allgather_mm` in backward."""

    __module__ = "vendor_layers.backends.npu"
    __init__ = _checked(_Row)
