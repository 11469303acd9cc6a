"""The rotary embeddings, Gemma3's norm and the output head, on the backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers import ops
from vendor_layers.integrations.common import Function, Wrapper, in_dynamic_mode
from vendor_layers.integrations.rotary import rotate
from vendor_layers.mesh import collectives
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.parallel.tensor import functional, regions
from vendor_layers.patching.wrappers import around
from vendor_layers.tensors.dtypes import cast, widened


def use_rotary_tables(config: Any) -> None:
    """The library's fused rotary ignores positions and scaling. Ours is fused, and reads tables."""
    if paddle.in_dynamic_mode():
        config.apply_rope_fusion = False


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """`x` is `[batch, heads, sequence, width]`, and the tables `[batch, sequence, turned]`."""
    rows, width, turned = x.transpose([0, 2, 1, 3]), x.shape[-1], cos.shape[-1]
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    if turned == width:
        return rotate(rows, cos, sin, mode).transpose([0, 2, 1, 3])
    first, rest = paddle.split(rows, [turned, width - turned], -1)
    return paddle.concat([rotate(first, cos, sin, mode), rest], -1).transpose([0, 2, 1, 3])


def _rotary(full_width: Callable[[Tensor], Tensor], mode: str) -> Wrapper:
    """A wrapper of a family's `apply_rotary_pos_emb`."""

    @in_dynamic_mode
    def rotary(
        original: Function,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        position_ids: Tensor | None = None,
        unsqueeze_dim: int = 1,
    ) -> tuple[Tensor, Tensor]:
        if unsqueeze_dim != 1 or cos.ndim != 3 or q.is_dist():
            return original(q, k, cos, sin, position_ids, unsqueeze_dim)
        cos, sin = full_width(cos), full_width(sin)
        return _rotated(q, cos, sin, mode), _rotated(k, cos, sin, mode)

    return rotary


def _interleaved(table: Tensor) -> Tensor:
    half = table[..., : table.shape[-1] // 2]
    return paddle.concat([half.unsqueeze(-1)] * 2, -1).reshape(table.shape)


rotary_wrapper = _rotary(lambda table: table, "half")
half_table_rotary_wrapper = _rotary(lambda table: paddle.concat([table, table], -1), "half")
interleaved_rotary_wrapper = _rotary(_interleaved, "interleave")


@in_dynamic_mode
def rotary_table_wrapper(original: Function, layer: Any, x: Tensor, position_ids: Tensor) -> Any:
    """The library finds the angles with a matmul, which on the XPU keeps 11 bits of a position."""
    like, _ = original(layer, x, position_ids)  # dynamic scaling updates the frequencies here
    with without_autocast():
        angles = position_ids.astype("float32").unsqueeze(-1) * layer.inv_freq.astype("float32")
        angles = paddle.concat([angles] * (like.shape[-1] // angles.shape[-1]), -1)
        tables = angles.cos(), angles.sin()
        return tuple(cast(table * layer.attention_scaling, like.dtype) for table in tables)


@in_dynamic_mode
def gemma_norm_wrapper(original: Function, layer: Any, x: Tensor) -> Tensor:
    with without_autocast():
        weight = 1 + widened(layer.weight)
        if getattr(layer, "sees_own_heads", False):
            weight = regions.copy_to_tensor_model_parallel_region(weight)
        return cast(ops.rms_norm(cast(x, weight.dtype), weight, layer.eps), x.dtype)


@in_dynamic_mode
def head_wrapper(
    original: Function,
    lm_output: Tensor,
    logit_weights: Tensor,
    bias: Tensor | None = None,
    transpose_y: bool = False,
    tensor_model_parallel_size: int = 1,
    tensor_parallel_output: bool = True,
    training: bool = True,
) -> Tensor:
    """The library's own leaves out the bias of a split head."""
    return functional.parallel_matmul(
        lm_output, logit_weights, transpose_y, tensor_parallel_output, bias=bias
    )


class UnevenGather:
    """Replaces `AllGatherVarlenOp`, which gathers each rank's labelled tokens for the loss."""

    @staticmethod
    def apply(x: Tensor) -> Tensor:
        comm = ParallelGroup().comm
        return collectives.gather_rows(x, comm, comm.gather_integers(x.shape[0]))


@around
def loss_inputs_wrapper(prepare: Function, criterion: Any, logits: Any, labels: Any) -> Any:
    """With `use_filtered_label_loss`, the losses look for every row's tokens in the first row."""
    logits, *rest = prepare(criterion, getattr(logits, "logits", logits), labels)
    if criterion.use_filtered_label_loss and isinstance(logits, Tensor) and logits.ndim == 3:
        logits = logits.reshape([1, -1, logits.shape[-1]])
    return logits, *rest
