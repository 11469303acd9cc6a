"""Finds the plug-in's operators, each on its own."""

from __future__ import annotations

import contextlib
import importlib
import io
from collections.abc import Callable
from typing import Any

from vendor_layers.backend import Refusal

INSTALL = (
    "Install paddle-custom-npu, at the version of paddlepaddle, from "
    "https://www.paddlepaddle.org.cn/packages/stable/npu/ (it is not on PyPI)."
)
OPERATORS = {
    "all_gather_matmul": "fused_allgather_mm",
    "matmul_reduce_scatter": "fused_mm_reduce_scatter",
    "matmul_all_reduce": "fused_mm_allreduce",
    "rms_norm": "rms_norm_npu",
    "rotary_mul": "fused_rope",
    "attention": "flash_attention_npu",
}
_MODULE = "paddle_custom_device.npu"
_OLDEST_CANN = 7


def operators() -> dict[str, Callable[..., Any] | Refusal]:
    try:
        module = importlib.import_module(_MODULE)
    except Exception as error:  # it loads shared libraries, which fail in many ways
        reason = f"importing {_MODULE} raised {type(error).__name__}: {error}"
        return dict.fromkeys(OPERATORS, Refusal(reason, INSTALL))
    found = {
        operation: getattr(module, name, None) or Refusal(f"{_MODULE} has no {name}", INSTALL)
        for operation, name in OPERATORS.items()
    }
    if (cann := _cann_version(module)).partition(".")[0] in map(str, range(_OLDEST_CANN)):
        reason = f"the plug-in was built for CANN {cann}, where this returns uninitialised memory"
        found["matmul_reduce_scatter"] = found["matmul_all_reduce"] = Refusal(reason, INSTALL)
    return found


def _cann_version(module: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()):  # version() prints as well
        versions = module.version() if callable(getattr(module, "version", None)) else None
    return str(versions.get("cann", "")) if isinstance(versions, dict) else ""
