"""Lets a recipe that was written for an accelerator run on the CPU.

Paddle has few 16-bit kernels there, so a model that is asked for in 16 bits is built in float32.
"""

from __future__ import annotations

from typing import Any

import paddle

from vendor_layers.backend import Refusal
from vendor_layers.integrations.common import Function, fall_back
from vendor_layers.paddle_internals.devices import current_place
from vendor_layers.patching.wrappers import around
from vendor_layers.resolver import get_env_device
from vendor_layers.tensors import dtype_name

_HALVES = ("float16", "bfloat16")
_IN_FLOAT32 = Refusal(
    "Paddle has few 16-bit kernels for the CPU, so the model is held and computed in float32",
    "To see the rounding of 16 bits, run with --emulate npu.",
)


@around
def synchronize_wrapper(original: Function, device: Any = None) -> None:
    """The CPU has nothing to wait for, but Paddle raises."""
    place = current_place() if device is None else device
    if not (isinstance(place, paddle.CPUPlace) or place == "cpu"):
        original(device)


def _is_widened(dtype: Any) -> bool:
    name = dtype if dtype is None or isinstance(dtype, str) else dtype_name(dtype)
    if name not in _HALVES or not paddle.in_dynamic_mode() or get_env_device() != "cpu":
        return False
    fall_back(name, _IN_FLOAT32)
    return True


@around
def construction_wrapper(construct: Function, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `__call__` of the models' metaclass, which every way of building a model passes."""
    if not issubclass(kind, paddle.nn.Layer) or not _is_widened(paddle.get_default_dtype()):
        return construct(kind, *args, **kwargs)
    paddle.set_default_dtype("float32")  # for good, since forward reads it too
    model = construct(kind, *args, **kwargs)
    if getattr(getattr(model, "config", None), "dtype", None) in _HALVES:
        model.config.dtype = "float32"  # it is saved beside the weights
    return model


@around
def loading_wrapper(load: Function, *args: Any, **kwargs: Any) -> Any:
    """Wraps `_load_pretrained_model`, which may cast the weights to its `dtype`."""
    if _is_widened(kwargs.get("dtype")):
        kwargs["dtype"] = "float32"
    return load(*args, **kwargs)


@around
def adapters_wrapper(
    init: Function, self: Any, model: Any, lora_config: Any, *args: Any, **kwargs: Any
) -> None:
    """Wraps the constructor of `LoRAModel`."""
    if _is_widened(lora_config.dtype):
        lora_config.dtype = "float32"
    init(self, model, lora_config, *args, **kwargs)


@around
def mixed_precision_wrapper(prepare: Function, trainer: Any, args: Any, model: Any) -> Any:
    """Wraps `Trainer._wrap_amp_model`. Paddle's `auto_cast` does nothing on the CPU."""
    if _is_widened("float16" if args.fp16 else "bfloat16"):
        for layer in model.sublayers(include_self=True):
            held = layer.parameters(include_sublayers=False)
            if any(dtype_name(parameter.dtype) in _HALVES for parameter in held):
                layer.float()
    return prepare(trainer, args, model)
