"""A stand-in for Kunlunxin's `paddle_xpu`, whose source is closed. Its callers show its names.

It plays an independent vendor, so it uses none of vendor_layers' layers or communicators.
"""

from collections import Counter

from vendor_layers.core import settings

_SWITCH = "VENDOR_LAYERS_EMULATED_PADDLE_XPU"
if settings.text(_SWITCH) and not settings.flag(_SWITCH):
    raise ModuleNotFoundError("No module named 'paddle_xpu'", name="paddle_xpu")

calls: Counter[str] = Counter()
"""Forward calls in this process, by class name without any XPU prefix, and of `xpu_rms_norm`."""
