"""Whether the ranks of a group hold the same values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor
from zlib_ng.zlib_ng import crc32

from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.storage import host_array
from vendor_layers.tensors import substitutes
from vendor_layers.tensors.views import contiguous

_COMPARING = "a comparison of the ranks' tensors"


def _real(x: Tensor) -> Tensor:
    return (paddle.as_real(x) if x.is_complex() else x).detach().astype("float32")


def checksum(x: Tensor | None) -> Tensor:
    """Two float32 of all the values, made where they are, so that no device is waited for."""
    if x is None or 0 in x.shape:
        return paddle.zeros([2], "float32")
    if not x.place.is_cpu_place():
        x = _real(x)
        return paddle.concat([operators.squared_l2_norm(x).reshape([1]), x.sum().reshape([1])])
    x = contiguous(x.detach())
    code = crc32(host_array(x, np.dtype(f"V{x.element_size()}")).reshape(-1).view(np.uint8).data)
    return operators.sent_to_device(divmod(code, 1 << 16), "float32")


def differing(checksums: Sequence[Tensor], peers: ParallelGroup) -> list[bool]:
    """For each, whether some rank has another. It waits for an accelerator."""
    if not checksums:
        return []
    gathered = peers.comm.all_gather(paddle.concat(checksums)).numpy()
    by_rank = np.nan_to_num(gathered, nan=np.inf).reshape(peers.degree, -1, 2)
    return (by_rank != by_rank[0]).any((0, 2)).tolist()


def differ_beyond_rounding(x: Tensor, peers: ParallelGroup) -> bool:
    """Some accelerators' kernels add in an order that varies, so replicas may not be bit-equal."""
    if len(set(peers.tell(int(x.size), _COMPARING))) > 1:
        return True
    if 0 in x.shape:
        return False
    tolerance = max(1e-5, 2 * paddle.finfo(x.dtype).eps) if x.is_floating_point() else 0.0
    mine = _real(x).reshape([-1])
    first = peers.comm.broadcast(mine)
    is_finite = substitutes.is_finite(mine) & substitutes.is_finite(first)
    mine, first = (paddle.where(is_finite, y, paddle.zeros_like(y)) for y in (mine, first))
    is_far = (mine - first).abs().max() > first.abs().max() * tolerance
    return peers.on_any_rank(bool(is_far), _COMPARING)
