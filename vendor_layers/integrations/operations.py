"""The models' norms, activation, output head and loss, on the backend."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers import ops
from vendor_layers.integrations.common import (
    Function,
    around,
    attention_layer,
    in_dynamic_mode,
    note_if_unfused,
)
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.parallel.tensor import functional, regions
from vendor_layers.parallel.tensor.loss import cross_entropy
from vendor_layers.resolver import resolve
from vendor_layers.tensors.dtypes import cast


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float, fused: bool) -> Tensor:
    if fused:
        note_if_unfused("rms_norm")
    # The libraries' result has the weight's dtype, and ours has that of x.
    with without_autocast():
        if x.element_size() < weight.element_size():
            x = x.astype(weight.dtype)
        return cast(ops.rms_norm(x, weight, epsilon), weight.dtype)


@in_dynamic_mode
def rms_norm_wrapper(original: Function, layer: Any, hidden_states: Tensor) -> Tensor:
    fused = layer.config.use_fused_rms_norm
    return _rms_norm(hidden_states, layer.weight, layer.variance_epsilon, fused)


@in_dynamic_mode
def fused_norm_wrapper(original: Function, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Gemma's and Qwen's `use_fused_rms_norm` needs an extension that is built only for GPUs."""
    return _rms_norm(x, weight, epsilon, fused=True)


@in_dynamic_mode
def paddleformers_rms_norm_wrapper(original: Function, layer: Any, hidden_states: Tensor) -> Tensor:
    fused = layer.config.get("fuse_rms_norm", True)
    return _rms_norm(hidden_states, layer.weight, layer.variance_epsilon, fused)


@in_dynamic_mode
def shared_key_wrapper(
    original: Function, q: Tensor, k: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """DeepSeek's heads share one rotary key, so each rank's heads give a part of its gradient."""
    layer = attention_layer.get()
    if layer is not None and layer.config.tensor_parallel_degree > 1:
        k = regions.copy_to_tensor_model_parallel_region(k[:, :, :1]).expand(k.shape)
    return original(q, k, *args, **kwargs)


@in_dynamic_mode
def swiglu_wrapper(
    original: Function, x: Tensor, y: Tensor | None = None, name: str | None = None
) -> Tensor:
    return ops.swiglu(x, y)


@in_dynamic_mode
def llama_head_wrapper(
    original: Function,
    x: Tensor,
    y: Tensor,
    transpose_y: bool = False,
    tensor_parallel_output: bool = True,
) -> Tensor:
    return functional.parallel_matmul(x, y, transpose_y, tensor_parallel_output)


@in_dynamic_mode
def qwen2_head_wrapper(
    original: Function,
    x: Tensor,
    y: Tensor,
    transpose_y: bool = True,
    tensor_parallel_output: bool = True,
) -> Tensor:
    return functional.parallel_matmul(x, y, transpose_y, tensor_parallel_output)


@in_dynamic_mode
def untied_head_wrapper(
    original: Function, x: Tensor, y: Tensor, tensor_parallel_output: bool = True
) -> Tensor:
    return functional.parallel_matmul(x, y, False, tensor_parallel_output)


@in_dynamic_mode
def tied_head_wrapper(
    original: Function, x: Tensor, y: Tensor, parallel_output: bool = True
) -> Tensor:
    """Bloom's and ChatGLM's own take any table for a shard, if fleet has a tensor group."""
    return functional.parallel_matmul(x, y, True, parallel_output)


class _TokenLosses(nn.CrossEntropyLoss):
    """Each token's loss from whole logits, on the backend's kernel if it has one."""

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        is_plain = paddle.in_dynamic_mode() and not input.is_dist()
        if not is_plain or resolve().implementations["cross_entropy_terms"] is None:
            return super().forward(input, label)
        losses = cross_entropy(ParallelGroup.alone(), input, label, 0.0, self.ignore_index)
        return losses.reshape(label.shape)


@around
def criterion_wrapper(init: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    if type(self.loss_func) is nn.CrossEntropyLoss:
        self.loss_func = _TokenLosses(reduction="none", ignore_index=self.ignore_index)
