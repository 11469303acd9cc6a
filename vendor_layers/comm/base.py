"""`Communicator`: it checks each call, and runs it on the device's library (NCCL, HCCL, ...)."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

import paddle
from paddle import Tensor

from vendor_layers.comm import calls, checks, mailboxes
from vendor_layers.comm.carrying import CarryingLibrary
from vendor_layers.core.layout import whole_number
from vendor_layers.errors import CollectiveError, UsageError
from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.groups import REDUCTIONS, Group
from vendor_layers.tensors.dtypes import require_local
from vendor_layers.tensors.views import contiguous, take_rows

if TYPE_CHECKING:
    from vendor_layers.backend.refusal import Refusal

Pending = Callable[[], Tensor]
Sizes = Sequence[int]
_Result = TypeVar("_Result")
_LABEL = "A collective"
_LENGTHS = calls.describe("all_gather", "lengths", (1,), ())
# Each public call, and the method that a transport overrides to carry it.
_CARRIED_BY = {
    "all_reduce": "run_all_reduce",
    "all_gather": "run_all_gather",
    "reduce_scatter": "run_reduce_scatter",
    "broadcast": "run_broadcast",
    "all_to_all": "run_all_to_all",
    "send": "run_transfer",
    "receive": "run_transfer",
}
failed_groups: WeakSet[Group] = WeakSet()  # whose library may be stuck in a call


def _empty_rows(x: Tensor, rows: int) -> Tensor:
    return operators.empty([rows, *x.shape[1:]], x.dtype)


def _pad_rows(x: Tensor, rows: int) -> Tensor:
    missing = rows - x.shape[0]
    if missing == 0:
        return x
    padding = paddle.zeros([missing, *x.shape[1:]], x.dtype)
    return paddle.concat([x, padding]) if x.shape[0] else padding


def _runs(x: Tensor, sizes: Sizes) -> list[Tensor]:
    starts = [0, *itertools.accumulate(sizes)]
    return [take_rows(x, start, stop) for start, stop in itertools.pairwise(starts)]


def _writable(x: Tensor, overwrite: bool) -> Tensor:
    return x if overwrite and x.is_contiguous() else x.detach().clone().contiguous()


class Communicator:
    """The collectives of one group. They record no gradient, and leave their input as it is.

    Gathers and scatters work along axis 0. `sizes` gives every rank's length there, and None
    means equal lengths. Ranks are numbered within the group. One thread at a time may call.

    A transport overrides the `run_` methods. They get checked arguments, and `call`: bytes that are
    equal on all ranks unless these have made different calls. The `start_` calls go
    through them too, and then finish before they return.

    Attributes:
        group: Paddle's group. `rank` and `size` are within it.
        transport: A label for `explain`.
        on_host: Whether tensors live in host memory, so that reading them costs no device wait.
        fallback: Why this is not the communicator that its backend prefers, if it is not.
        closed: Set by a transport whose `close` leaves it unable to run.
    """

    on_host = False
    fallback: Refusal | None = None
    closed = False

    def __init__(self, group: Group) -> None:
        for name, carrier in _CARRIED_BY.items():
            if self._overrides(name):
                raise UsageError(
                    f"{type(self).__name__} overrides {name}, which not every collective passes "
                    f"through. Override {carrier} instead."
                )
        self.group = group
        self.rank: int = group.rank
        self.size: int = group.nranks
        self._process_group = group.process_group
        self._paddles = CarryingLibrary(self._process_group, self.size, self.rank)
        self.transport: str = self._paddles.name
        self._in_use = threading.RLock()
        self._out_of_order: str | None = None
        # Now and not at first use, so that the others can tell if this rank dies.
        mailboxes.mailbox()
        if self.size > 2:
            self._paddles.connect_together()

    def all_reduce(self, x: Tensor, op: str = "sum", *, overwrite: bool = False) -> Tensor:
        """The elementwise "sum", "max" or "min". `overwrite=True` lets it reuse `x`'s memory."""
        if op not in REDUCTIONS:
            raise UsageError(f"Unknown reduction {op!r}. Use one of {', '.join(REDUCTIONS)}.")
        call = self._describe(f"all_reduce({op})", x, x.shape)
        return self._perform(self.run_all_reduce, call, x, op, overwrite)

    def all_gather(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Every rank's `x`, joined in rank order."""
        sizes = checks.gather_sizes(x, sizes, self.rank, self.size)
        call = self._describe("all_gather", x, (max(sizes), *x.shape[1:]), sizes)
        return self._perform(self.run_all_gather, call, x, sizes)

    def reduce_scatter(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """This rank's rows of the sum over the ranks."""
        sizes = checks.scatter_sizes(x, sizes, self.size)
        call = self._describe("reduce_scatter", x, x.shape, sizes)
        return self._perform(self.run_reduce_scatter, call, x, sizes)

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        """The `x` of the group's rank `source`. Others pass a tensor of its shape and dtype."""
        checks.member("source", source, self.size)
        call = self._describe(f"broadcast({source})", x, x.shape)
        return self._perform(self.run_broadcast, call, x, source)

    def all_to_all(
        self, x: Tensor, send_sizes: Sizes | None = None, receive_sizes: Sizes | None = None
    ) -> Tensor:
        """Send each rank its run of `send_sizes` rows, and join what arrives in rank order.

        The ranks tell each other their counts, so `receive_sizes` is only checked.
        """
        if send_sizes is not None:
            send_sizes = checks.counts("send_sizes", send_sizes, self.size)
        plan = checks.scatter_sizes(x, send_sizes, self.size)
        if receive_sizes is None:
            plan += (checks.UNSTATED,) * self.size
        else:
            plan += checks.counts("receive_sizes", receive_sizes, self.size)
        call = self._describe("all_to_all in rows", x, x.shape[1:])
        return self._perform(self.run_planned_all_to_all, call, x, plan)

    def send(self, x: Tensor, destination: int) -> None:
        """It waits until `destination` is in `receive`, so two ranks must not both send first.

        If it is a device group's first call, it also waits until the other ranks make theirs.
        """
        checks.member("destination", destination, self.size, but=self.rank)
        require_local(_LABEL, x)
        ends = self.group.ranks[self.rank], self.group.ranks[destination]
        call = calls.describe_transfer(x.dtype, x.shape, *ends)
        self._perform(self.run_transfer, call, contiguous(x), self.rank, int(destination))

    def receive(self, shape: Sequence[int], dtype: Any, source: int) -> Tensor:
        """What `source` sends, which must have this shape and dtype."""
        checks.member("source", source, self.size, but=self.rank)
        out = paddle.empty([whole_number("A tensor's size", size, 0) for size in shape], dtype)
        ends = self.group.ranks[source], self.group.ranks[self.rank]
        call = calls.describe_transfer(out.dtype, out.shape, *ends)
        self._perform(self.run_transfer, call, out, int(source), self.rank)
        return out

    def start_all_reduce(self, x: Tensor) -> Pending:
        """Begin a sum that may overwrite `x`. Call the result to wait for it."""
        if self.on_host or 0 in x.shape or self._overrides("run_all_reduce"):
            done = self.all_reduce(x, overwrite=True)
            return lambda: done
        call, out = self._describe("all_reduce(sum)", x, x.shape), _writable(x, overwrite=True)
        wait = self._perform(lambda _: self._paddles.start_all_reduce(out), call)
        return lambda: (wait(), out)[1]

    def start_reduce_scatter(self, x: Tensor, sizes: Sequence[int] | None = None) -> Pending:
        """Begin a `reduce_scatter`. Call the result to wait for it."""
        if self.on_host or 0 in x.shape or self._overrides("run_reduce_scatter"):
            done = self.reduce_scatter(x, sizes)
            return lambda: done
        sizes = checks.scatter_sizes(x, sizes, self.size)
        call, rows = self._describe("reduce_scatter", x, x.shape, sizes), sizes[self.rank]
        padded, out = self._equal_shares(x, sizes)
        wait = self._perform(lambda _: self._paddles.start_reduce_scatter(out, padded), call)

        def result(_alive_until_done: Tensor = padded) -> Tensor:
            wait()
            return out if rows == out.shape[0] else take_rows(out, 0, rows)

        return result

    def gather_integers(self, value: int) -> tuple[int, ...]:
        """Every rank's `value`. It never waits for a device."""
        return tuple([row[0] for row in self.share_integers(_LENGTHS, [int(value)])])

    def share_integers(self, call: bytes, values: Sizes) -> Sequence[Sizes]:
        """Every rank's `values`, if all make this `call`. It never waits for a device."""
        return self._perform(self.run_share_integers, call, values)

    def close(self) -> None:
        """Release what this communicator holds. Paddle's group stays as it is."""

    def run_all_reduce(self, call: bytes, x: Tensor, op: str, overwrite: bool) -> Tensor:
        """The reduction of every rank's `x`, which may be changed only if `overwrite`."""
        out = _writable(x, overwrite)
        if 0 not in out.shape:
            self._use_library(call, self._paddles.all_reduce, out, op)
        return out

    def run_all_gather(self, call: bytes, x: Tensor, sizes: Sizes) -> Tensor:
        """Every rank's `x`, joined along axis 0. Rank i has `sizes[i]` rows."""
        longest = max(sizes)
        out = _empty_rows(x, longest * self.size)
        if 0 not in out.shape:
            mine = contiguous(_pad_rows(x, longest))
            self._use_library(call, self._paddles.all_gather, out, mine)
        if min(sizes) == longest:
            return out
        return paddle.concat(
            [out[rank * longest : rank * longest + size] for rank, size in enumerate(sizes) if size]
        )

    def run_reduce_scatter(self, call: bytes, x: Tensor, sizes: Sizes) -> Tensor:
        """This rank's `sizes[self.rank]` rows of the sum of every rank's `x`."""
        padded, out = self._equal_shares(x, sizes)
        if 0 not in out.shape:
            self._paddles.reduce_scatter(out, padded)
        return out if sizes[self.rank] == out.shape[0] else take_rows(out, 0, sizes[self.rank])

    def run_broadcast(self, call: bytes, x: Tensor, source: int) -> Tensor:
        """The `x` of the group's rank `source`."""
        out = _writable(x, overwrite=False)
        if 0 not in out.shape:
            self._use_library(call, self._paddles.broadcast, out, source)
        return out

    def run_share_integers(self, call: bytes, values: Sizes) -> Sequence[Sizes]:
        """Compare `call`, and return every rank's `values`, with no wait for a device."""
        return self._meet(range(self.size), call, values)

    def run_planned_all_to_all(self, call: bytes, x: Tensor, plan: Sizes) -> Tensor:
        """Share the plans, and then move the rows. A transport may do both at once.

        A plan is the rows for each rank, and then those expected from each.
        """
        return self.run_all_to_all(call, x, self.agreed_counts(self.run_share_integers(call, plan)))

    def agreed_counts(self, plans: Sequence[Sizes]) -> Sequence[Sizes]:
        """The rows that each rank sends to each, unless some rank expects others."""
        return checks.matching_counts(self.group.ranks, plans)

    def run_all_to_all(self, call: bytes, x: Tensor, counts: Sequence[Sizes]) -> Tensor:
        """`counts[i][j]` rows go from rank i to rank j."""
        sent, received = counts[self.rank], [row[self.rank] for row in counts]
        x, out = contiguous(x.detach()), _empty_rows(x, sum(received))
        if 0 in x.shape[1:]:
            return out
        has_own_transfers = self._overrides("run_transfer")
        if not has_own_transfers and not self._paddles.is_gloo and all(map(all, counts)):
            self._paddles.all_to_all(out, x, received, sent)
            return out
        move = self.run_transfer if has_own_transfers else self._move  # the ranks have met already
        # In one order on all ranks, so that no two wait for each other.
        outgoing, pieces = _runs(x, sent), [_empty_rows(x, rows) for rows in received]
        pieces[self.rank] = outgoing[self.rank]
        for source, destination in itertools.permutations(range(self.size), 2):
            if self.rank in (source, destination) and counts[source][destination]:
                piece = outgoing[destination] if source == self.rank else pieces[source]
                move(call, contiguous(piece), source, destination)
        filled = [piece for piece in pieces if piece.shape[0]]
        return paddle.concat(filled) if filled else out

    def run_transfer(self, call: bytes, x: Tensor, source: int, destination: int) -> None:
        """Called on these two ranks only. The source's contiguous `x` fills the destination's."""
        self._meet(sorted([source, destination]), call, ())
        self._move(call, x, source, destination)

    def _overrides(self, method: str) -> bool:
        """Whether a transport has its own, which a short cut to Paddle's library would pass by."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(Communicator, method)

    def _meet(self, members: Sizes, call: bytes, values: Sizes) -> Sequence[Sizes]:
        if self.size > 2:  # two others may be in a first transfer, which waits for this rank
            self._paddles.connect()
        return mailboxes.meet(self.group, members, call, values)

    def _move(self, call: bytes, x: Tensor, source: int, destination: int) -> None:
        if 0 in x.shape:
            return
        peer = source + destination - self.rank
        if self._paddles.is_gloo:
            pair = mailboxes.mailbox().gloo_pair(self.group, peer)
            # A copy, because Paddle's view of a slice as bytes starts at the wrong place.
            flat = operators.reshape(x.detach().clone() if source == self.rank else x, [-1])
            self._use_library(
                call, pair.broadcast, flat.view(paddle.uint8), int(source > destination)
            )
            if destination == self.rank and flat.data_ptr() != x.data_ptr():  # as for a scalar
                x.copy_(flat.reshape(x.shape), False)
        else:
            (self._paddles.send if source == self.rank else self._paddles.receive)(x, peer)

    def _use_library(self, call: bytes, function: Callable[..., None], *arguments: Any) -> None:
        function(*arguments)

    def _describe(self, name: str, x: Tensor, shape: Sizes, sizes: tuple[int, ...] = ()) -> bytes:
        if not x.is_dense():
            require_local(_LABEL, x)
        return calls.describe(name, x.dtype, tuple(shape), sizes)

    def _perform(self, run: Callable[..., _Result], call: bytes, *arguments: Any) -> _Result:
        """Run a checked call. After a failure the ranks are out of step, so later ones fail too."""
        if not self._in_use.acquire(blocking=False):
            self._out_of_order = self._out_of_order or str(calls.two_threads(call))
            raise CollectiveError(self._out_of_order)
        try:
            if self.closed:
                raise CollectiveError(self._out_of_order or "This communicator is closed.")
            if self._out_of_order is None:
                is_main = threading.get_ident() == calls.MAIN_THREAD_ID
                result = run(call if is_main else calls.signed(call), *arguments)
            if self._out_of_order is None:  # again, since another thread may have come meanwhile
                return result
            raise CollectiveError(self._out_of_order)
        except (calls.Disagreement, UsageError):
            raise
        except BaseException as error:
            if self.closed:
                raise
            if isinstance(error, CollectiveError) or not isinstance(error, Exception):
                cause = str(error) or "An earlier collective of this group was interrupted."
                self._out_of_order = self._out_of_order or cause
                self.close()  # which may tell the others that no more calls will come
            failed_groups.add(self.group)
            raise
        finally:
            self._in_use.release()

    def _equal_shares(self, x: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor]:
        """`x` padded to equal shares, and room for one of them."""
        longest = max(sizes)
        if min(sizes) != longest:
            x = paddle.concat([_pad_rows(run, longest) for run in _runs(x, sizes)])
        return contiguous(x), _empty_rows(x, longest)
