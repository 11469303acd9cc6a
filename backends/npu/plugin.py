"""Which of the plug-in's operators exist, and may be used."""

from __future__ import annotations

import contextlib
import io
from typing import Any

from vendor_layers.backend import Refusal

INSTALL = (
    "Install paddle-custom-npu, at the version of paddlepaddle, from "
    "https://www.paddlepaddle.org.cn/packages/stable/npu/ (it is not on PyPI)."
)
MC2_OPERATORS = {
    "all_gather_matmul": "fused_allgather_mm",
    "matmul_reduce_scatter": "fused_mm_reduce_scatter",
    "matmul_all_reduce": "fused_mm_allreduce",
}
_OLDEST_CANN = 7


def refuse(name: str, module: Any, chip: str) -> Refusal | None:
    """Why an operator that the plug-in has must not be called."""
    if chip == "910a":
        return Refusal(f"chip 910a has no kernel for {name}")
    if chip == "a3" and name == "flash_attention_npu":
        return Refusal(f"not every CANN release lists the kernel of {name} for chip a3")
    if name in ("fused_mm_reduce_scatter", "fused_mm_allreduce"):
        cann = _cann_version(module)
        if cann.partition(".")[0] in map(str, range(_OLDEST_CANN)):
            built = f"the plug-in was built for CANN {cann}"
            return Refusal(f"{built}, where this returns uninitialised memory", INSTALL)
    return None


def _cann_version(module: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()):  # version() prints as well
        versions = module.version() if callable(getattr(module, "version", None)) else None
    return str(versions.get("cann", "")) if isinstance(versions, dict) else ""
