"""Segment ids: their checks, the documents that they mark, and positions within those."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Shard

from vendor_layers.backend import Documents
from vendor_layers.comm import calls
from vendor_layers.errors import UsageError
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.sharding import Strategy, register_sharding
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.tensors.dtypes import dtype_name, require_local

INTEGERS = (paddle.int64, paddle.int32, paddle.int16, paddle.int8, paddle.uint8)
_MOST_INTEGERS = 1024  # in one message between the hosts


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


def on_device(indices: np.ndarray) -> Tensor:
    """Read-only. Each layer asks for the same indices, and a copy makes the host wait."""
    return _uploaded(indices.astype(np.int64).tobytes(), indices.shape, paddle.get_device())


@functools.lru_cache(maxsize=16)
def _uploaded(values: bytes, shape: tuple[int, ...], device: str) -> Tensor:
    return paddle.to_tensor(np.frombuffer(values, np.int64).reshape(shape).copy(), place=device)


def of_whole_rows(segment_ids: Tensor, peers: ParallelGroup, shares: Sequence[int]) -> np.ndarray:
    """Ids for the joined shares: a document may begin on one rank and end on another.

    The hosts tell each other each row's first and last id, and a bit for each change of id.
    """
    batch, tokens = segment_ids.shape
    edges, changes = np.zeros((2, batch), np.int64), np.zeros((batch, max(shares)), bool)
    if batch and tokens:
        ids = segment_ids.numpy()
        edges[:], changes[:, 1:tokens] = (ids[:, 0], ids[:, -1]), ids[:, 1:] != ids[:, :-1]
    bits = np.packbits(np.pad(changes.ravel(), (0, -changes.size % 64)))
    told = np.append(edges, bits.view(np.int64))
    call = calls.describe("the documents of packed rows", "integers", told.shape, ())
    parts = np.split(told, range(_MOST_INTEGERS, len(told), _MOST_INTEGERS))
    heard = np.hstack([np.array(peers.comm.share_integers(call, x.tolist())) for x in parts])
    starts, last = [np.zeros((batch, 0), np.uint8)], None
    for message, share in zip(heard.astype(np.int64), shares, strict=True):
        if batch and share:
            theirs = np.unpackbits(message[2 * batch :].view(np.uint8), count=changes.size)
            starts.append(theirs.reshape(changes.shape)[:, :share])
            starts[-1][:, 0] = last is not None and message[:batch] != last
            last = message[batch : 2 * batch]
    return np.hstack(starts).cumsum(1, np.int64).reshape(batch, sum(shares))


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
