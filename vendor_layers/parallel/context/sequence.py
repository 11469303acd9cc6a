"""A rank's share of a batch, its positions, and its part in the loss."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.core.layout import even_range, whole_number
from vendor_layers.errors import UsageError
from vendor_layers.mesh import collectives
from vendor_layers.mesh.axes import CONTEXT, TENSOR_Y, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.arguments import require_floats, zeros_from
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.tensors.dtypes import cast, widened


def _share(positions: range, axis: str) -> range:
    mesh = current_mesh()
    return positions[slice(*even_range(len(positions), mesh.size(axis), mesh.rank(axis)))]


def get_context_parallel_positions(length: int) -> range:
    """Where this rank's tokens lie in a sequence of `length`, as `numpy.array_split` cuts it."""
    current_mesh().has_cut_sequences = True
    return _share(range(whole_number("The sequence's length", length, 0)), CONTEXT)


def get_attention_positions(length: int) -> range:
    """The same inside attention, where `tp_y` cuts the share again. Rotary tables need these."""
    return _share(get_context_parallel_positions(length), TENSOR_Y)


@untraced
def get_batch_on_this_cp_rank(batch: Any, axis: int = 1) -> Any:
    """This rank's run along `axis` of a tensor or array, or of each in a tuple, list or dict.

    Shift the labels first: the last token of a run predicts the first of the next.
    """

    def cut(x: Any) -> Any:
        if not isinstance(x, Tensor | np.ndarray):
            return x
        if not -x.ndim <= axis < x.ndim:
            raise UsageError(
                f"The batch has a tensor of shape {list(x.shape)}, with no axis {axis} to cut. "
                "Pass only what has a value for each token."
            )
        mine = get_context_parallel_positions(x.shape[axis])
        if len(mine) == x.shape[axis]:
            return x
        if isinstance(x, np.ndarray):
            return x.take(mine, axis)
        if not mine:
            return zeros_from([*x.shape[:axis], 0, *x.shape[axis % x.ndim + 1 :]], x)
        return paddle.slice(x, [axis % x.ndim], [mine.start], [mine.stop]).contiguous()

    return paddle.utils.map_structure(cut, batch)


@untraced
def context_parallel_loss(losses: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean of all the context group's tokens' losses, alike on its ranks.

    Backward gives this rank's part of the gradient, and the step sums the parts.

    Args:
        weights: How much each token counts, such as `labels != -100`. With none, the loss is 0.
    """
    require_floats("context_parallel_loss", losses=losses)
    losses = widened(losses)
    if weights is None:
        total, count = losses.sum(), paddle.full([], losses.size, losses.dtype)
    elif weights.size == losses.size:
        weights = cast(weights.detach(), losses.dtype).reshape(losses.shape)
        counted = paddle.where(weights != 0, losses, paddle.zeros_like(losses))  # not 0 * inf
        total, count = (counted * weights).sum(), weights.sum()
    else:
        raise UsageError(
            f"The losses have shape {list(losses.shape)}, and the weights {list(weights.shape)}. "
            "Cut the weights with mpu.get_batch_on_this_cp_rank, as the labels are."
        )
    if (peers := ParallelGroup(axis=CONTEXT)).degree > 1:
        mine = paddle.concat([total.reshape([1]), count.reshape([1])])
        both = collectives.reduce_from(mine, peers.comm)
        total, count = both[0], both[1].detach()
    return total / (count + (count == 0).astype(count.dtype))
