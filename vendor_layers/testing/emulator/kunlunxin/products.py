"""How an XPU rounds the factors of a float32 product.

After `xpu_api_wrapper.h` and `flash_attn_utils.h` in Paddle's `phi/kernels/xpu`, which read the
variables at every call.
"""

from __future__ import annotations

import os

import numpy as np

from vendor_layers.testing.emulator import chips
from vendor_layers.testing.emulator.python_kernels import with_mantissa

# Each kernel's inputs that are factors.
FACTORS = {
    **dict.fromkeys(("matmul", "bmm", "fused_gemm_epilogue", "conv2d", "conv3d"), (0, 1)),
    **dict.fromkeys(("matmul_grad", "bmm_grad", "conv2d_grad", "conv3d_grad"), (0, 1, 2)),
    "addmm": (1, 2),
    "fused_gemm_epilogue_grad": (0, 1, 3),
    "einsum": (0, 1),
}
# The first that is set decides, whatever its value. 32-bit integers are taken as exact.
_FORMATS = {
    "XPU_PADDLE_FC_FLOAT": "float32",
    "XPU_PADDLE_FC_LOCAL_INT16": "float32",
    "XPU_PADDLE_FC_TF32": "tf32",
    "XPU_PADDLE_FC_INT16": "int16",
    "XPU_PADDLE_FC_INT32": "float32",
    "XPU_PADDLE_FC_INT32_WITH_LL": "float32",
}
_TF32_MANTISSA = 10


def for_matmul(factor: np.ndarray) -> np.ndarray:
    default = "tf32" if chips.table_name() == "p800" else "int16"
    chosen = next((kind for name, kind in _FORMATS.items() if name in os.environ), default)
    if chosen == "tf32":
        return with_mantissa(factor, _TF32_MANTISSA)
    if chosen == "int16" and (step := _largest(factor) / 32767):
        return (np.rint(factor / step) * step).astype("float32")
    return factor


def for_attention(factor: np.ndarray) -> np.ndarray:
    is_exact = os.environ.get("XPU_PADDLE_FA_TGEMM_FLOAT") == "1"
    return factor if is_exact else with_mantissa(factor, _TF32_MANTISSA)


def _largest(values: np.ndarray) -> np.float64:
    return np.float64(np.abs(values).max(initial=0, where=np.isfinite(values)))
