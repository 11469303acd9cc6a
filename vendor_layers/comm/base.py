"""Collectives on a device's own library (NCCL, HCCL, BKCL, ...), through Paddle's process group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor, _C_ops
from paddle.base import core
from paddle.base.framework import _current_expected_place_

from vendor_layers.errors import UsageError

if TYPE_CHECKING:
    from paddle.distributed.communication.group import Group

    from vendor_layers.backend import Refusal

Pending = Callable[[], Tensor]
REDUCTIONS = {"sum": core.ReduceOp.SUM, "max": core.ReduceOp.MAX, "min": core.ReduceOp.MIN}


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


def contiguous(x: Tensor) -> Tensor:
    # Tensor.contiguous() would change the caller's tensor as well.
    return x if x.is_contiguous() else x.detach().clone().contiguous()


def _empty_rows(x: Tensor, rows: int) -> Tensor:
    return _C_ops.empty([rows, *x.shape[1:]], x.dtype, _current_expected_place_())


def _pad_rows(x: Tensor, rows: int) -> Tensor:
    missing = rows - x.shape[0]
    if missing == 0:
        return x
    padding = paddle.zeros([missing, *x.shape[1:]], x.dtype)
    return paddle.concat([x, padding]) if x.shape[0] else padding


def take_rows(x: Tensor, start: int, stop: int) -> Tensor:
    if start == stop:
        return paddle.zeros([0, *x.shape[1:]], x.dtype)
    return x[start:stop]


class Communicator:
    """The collectives of one group. They record no gradient, and leave their input as it is.

    Gathers and scatters work along axis 0. `sizes` gives every rank's length there, and None
    means equal lengths. `overwrite=True` lets an all-reduce reuse its input's memory.

    Attributes:
        group: Paddle's group. `rank` and `size` are within it.
        transport: A label for `explain`.
        on_host: Whether tensors live in host memory, so that reading them costs no device wait.
        fallback: Why this is not the communicator that its backend prefers, if it is not.
    """

    on_host = False
    fallback: Refusal | None = None

    def __init__(self, group: Group) -> None:
        self.group = group
        self.rank: int = group.rank
        self.size: int = group.nranks
        self.transport: str = group.process_group.name().lower()
        self._process_group = group.process_group

    def all_reduce(self, x: Tensor, op: str = "sum", *, overwrite: bool = False) -> Tensor:
        """The elementwise "sum", "max" or "min" over the ranks."""
        reduction = self._reduction(op)
        out = self._writable(x, overwrite)
        if 0 not in out.shape:
            self._process_group.all_reduce_on_calc_stream(out, reduction)
        return out

    def all_gather(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Every rank's `x`, joined in rank order."""
        sizes = self._gather_sizes(x, sizes)
        longest = max(sizes)
        out = _empty_rows(x, longest * self.size)
        if 0 not in out.shape:
            self._all_gather_into(out, contiguous(_pad_rows(x, longest)))
        if min(sizes) == longest:
            return out
        return paddle.concat(
            [out[rank * longest : rank * longest + size] for rank, size in enumerate(sizes) if size]
        )

    def reduce_scatter(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """This rank's rows of the sum over the ranks."""
        padded, out, rows = self._scatter_buffers(x, sizes)
        if 0 not in out.shape:
            self._process_group.reduce_scatter_tensor_on_calc_stream(out, padded, core.ReduceOp.SUM)
        return out if rows == out.shape[0] else take_rows(out, 0, rows)

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        """The `x` of the group's rank `source`. Others pass a tensor of its shape and dtype."""
        self._check_source(source)
        out = self._writable(x, overwrite=False)
        if 0 not in out.shape:
            self._process_group.broadcast(out, source, True).wait()
        return out

    def start_all_reduce(self, x: Tensor) -> Pending:
        """Begin a sum that may overwrite `x`. Call the result to wait for it."""
        if self.on_host or 0 in x.shape:
            out = self.all_reduce(x, overwrite=True)
            return lambda: out
        out = self._writable(x, overwrite=True)
        task = self._process_group.all_reduce(out, core.ReduceOp.SUM, False)

        def wait() -> Tensor:
            task.wait()
            return out

        return wait

    def start_reduce_scatter(self, x: Tensor, sizes: Sequence[int] | None = None) -> Pending:
        """Begin a `reduce_scatter`. Call the result to wait for it."""
        if self.on_host or 0 in x.shape:
            done = self.reduce_scatter(x, sizes)
            return lambda: done
        padded, out, rows = self._scatter_buffers(x, sizes)
        task = self._process_group.reduce_scatter_tensor(out, padded, core.ReduceOp.SUM, False)

        def wait(_alive_until_done: Tensor = padded) -> Tensor:
            task.wait()
            return out if rows == out.shape[0] else take_rows(out, 0, rows)

        return wait

    def gather_integers(self, value: int) -> tuple[int, ...]:
        """Every rank's `value`. On an accelerator the host waits for the device."""
        return tuple(self.all_gather(paddle.to_tensor([value], "int64")).tolist())

    def close(self) -> None:
        """Release what this communicator holds. Paddle's group stays as it is."""

    def _all_gather_into(self, out: Tensor, x: Tensor) -> None:
        self._process_group.all_gather_into_tensor_on_calc_stream(out, x)

    @staticmethod
    def _reduction(op: str) -> Any:
        if op not in REDUCTIONS:
            raise UsageError(f"Unknown reduction {op!r}. Use one of {', '.join(REDUCTIONS)}.")
        return REDUCTIONS[op]

    def _check_source(self, source: int) -> None:
        if source not in range(self.size):
            raise UsageError(f"The source {source!r} is not a rank within a group of {self.size}.")

    @staticmethod
    def _writable(x: Tensor, overwrite: bool) -> Tensor:
        if overwrite and x.is_contiguous():
            return x
        return x.detach().clone().contiguous()

    def _gather_sizes(self, x: Tensor, sizes: Sequence[int] | None) -> Sequence[int]:
        shape = x.shape
        if not shape:
            raise UsageError("A scalar has no axis to gather along. Reshape it to [1] first.")
        if sizes is None:
            return (shape[0],) * self.size
        if len(sizes) != self.size or sizes[self.rank] != shape[0]:
            raise UsageError(
                f"Rank {self.rank} of {self.size} holds {shape[0]} rows, but the ranks' shares "
                f"are {list(sizes)}. Earlier ranks take the remainder of an uneven split."
            )
        return sizes

    def _scatter_sizes(self, x: Tensor, sizes: Sequence[int] | None) -> Sequence[int]:
        shape = x.shape
        if not shape:
            raise UsageError("A scalar has no axis to scatter along. Use all_reduce.")
        shares = (shape[0] // self.size,) * self.size if sizes is None else sizes
        if len(shares) != self.size or sum(shares) != shape[0]:
            raise UsageError(
                f"{shape[0]} rows cannot be scattered over {self.size} ranks as {list(shares)}. "
                "Pass sizes that add up."
            )
        return shares

    def _scatter_buffers(
        self, x: Tensor, sizes: Sequence[int] | None
    ) -> tuple[Tensor, Tensor, int]:
        """The input padded to equal shares, an output of one share, and its rows that count."""
        sizes = self._scatter_sizes(x, sizes)
        longest = max(sizes)
        if min(sizes) != longest:
            starts = [sum(sizes[:rank]) for rank in range(self.size)]
            x = paddle.concat(
                [
                    _pad_rows(take_rows(x, start, start + size), longest)
                    for start, size in zip(starts, sizes, strict=True)
                ]
            )
        return contiguous(x), _empty_rows(x, longest), sizes[self.rank]
