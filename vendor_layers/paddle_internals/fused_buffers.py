"""The flat buffers in which fleet's sharded optimizers communicate gradients."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils.tensor_fusion_helper import HOOK_ACTION

from vendor_layers.paddle_internals.groups import Group

REDUCE = "paddle.distributed.fleet.utils.tensor_fusion_helper.FusedCommBuffer._comm_grads"
_FINISHED = SimpleNamespace(wait=lambda: None)


def group_of(buffer: Any) -> Group:
    return buffer._comm_group


def wait(buffer: Any) -> None:
    if buffer._task is not None:
        buffer._task.wait()


@paddle.no_grad()
def reduce_gradients(
    buffer: Any, all_reduce: Callable[[Tensor], Tensor], reduce_scatter: Callable[[Tensor], Tensor]
) -> None:
    """Does the work of a buffer's `REDUCE`, with two collectives that sum."""
    if not buffer.need_reduce_scale_sync():
        return
    gradients, group = buffer.grad_storage, group_of(buffer)
    if buffer._use_reduce_avg or not buffer._scale_after_comm:
        gradients.scale_(1 / group.nranks)
    if buffer._act != HOOK_ACTION.REDUCE_SCATTER:
        paddle.assign(all_reduce(gradients), gradients)
    elif buffer._free_grads_in_comm:
        buffer._reset_grad_storage(reduce_scatter(gradients))
    else:
        share = reduce_scatter(gradients)
        start = len(share) * max(group.rank, 0)
        paddle.assign(share, gradients._slice(start, start + len(share)))
    buffer._task = _FINISHED
