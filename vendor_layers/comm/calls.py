"""A fixed-size description of a collective call, which the ranks compare."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

from vendor_layers.errors import CollectiveError
from vendor_layers.tensors.dtypes import dtype_name

CALL_BYTES = 128
"""The length of the `call` that a communicator's `run_` methods get."""
_THREAD_BYTES = 8  # at the end
_TEXT_BYTES = CALL_BYTES - _THREAD_BYTES
_MAIN_THREAD = b" " * _THREAD_BYTES
MAIN_THREAD_ID = threading.main_thread().ident
_TRANSFER = "transfer"
Exchange = Callable[[bytes], Sequence[bytes]]


@functools.lru_cache(maxsize=4096)
def describe(operation: str, dtype: Any, shape: tuple[int, ...], sizes: tuple[int, ...]) -> bytes:
    """`shape` and `sizes` must be what every rank passes alike."""
    text = f"{operation} of {dtype_name(dtype)} {list(shape)}"
    if len(set(sizes)) > 1:
        text += f" in shares {list(sizes)}"
    encoded = text.encode()
    if len(encoded) > _TEXT_BYTES:
        digest = hashlib.sha256(encoded).hexdigest()[:16].encode()
        encoded = encoded[: _TEXT_BYTES - 20] + b"... " + digest
    return encoded.ljust(CALL_BYTES)


def describe_transfer(dtype: Any, shape: Sequence[int], source: int, destination: int) -> bytes:
    return describe(f"{_TRANSFER} from rank {source} to rank {destination}", dtype, (*shape,), ())


def describe_note(source: int, destination: int) -> bytes:
    return f"a {_TRANSFER} from rank {source} to rank {destination}".encode().ljust(CALL_BYTES)


def _signature(thread: threading.Thread) -> bytes:
    is_main = thread is threading.main_thread()
    return (
        _MAIN_THREAD if is_main else hashlib.sha256(thread.name.encode()).digest()[:_THREAD_BYTES]
    )


def signed(call: bytes) -> bytes:
    """`call`, as made by this thread."""
    return call[:_TEXT_BYTES] + _signature(threading.current_thread())


def agree(ranks: Sequence[int], call: bytes, exchange: Exchange) -> None:
    """Raise unless all of `ranks` make this call. `exchange` gives each one's bytes for ours."""
    heard = exchange(call)
    if heard.count(call) == len(heard):
        return
    if len({theirs[:_TEXT_BYTES] for theirs in heard}) > 1:
        raise disagreement(ranks, list(map(readable, heard)))
    # One thread on each rank may have any name. It is a mix-up if another has the name heard.
    callers = {theirs[_TEXT_BYTES:] for theirs in heard}
    others = set(threading.enumerate()) - {threading.current_thread()}
    doubt = bytes([not callers.isdisjoint(map(_signature, others))]).ljust(CALL_BYTES)
    doubts = [answer[0] for answer in exchange(doubt)]
    if all(doubts) if _MAIN_THREAD in callers else any(doubts):
        raise two_threads(call)


def two_threads(call: bytes) -> CollectiveError:
    return CollectiveError(
        f"Two threads are using one group, so the ranks cannot tell whose {readable(call)} is "
        "whose. Give each thread a group of its own, from paddle.distributed.new_group."
    )


def readable(call: bytes) -> str:
    """A `call` in words, for a message."""
    return call[:_TEXT_BYTES].decode(errors="replace").strip()


def name_ranks(ranks: Sequence[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)


class Disagreement(CollectiveError):
    """Every rank raises this at the same point, so their communicator stays in step."""


def disagreement(ranks: Sequence[int], calls: Sequence[str]) -> CollectiveError:
    sides = "".join(f"\n  rank {rank}: {call}" for rank, call in zip(ranks, calls, strict=True))
    # Only two ranks take part in a transfer, so one against a collective leaves the rest behind.
    in_step = len({call.startswith(_TRANSFER) for call in calls}) == 1
    return (Disagreement if in_step else CollectiveError)(
        f"The ranks made different collective calls:{sides}\n"
        "Every rank of a group must run the same operations, in the same order, on the same "
        "shapes and dtypes."
    )


def rank_died(ranks: Sequence[int], doing: str) -> CollectiveError:
    """The error to raise when these ranks have ended or left the group."""
    return CollectiveError(
        f"Lost {name_ranks(ranks)} during {doing}: the process has ended or left the group. "
        "Its own log has the cause."
    )


def rank_stalled(ranks: Sequence[int], doing: str, seconds: float) -> CollectiveError:
    """The error to raise when these ranks have not come within `seconds`."""
    return CollectiveError(
        f"Waited {seconds:g} s for {name_ranks(ranks)} to join {doing}. Look for code that only "
        "some ranks run, or raise VENDOR_LAYERS_TIMEOUT if a rank is just slow."
    )
