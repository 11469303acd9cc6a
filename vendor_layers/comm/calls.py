"""A fixed-size description of a collective call, which host transports compare between ranks."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from vendor_layers.comm.base import dtype_name
from vendor_layers.errors import CollectiveError

CALL_BYTES = 128


@functools.lru_cache(maxsize=4096)
def describe(operation: str, dtype: Any, shape: tuple[int, ...], sizes: tuple[int, ...]) -> bytes:
    """`shape` and `sizes` must be what every rank passes alike."""
    text = f"{operation} of {dtype_name(dtype)} {list(shape)}"
    if len(set(sizes)) > 1:
        text += f" in shares {list(sizes)}"
    encoded = text.encode()
    if len(encoded) > CALL_BYTES:
        digest = hashlib.sha256(encoded).hexdigest()[:16].encode()
        encoded = encoded[: CALL_BYTES - 20] + b"... " + digest
    return encoded.ljust(CALL_BYTES)


def describe_gather(dtype: Any, shape: Sequence[int], sizes: Sequence[int]) -> bytes:
    return describe("all_gather", dtype, (max(sizes), *shape[1:]), tuple(sizes))


def readable(call: bytes) -> str:
    return call.decode(errors="replace").strip()


def name_ranks(ranks: Sequence[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)


class Disagreement(CollectiveError):
    """Every rank raises this at the same point, so their communicator stays in step."""


def disagreement(ranks: Sequence[int], calls: Sequence[bytes]) -> CollectiveError:
    sides = "".join(
        f"\n  rank {rank}: {readable(call)}" for rank, call in zip(ranks, calls, strict=True)
    )
    return Disagreement(
        f"The ranks made different collective calls:{sides}\n"
        "Every rank of a group must run the same operations, in the same order, on the same "
        "shapes and dtypes."
    )


def death(ranks: Sequence[int], doing: str) -> CollectiveError:
    return CollectiveError(
        f"Lost {name_ranks(ranks)} during {doing}: the process has ended or left the group. "
        "Its own log has the cause."
    )


def stall(ranks: Sequence[int], doing: str, seconds: float) -> CollectiveError:
    return CollectiveError(
        f"Waited {seconds:g} s for {name_ranks(ranks)} to join {doing}. Look for code that only "
        "some ranks run, or raise VENDOR_LAYERS_TIMEOUT if a rank is just slow."
    )
