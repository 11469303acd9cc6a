"""Paddle's kernels without their Python wrappers, which cost more than a small kernel does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.base import core
from paddle.base.framework import OpProtoHolder, _current_expected_place_

from vendor_layers.core import settings

add = _C_ops.add
concat = _C_ops.concat
empty_at = _C_ops.empty
matmul = _C_ops.matmul
reshape = _C_ops.reshape
squared_l2_norm = _C_ops.squared_l2_norm
swiglu = _C_ops.swiglu


def empty(shape: Sequence[int], dtype: Any) -> Tensor:
    return _C_ops.empty(shape, dtype, _current_expected_place_())


def sent_to_device(values: Any, dtype: Any, place: Any = None) -> Tensor:
    """As `paddle.to_tensor`, which would first wait for all the device's work."""
    on_host = paddle.to_tensor(values, dtype, paddle.CPUPlace())
    place = _current_expected_place_() if place is None else place
    return on_host if on_host.place._equals(place) else on_host._copy_to(place, False)


def write_steps(block: Tensor, x: Tensor, start: int, stop: int) -> None:
    """`block[:, start:stop] = x`."""
    _C_ops.set_value_with_tensor_(block, x, [start], [stop], [1], [1], [], [])


def first_steps(block: Tensor, count: int) -> Tensor:
    """`block[:, :count]`."""
    return _C_ops.slice(block, [1], [0], [count], [1], [])


def fused_rms_norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _C_ops.fused_rms_norm_ext(rows, weight, epsilon)[0]


def add_weight_gradient(x: Tensor, grad: Tensor, total: Tensor) -> Tensor:
    """`total + x.T @ grad`, in the memory of `total` where the kernel can."""
    wider = total.dtype != grad.dtype
    return _C_ops.fused_linear_param_grad_add(x, grad, total, None, wider, False)[0]


def flash_attention(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """The kernel itself. Paddle's function of that name may choose another, or drop `causal`."""
    return _C_ops.flash_attn(query, key, value, None, None, 0.0, causal, False, False, "")[0]


def plugin_operators() -> dict[str, Callable[..., list[Tensor]]]:
    """Register the custom operators of each device plug-in, and return them by name."""
    from paddle.utils.cpp_extension import extension_utils

    root = settings.text("CUSTOM_DEVICE_ROOT")
    for library in Path(root).glob("*.so") if root else ():
        extension_utils.load_op_meta_info_and_register_op(str(library))
    known = OpProtoHolder.instance().op_proto_map  # with those that someone registered before
    return {name: functools.partial(core.eager._run_custom_op, name) for name in known}


@functools.cache
def _registry() -> dict[str, list[str]]:
    return core._get_registered_phi_kernels("function")


def kernel_dtypes(kernel: str, device: str) -> set[str]:
    """The dtypes for which Paddle has `kernel` on this type of device."""
    place = "gpu" if device == "rocm" else device.lower()
    # A key reads "(CPU, Undefined(AnyLayout), float32)".
    keys = [key.strip("()").lower().split(", ") for key in _registry().get(kernel, ())]
    return {key[-1] for key in keys if key[0] == place}
