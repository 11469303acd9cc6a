"""The LoRA layers that PaddleNLP and PaddleFormers take in place of their own.

Each is built as the importing library's, and has a forward of its own, so that a patch of the
library's forward does not reach it. Only plain LoRA is emulated.
"""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import paddle

from ... import calls
from . import _collectives as collectives

_LIBRARIES = ("paddlenlp", "paddleformers")
_VARIANTS = ("pissa", "use_mora", "lora_use_mixer")


def _product(
    layer: Any, x: paddle.Tensor, base: Callable[..., Any], low_rank: Callable[..., Any]
) -> paddle.Tensor:
    """`base` gives the frozen product, and `low_rank` moves the adapter's inner activation."""
    if asked := [name for name in _VARIANTS if getattr(layer, name, False)]:
        raise NotImplementedError(f"The emulated paddle_xpu has no {asked[0]}.")
    output = base(x)
    if not (layer.merged or layer.disable_lora):
        inner = low_rank(layer.lora_dropout(x) @ layer.lora_A)
        output = output + inner @ layer.lora_B * layer.scaling
    return output if layer.bias is None else output + layer.bias


def _plain(layer: Any, x: paddle.Tensor) -> paddle.Tensor:
    return _product(layer, x, lambda x: x @ layer.weight, lambda inner: inner)


def _column(spread: Callable[..., Any]) -> Callable[..., paddle.Tensor]:
    def forward(layer: Any, x: paddle.Tensor) -> paddle.Tensor:
        group = layer.model_parallel_group
        output = _product(
            layer, x, lambda x: spread(x, group) @ layer.weight, lambda inner: spread(inner, group)
        )
        return collectives.gather_features(output, group) if layer.gather_output else output

    return forward


def _row(total: Callable[..., Any]) -> Callable[..., paddle.Tensor]:
    def forward(layer: Any, x: paddle.Tensor) -> paddle.Tensor:
        group = layer.model_parallel_group
        x = x if layer.input_is_parallel else collectives.split_features(x, group)
        return _product(
            layer, x, lambda x: total(x @ layer.weight, group), lambda inner: total(inner, group)
        )

    return forward


_FORWARDS = {
    "LoRALinear": _plain,
    "ColumnParallelLoRALinear": _column(collectives.copy),
    "RowParallelLoRALinear": _row(collectives.reduce),
    "ColumnSequenceParallelLoRALinear": _column(collectives.gather_sequence),
    "RowSequenceParallelLoRALinear": _row(collectives.reduce_scatter_sequence),
}


def _importing_library() -> str:
    frame = inspect.currentframe()
    while frame is not None:
        if (package := frame.f_globals.get("__name__", "").partition(".")[0]) in _LIBRARIES:
            return package
        frame = frame.f_back
    return next((name for name in _LIBRARIES if importlib.util.find_spec(name)), _LIBRARIES[0])


def _derived(base: type) -> type:
    def forward(self: Any, x: paddle.Tensor, *_: Any, **__: Any) -> paddle.Tensor:
        calls[base.__name__] += 1
        return _FORWARDS[base.__name__](self, x)

    return type(f"XPU{base.__name__}", (base,), {"forward": forward, "__module__": __name__})


_theirs = importlib.import_module(f"{_importing_library()}.peft.lora.lora_layers")
globals().update({f"XPU{name}": _derived(getattr(_theirs, name)) for name in _FORWARDS})
