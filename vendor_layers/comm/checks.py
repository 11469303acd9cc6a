"""What makes a call to a communicator valid, on any transport."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

from paddle import Tensor

from vendor_layers.comm import calls
from vendor_layers.errors import UsageError

UNSTATED = -1


def member(role: str, rank: int, size: int, but: int | None = None) -> None:
    if not isinstance(rank, numbers.Integral) or rank not in range(size):
        raise UsageError(f"The {role} {rank!r} is not a rank within a group of {size}.")
    if rank == but:
        raise UsageError(
            f"The {role} {rank} is this rank itself. Name another, or keep the tensor."
        )


def counts(name: str, sizes: Sequence[int], size: int) -> tuple[int, ...]:
    whole = all(type(n) is int or isinstance(n, numbers.Integral) for n in sizes)
    if len(sizes) != size or not whole or min(sizes) < 0:
        raise UsageError(
            f"{name} must be a count of rows for each of {size} ranks, not {list(sizes)}."
        )
    return tuple(map(int, sizes))


def gather_sizes(x: Tensor, sizes: Sequence[int] | None, rank: int, size: int) -> tuple[int, ...]:
    shape = x.shape
    if not shape:
        raise UsageError("A scalar has no axis to gather along. Reshape it to [1] first.")
    if sizes is None:
        return (shape[0],) * size
    if len(sizes) != size or sizes[rank] != shape[0] or min(sizes) < 0:
        raise UsageError(
            f"Rank {rank} of {size} holds {shape[0]} rows, but the ranks' shares "
            f"are {list(sizes)}. Earlier ranks take the remainder of an uneven split."
        )
    return tuple(sizes)


def scatter_sizes(x: Tensor, sizes: Sequence[int] | None, size: int) -> tuple[int, ...]:
    shape = x.shape
    if not shape:
        raise UsageError("A scalar has no axis to scatter along. Reshape it to [1] first.")
    shares = (shape[0] // size,) * size if sizes is None else tuple(sizes)
    if len(shares) != size or sum(shares) != shape[0] or min(shares) < 0:
        raise UsageError(
            f"{shape[0]} rows cannot be scattered over {size} ranks as {list(shares)}. "
            "Pass sizes that add up."
        )
    return shares


def all_to_all_plan(
    x: Tensor, send_sizes: Sequence[int] | None, receive_sizes: Sequence[int] | None, size: int
) -> tuple[int, ...]:
    """The rows for each rank, and then those expected from each."""
    sent = None if send_sizes is None else counts("send_sizes", send_sizes, size)
    plan = scatter_sizes(x, sent, size)
    if receive_sizes is None:
        return plan + (UNSTATED,) * size
    return plan + counts("receive_sizes", receive_sizes, size)


def matching_counts(ranks: Sequence[int], plans: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    """The rows that each rank sends to each. A plan is those, and then the rows that it expects."""
    size = len(ranks)
    sent, expected = [plan[:size] for plan in plans], [plan[size:] for plan in plans]
    for receiver, wanted in enumerate(expected):
        if any(n not in (UNSTATED, row[receiver]) for n, row in zip(wanted, sent, strict=True)):
            sides = [
                f"all_to_all sending {list(out)} rows"
                + f" and expecting {list(back)}" * (UNSTATED not in back)
                for out, back in zip(sent, expected, strict=True)
            ]
            raise calls.disagreement(ranks, sides)
    return sent
