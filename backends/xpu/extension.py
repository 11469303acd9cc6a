"""Finds `paddle_xpu`'s symbols, each on its own: its builds share a version but not names."""

from __future__ import annotations

import importlib
from typing import Any

import paddle

from vendor_layers.backend import Refusal

INSTALL = (
    "Install paddlepaddle-xpu from https://www.paddlepaddle.org.cn/packages/stable/xpu-p800/ and, "
    "for the vendor's layers, Kunlunxin's paddle_xpu wheel for that version (neither is on PyPI)."
)
_NN, _SEQUENCE = "paddle_xpu.layers.nn", "paddle_xpu.layers.nn.sequence_parallel"
LAYERS = {
    "Linear": _NN,
    "ColumnParallelLinear": _NN,
    "RowParallelLinear": _NN,
    "ColumnSequenceParallelLinear": _SEQUENCE,
    "RowSequenceParallelLinear": _SEQUENCE,
}
SYMBOLS = LAYERS | {"parallel_matmul": _NN, "xpu_rms_norm": "paddle_xpu_nn"}


def is_installed() -> bool:
    """A package that is there and fails to load counts, so that `find` reports why."""
    try:
        importlib.import_module("paddle_xpu")
    except Exception as error:  # it loads shared libraries, which fail in many ways
        return not (isinstance(error, ModuleNotFoundError) and error.name == "paddle_xpu")
    return True


def find(name: str) -> Any:
    """The symbol, or a `Refusal`."""
    home = SYMBOLS[name]
    try:
        module = importlib.import_module(home)
        symbol = getattr(module, f"XPU{name}", None) or getattr(module, name, None)
    except Exception as error:  # it loads shared libraries, which fail in many ways
        return Refusal(f"importing {home} raised {type(error).__name__}: {error}", INSTALL)
    is_layer = isinstance(symbol, type) and issubclass(symbol, paddle.nn.Layer)
    if not (is_layer if name in LAYERS else callable(symbol)):
        return Refusal(f"{home} has no usable {name}", INSTALL)
    return symbol
