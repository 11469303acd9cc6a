"""Lets a recipe that was written for an accelerator run on the CPU.

Paddle has few 16-bit kernels there, so a model that is asked for in 16 bits is built in float32.
It also lacks what fleet's sharding needs for `split_param` and the overlap options.
"""

from __future__ import annotations

from typing import Any

import paddle

from vendor_layers.backend import Refusal
from vendor_layers.integrations.common import Function, fall_back
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals import fused_buffers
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
    """Wraps `Trainer._wrap_amp_model`. Paddle's `auto_cast` and scaler do nothing on the CPU."""
    if not _is_widened("float16" if args.fp16 else "bfloat16"):
        return prepare(trainer, args, model)
    # Or the trainer would look for a scaler's state, and for master weights when it resumes.
    args.fp16 = args.bf16 = args.amp_master_grad = False
    if any(dtype_name(parameter.dtype) in _HALVES for parameter in model.parameters()):
        model.float()
    return None


def alignment_wrapper(alignment: dict[str, int]) -> dict[str, int]:
    """The bytes to which fleet's flat buffers align each tensor, by device."""
    return alignment | {"cpu": alignment["gpu"]}


@around
def buffer_device_wrapper(original: Function) -> str:
    return "cpu" if get_env_device() == "cpu" else original()


@around
def buffer_reduction_wrapper(original: Function, buffer: Any) -> None:
    """Gloo has neither a reduce-scatter nor an average."""
    if get_env_device() != "cpu":
        original(buffer)
        return
    comm = ParallelGroup(fused_buffers.group_of(buffer)).comm
    fused_buffers.reduce_gradients(buffer, comm.all_reduce, comm.reduce_scatter)


@around
def buffer_filling_wrapper(
    original: Function, storage: Any, parameters: Any, alignment: Any, convert_gpu: bool = True
) -> Any:
    """Fleet moves each parameter to the host and frees it, which on the CPU frees the only copy."""
    return original(storage, parameters, alignment, convert_gpu and get_env_device() != "cpu")
