"""Notices a loop that treats a rank's portions of the gradients as if they were all of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.training.gradients import squares_of

_UNEVEN = 1.02  # more than the rounding of a 16-bit gradient


def squared_norms(parameters: Sequence[Tensor]) -> Tensor:
    return paddle.concat([squares_of(parameter) for parameter in parameters])


def refuse_own_clip(before: Tensor | None, now: Tensor, peers: ParallelGroup) -> None:
    """Such a clip scales all of a rank's gradients by one factor, and each rank's by another."""
    both = paddle.stack([paddle.zeros_like(now) if before is None else before, now])
    norms = peers.comm.all_gather(both).numpy().reshape(peers.degree, 2, -1)
    with np.errstate(all="ignore"):
        growths = np.ma.masked_equal(np.nan_to_num(norms[:, 1] / norms[:, 0], posinf=0), 0)
    least, most = growths.min(1).compressed(), growths.max(1).compressed()
    if least.size and (most < least * _UNEVEN).all() and most.max() > least.min() * _UNEVEN:
        raise UsageError(
            "The loop has scaled the gradients by a factor of each rank's own, as a clip written "
            "by hand does. Under group_sharded_parallel a rank has only a part of them. Use "
            'paddle.nn.utils.clip_grad_norm_, or ClipGradByGlobalNorm, or the level "os".'
        )


def refuse_uneven_clearing(reductions_before_it: int, peers: ParallelGroup) -> None:
    if len(set(peers.tell(reductions_before_it, "the end of backward"))) > 1:
        raise UsageError(
            "The ranks have cleared their gradients at different points of this step. Under "
            "group_sharded_parallel each holds a part of all the ranks' sum, so none can drop its "
            'own batch after backward. Skip the backward instead, or use the level "os".'
        )
