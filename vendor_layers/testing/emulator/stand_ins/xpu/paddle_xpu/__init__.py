"""A stand-in for Kunlunxin's `paddle_xpu`, over CPU tensors and gloo.

It plays an independent vendor, so it uses none of vendor_layers' layers or communicators.
"""

from collections import Counter

calls: Counter[str] = Counter()
"""Forward calls in this process, by class name without any XPU prefix, and of `xpu_rms_norm`."""
