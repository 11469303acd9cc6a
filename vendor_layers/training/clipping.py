"""The global gradient norm, in which each element of the whole model counts once."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, _C_ops

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.team import Team
from vendor_layers.mpu import groups
from vendor_layers.training.gradients import owned_part, scale_gradient


def _squares(grad: Tensor) -> Tensor:
    wide = grad if grad.element_size() >= 4 else grad.astype(paddle.float32)
    return _C_ops.squared_l2_norm(wide).reshape([1]).astype(paddle.float32)


def _sum_over(values: Tensor, group: Any) -> Tensor:
    return values if group.nranks == 1 else Team(group).comm.all_reduce(values)


def global_norm(gradients: Sequence[tuple[Tensor, Tensor | None]], tensor: Team) -> float:
    """The norm of complete gradients, alike on every rank. Infinite if any rank's is not finite."""
    counted, checked = [paddle.zeros([1], "float32")], [paddle.zeros([1], "float32")]
    for parameter, grad in gradients:
        if grad is None or 0 in grad.shape:
            continue
        checked.append(_squares(grad))
        shard = getattr(parameter, "vendor_shard", None)
        if not getattr(parameter, "need_clip", True):
            continue
        if shard is not None and shard.has_replicas:
            counted.append(_squares(owned_part(grad, shard)))
        elif getattr(parameter, "is_firstly_shared", True) and (
            tensor.rank == 0 or getattr(parameter, "is_distributed", False)
        ):
            counted.append(checked[-1])
    totals = paddle.stack([paddle.concat(counted).sum(), paddle.concat(checked).sum()])
    if tensor.degree > 1:
        totals = tensor.comm.all_reduce(totals)
    hybrid = groups.hybrid_groups()
    if hybrid is not None:
        if hybrid.get_sep_parallel_world_size() > 1:
            raise UnsupportedError("With sep_degree above 1, clip in fleet.distributed_optimizer.")
        totals = _sum_over(totals, hybrid.get_pipe_parallel_group())
        for group in groups.replica_groups():  # these agree already, unless one has overflowed
            totals = paddle.where(totals.isnan(), paddle.full_like(totals, math.inf), totals)
            totals = Team(group).comm.all_reduce(totals, "max")
    squares, everything = totals.tolist()
    return math.sqrt(squares) if math.isfinite(everything) else math.inf


def clip_factor(norm: float, max_norm: float) -> float:
    if isinstance(max_norm, bool) or not isinstance(max_norm, numbers.Real) or not max_norm > 0:
        raise UsageError(f"max_norm must be a number above 0, not {max_norm!r}.")
    return float(max_norm) / norm if max_norm < norm < math.inf else 1.0


def scale_gradients(parameters: Sequence[Tensor], unscale: float, clip: float) -> None:
    for parameter in parameters:
        factor = unscale * (clip if getattr(parameter, "need_clip", True) else 1.0)
        if factor != 1:
            scale_gradient(parameter, factor)
