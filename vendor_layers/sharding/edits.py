"""Notices a loop that treats a rank's portions of the gradients or state as the whole."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence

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


def refuse_shared_state(
    state: Mapping[str, object], in_runs: Sequence[Tensor], peers: ParallelGroup
) -> None:
    """Every rank's runs have the same names and shapes, so Paddle would take any rank's state."""
    prefixes, checksum = tuple(f"{parameter.name}_" for parameter in in_runs), 0
    for name in sorted(name for name in state if name.startswith(prefixes)):
        values = np.asarray(state[name])
        if values.size and (values != values.flat[0]).any():  # unlike a count, or a fresh moment
            checksum = zlib.crc32(values.tobytes(), checksum)
    heard = list(filter(None, peers.tell(checksum >> 1, "the optimizer's set_state_dict")))
    if len(set(heard)) < len(heard):
        raise UsageError(
            'Several ranks were given the same optimizer state. At the level "p_g_os", state_dict '
            "has only one rank's part. Give each rank its own file, or use checkpoint.save."
        )


def refuse_uneven_clearing(reductions_before_it: int, peers: ParallelGroup) -> None:
    if len(set(peers.tell(reductions_before_it, "the end of backward"))) > 1:
        raise UsageError(
            "The ranks have cleared their gradients at different points of this step. Under "
            "group_sharded_parallel each holds a part of all the ranks' sum, so none can drop its "
            'own batch after backward. Skip the backward instead, or use the level "os".'
        )
