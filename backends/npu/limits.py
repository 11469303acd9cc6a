"""The documented limits of each chip and of MC2. They depend only on what all ranks know alike."""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import re
import socket
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers import toolkit
from vendor_layers.backend import Refusal, Unsupported
from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.installation import plugin_libraries
from vendor_layers.tensors import dtype_name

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
UNKNOWN = "unknown"
ONE_COMMUNICATOR = ("a2",)
_NAME_THE_CHIP = "Set VENDOR_LAYERS_NPU_CHIP to a2, a3, 950 or 910a."
_UNKNOWN_CHIP = Refusal(
    "CANN names no chip that we know, and a chip without this kernel would return unwritten memory",
    _NAME_THE_CHIP,
)
_ALIASES = {"910b": "a2", "910c": "a3", "910": "910a"}
# CANN's names. "Ascend910B" with no digit is a chip of the first generation.
_SOC_NAMES = {
    r"ascend910b\d.*": "a2",
    r"ascend910_93\d\d.*": "a3",
    r"ascend950.*": "950",
    r"ascend910(a|b|pro[ab]|premiuma)": "910a",
}
_UP_TO_8 = (2, 4, 8)
# The plug-in holds reduce-scatter to 8 ranks, although the later chips' kernels go further.
_WORLD_SIZES: dict[str, dict[str, tuple[int, ...]]] = {
    "a2": dict.fromkeys(MC2_OPERATORS, _UP_TO_8),
    "a3": {"all_gather_matmul": (*_UP_TO_8, 16, 32), "matmul_reduce_scatter": _UP_TO_8},
    "950": {"matmul_reduce_scatter": _UP_TO_8, "matmul_all_reduce": (*_UP_TO_8, 16, 32, 64)},
    "910a": {},
}
_INNER_SIZES = {
    "all_gather_matmul": range(256, 65535),
    "matmul_reduce_scatter": range(256, 65535),
    "matmul_all_reduce": range(1, 2**31),
}
_HALVES = (paddle.float16, paddle.bfloat16)


def chip() -> str:
    """The one that the user names, or else the one that is found."""
    given = toolkit.env_lower("VENDOR_LAYERS_NPU_CHIP")
    if given is None or given == "auto":
        return found_chip()
    name = _ALIASES.get(given) or _family(given) or given
    if name not in _WORLD_SIZES:
        raise UsageError(f"VENDOR_LAYERS_NPU_CHIP={given!r} is not a chip. {_NAME_THE_CHIP}")
    return name


def found_chip() -> str:
    """An image may set SOC_VERSION for another chip, so it counts only if CANN does not answer."""
    return _family(_soc_name() or toolkit.env_lower("SOC_VERSION") or "") or UNKNOWN


def _family(soc: str) -> str | None:
    return next(
        (name for form, name in _SOC_NAMES.items() if re.fullmatch(form, soc.lower())), None
    )


def _soc_name() -> str | None:
    """From the copy of CANN's runtime that the plug-in has loaded."""
    for library in plugin_libraries():
        with contextlib.suppress(OSError, AttributeError):  # it is not loaded, or not Ascend's
            ask = ctypes.CDLL(str(library), os.RTLD_NOLOAD).aclrtGetSocName
            ask.restype = ctypes.c_char_p
            return (ask() or b"").decode(errors="replace")
    return None


def host() -> str:
    """Equal between the ranks of one host, and of no two."""
    address = (toolkit.env_lower("PADDLE_CURRENT_ENDPOINT") or "").rpartition(":")[0]
    return f"{socket.gethostname()} {address}"


def refuse_operator(name: str, module: Any, chip: str) -> Refusal | None:
    """Why an operator that the plug-in has must not be called."""
    if chip == UNKNOWN:
        return _UNKNOWN_CHIP
    if chip == "910a":
        return Unsupported(f"chip 910a has no kernel for {name}")
    if chip == "a3" and name == "flash_attention_npu":
        return Unsupported(f"not every CANN release lists the kernel of {name} for chip a3")
    if name in ("fused_mm_reduce_scatter", "fused_mm_allreduce"):
        cann = cann_version(module)
        if cann.partition(".")[0] in map(str, range(_OLDEST_CANN)):
            built = f"the plug-in was built for CANN {cann}"
            return Refusal(f"{built}, where this returns uninitialised memory", INSTALL)
    return None


def cann_version(module: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()):  # version() prints as well
        versions = module.version() if callable(getattr(module, "version", None)) else None
    return str(versions.get("cann", "")) if isinstance(versions, dict) else ""


def refuse_mc2(operation: str, chip: str, x: Tensor, weight: Tensor, ranks: int) -> Refusal | None:
    sizes = _WORLD_SIZES[chip].get(operation)
    if sizes is None:
        return Refusal(f"chip {chip} has no such MC2 kernel")
    if ranks not in sizes:
        return Refusal(
            f"MC2 does not run on {ranks} ranks",
            f"Use a tensor degree of {', '.join(map(str, sizes[:-1]))} or {sizes[-1]}.",
        )
    if x.dtype not in _HALVES or x.dtype != weight.dtype:
        return Refusal(
            f"MC2 takes float16 or bfloat16, not {dtype_name(x.dtype)}",
            "Use paddle.amp.auto_cast, or 16-bit parameters.",
        )
    rows, inner = x.shape
    allowed = _INNER_SIZES[operation]
    if inner not in allowed:
        return Refusal(
            f"the inner dimension is {inner}, and MC2 takes {allowed[0]} to {allowed[-1]}",
            "Use a wider layer or a lower degree.",
        )
    if operation == "matmul_reduce_scatter" and rows % ranks:
        return Refusal(f"{ranks} ranks do not divide the rows", "Pad the sequence.")
    return None
