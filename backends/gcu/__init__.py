"""Enflame GCUs, through the `paddle-custom-gcu` plug-in. Tested on the emulator only.

None of its operators has a gradient, so they serve inference, and training is portable.
"""

from __future__ import annotations

from typing import ClassVar

import paddle

from vendor_layers.backends.adapters import EQUAL_WIDTHS, HALF_ROTATION
from vendor_layers.backends.gcu import calls
from vendor_layers.backends.table import Operator, TableBackend

__all__ = ["GcuBackend"]

_FLOATS = ("float32", "float16")  # those that the vendor tests
_ONE_DTYPE = {"addends of one dtype": lambda x1, x2, *_: x1.dtype == x2.dtype}
_ONE_MASK = {
    "one mask for all heads, in bool or float16": lambda query, key, value, causal, mask, scale: (
        mask is None or (mask.shape[1] == 1 and mask.dtype in (paddle.bool, paddle.float16))
    ),
}


class GcuBackend(TableBackend):
    """The backend `gcu`. Its operators have no gradients, so they serve inference only."""

    devices = ("gcu",)
    priority = 10
    package = "paddle_custom_device.gcu.ops"
    install = "Install the paddle_custom_gcu wheel that was built for this paddlepaddle."
    operators: ClassVar = {
        "rms_norm": Operator("rms_norm_gcu", calls.rms_norm, _FLOATS, 0),
        "add_rms_norm": Operator("fused_add_rms_norm_op", calls.add_norm, _FLOATS, 0, _ONE_DTYPE),
        "rotary_mul": Operator(
            "fused_rotary_embedding_gcu", calls.rotary, ("float32",), 0, HALF_ROTATION
        ),
        "attention": Operator(
            "fused_sdp_flash_attention_gcu",
            calls.attention,
            ("float16",),
            0,
            EQUAL_WIDTHS | _ONE_MASK,
        ),
    }
