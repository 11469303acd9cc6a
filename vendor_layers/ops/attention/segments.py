"""Segment ids: their checks, the documents that they mark, and positions within those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Shard

from vendor_layers.backend import Documents
from vendor_layers.errors import UsageError
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.sharding import Strategy, register_sharding
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.tensors.dtypes import dtype_name, require_local

INTEGERS = (paddle.int64, paddle.int32, paddle.int16, paddle.int8, paddle.uint8)


def check(segment_ids: Any) -> None:
    if not isinstance(segment_ids, Tensor):
        found = type(segment_ids).__name__
    elif segment_ids.dtype not in INTEGERS or segment_ids.ndim != 2:
        found = f"{dtype_name(segment_ids.dtype)} of shape {list(segment_ids.shape)}"
    else:
        return
    raise UsageError(f"segment_ids must be an integer tensor [batch, tokens], not {found}.")


def documents_of(ids: np.ndarray) -> Documents:
    starts = np.ones(ids.shape, bool)
    starts[:, 1:] = ids[:, 1:] != ids[:, :-1]
    return Documents(np.append(np.flatnonzero(starts), ids.size))


def on_host(values: np.ndarray) -> Tensor:
    return paddle.to_tensor(values, place=paddle.CPUPlace())


def of_whole_rows(segment_ids: Tensor, peers: ParallelGroup, shares: Sequence[int]) -> np.ndarray:
    """The ranks' shares, joined: a document may begin on one rank and end on another."""
    batch, tokens = segment_ids.shape
    if 0 in (batch, sum(shares)):
        return np.zeros((batch, sum(shares)), np.int64)
    mine = segment_ids.numpy().astype(np.int64).reshape(batch, tokens)
    return peers.comm.all_gather(paddle.to_tensor(mine.T.copy()), shares).numpy().T.copy()


@register_sharding(lambda ranks, **_: [Strategy([Shard(0)], [Shard(0)])])
def segment_positions(segment_ids: Tensor, *, group: Group | None = None) -> Tensor:
    """Each token's position in its document: int64 `[batch, tokens]`, from 0 in each run of ids.

    Args:
        segment_ids: As `attention` takes them. They are read on the host.
        group: The ranks that share the sequence, which all call this. The ids and the result are
            this rank's run of it, and a document that began on an earlier rank counts on.
    """
    check(segment_ids)
    peers = None if group is None else ParallelGroup(group)
    (batch, tokens), first = segment_ids.shape, 0
    if peers is not None and peers.degree > 1:
        require_local("segment_positions over a group", segment_ids)
        shares = peers.tell(tokens, f"segment_positions, batch {batch}")
        ids, first = of_whole_rows(segment_ids, peers, shares), sum(shares[: peers.rank])
    else:
        ids = segment_ids.numpy()
    documents = documents_of(ids)
    positions = np.arange(ids.size) - documents.offsets[:-1].repeat(documents.lengths)
    return paddle.to_tensor(positions.reshape(ids.shape)[:, first : first + tokens].copy())
