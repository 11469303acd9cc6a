"""An XPU's kernels. One runs only if it is both registered and in the chip's list."""

from __future__ import annotations

from paddle.base import core

from vendor_layers.core import settings
from vendor_layers.testing.emulator import chips, python_kernels, tables
from vendor_layers.testing.emulator.kunlunxin import attention, fused, products  # noqa: F401

# Paddle calls these for an XPU without asking the list.
_FOR_VIEWS = ("contiguous", "strided_copy", "fill")
# These communicate, share memory or answer on the host, so Paddle's kernels for plug-ins serve.
_LEFT_TO_PADDLE = {
    *("all_gather", "all_reduce", "all_to_all", "barrier", "mp_allreduce_sum", "c_allreduce_max"),
    *("c_allreduce_sum", "c_broadcast", "c_concat", "c_split", "load_combine"),
    *("view_shape", "view_slice", "shape", "shape64", "numel"),
}
# These take some inputs, such as the betas' powers, wherever they are.
_HOST_INPUTS = {
    "adam": [6, 7, 9],
    "adamw": [6, 7, 9],
    "arange_tensor": [0, 1, 2],
    "assign": [0],
    "full_like": [0],
    "full_with_tensor": [0],
}


def _listed(table: str, banned: list[str]) -> set[tuple[str, str]]:
    """The lists mostly have the operators' former names, and Paddle looks for both."""
    return {
        (spelling, dtype)
        for name, dtypes in tables.shipped(table)["kernels"].items()
        if name not in banned
        for spelling in (name, core._get_phi_kernel_name(name))
        for dtype in dtypes
    }


def kernels() -> dict[tuple[str, str], chips.Kernel]:
    listed = _listed(chips.chip(), (settings.text("XPU_BLACK_LIST") or "").split(","))
    listed |= {(name, dtype) for name in _FOR_VIEWS for dtype in chips.table()["kernels"]["cast"]}
    # Every build registers the fused kernels, whichever chip it is for.
    registered = listed | {key for key in _listed("p800", []) if key[0] in python_kernels.KERNELS}
    return {
        (name, dtype): chips.Kernel(
            "runs" if (name, dtype) in listed else "unlisted",
            _HOST_INPUTS.get(name, []),
            products.FACTORS.get(name, ()) if dtype == "float32" else (),
            python_kernels.KERNELS.get(name, "-")[0],
        )
        for name, dtype in sorted(registered)
        if name not in _LEFT_TO_PADDLE
    }
