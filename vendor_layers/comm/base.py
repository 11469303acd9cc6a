"""`Communicator`: it checks each call, and runs it on the device's library (NCCL, HCCL, ...)."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

import paddle
from paddle import Tensor

from vendor_layers.comm import calls, checks, mailboxes, transfers
from vendor_layers.comm.carrying import CarryingLibrary, Wait
from vendor_layers.comm.host_sockets import HostSockets, NotOneHost
from vendor_layers.comm.notes import NoteQueue, note_queue
from vendor_layers.comm.transfers import Transfer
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
_ALL_TO_ALL = "run_planned_all_to_all", "run_all_to_all", "run_transfer"  # any may carry it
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


def _without_padding(shares: Tensor, sizes: Sizes) -> Tensor:
    """Of equal `shares`, one for each rank, the first `sizes` rows."""
    if min(sizes) == (longest := max(sizes)):
        return shares
    runs = [shares[i * longest : i * longest + size] for i, size in enumerate(sizes) if size]
    return paddle.concat(runs)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    filled = [piece for piece in pieces if piece.shape[0]]
    return paddle.concat(filled) if filled else _empty_rows(pieces[0], 0)


def _writable(x: Tensor, overwrite: bool) -> Tensor:
    return x if overwrite and x.is_contiguous() else x.detach().clone().contiguous()


class Communicator:
    """The collectives of one group. They record no gradient, and leave their input as it is.

    Gathers and scatters work along axis 0. `sizes` gives every rank's length there, and None
    means equal lengths. Ranks are numbered within the group. One thread at a time may call.

    A transport overrides the `run_` methods. They get checked arguments, and `call`: bytes that are
    equal on all ranks unless these have made different calls. The `start_` calls go
    through them too, and then finish before they return. Until a started call has been awaited,
    its input must not be changed.

    Attributes:
        group: Paddle's group. `rank` and `size` are within it.
        transport: A label for `explain`.
        on_host: Whether tensors live in host memory, so that reading them costs no device wait.
        buffers_sends: Whether a started send is copied aside at once, and so holds up nothing.
        fallback: Why this is not the communicator that its backend prefers, if it is not.
        closed: Set by a transport whose `close` leaves it unable to run.
    """

    on_host = False
    buffers_sends = False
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
        # Each `start_transfers`, oldest first: its turn, its wait, and the tensors to keep alive.
        self._unawaited: deque[tuple[int, Wait, list[Transfer]]] = deque()
        self._transfer_turns = itertools.count()
        # Now and not at first use, so that the others can tell if this rank dies.
        mailboxes.mailbox()
        self._sockets: HostSockets | None = None
        if not self.on_host and self.size > 1:
            with suppress(NotOneHost):  # the hosts then meet in their mailboxes
                self._sockets = HostSockets(group)
        if self.size > 2:
            self._paddles.connect_together()

    @property
    def has_all_to_all(self) -> bool:
        """False if `all_to_all` is one transfer after another. Experts then use an all-gather."""
        *own, transfer = map(self._overrides, _ALL_TO_ALL)
        return any(own) or not (transfer or self._paddles.is_gloo)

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
        plan = checks.all_to_all_plan(x, send_sizes, receive_sizes, self.size)
        call = self._describe("all_to_all in rows", x, x.shape[1:])
        return self._perform(self.run_planned_all_to_all, call, x, plan)

    def send(self, x: Tensor, destination: int) -> None:
        """It waits until `destination` is in `receive`, so two ranks must not both send first.

        If it is a device group's first call, it also waits until the other ranks make theirs.
        """
        self._perform(self.run_transfer, *self._outgoing(x, destination))

    def receive(self, shape: Sequence[int], dtype: Any, source: int) -> Tensor:
        """What `source` sends, which must have this shape and dtype."""
        transfer = self._incoming(shape, dtype, source)
        self._perform(self.run_transfer, *transfer)
        return transfer.x

    def start_all_reduce(self, x: Tensor) -> Pending:
        """Begin a sum that may overwrite `x`. Call the result to wait for it."""
        if self.on_host or 0 in (shape := tuple(x.shape)) or self._overrides("run_all_reduce"):
            done = self.all_reduce(x, overwrite=True)
            return lambda: done
        call, out = self._describe("all_reduce(sum)", x, shape), _writable(x, overwrite=True)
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

        def result() -> Tensor:
            wait()
            return out if rows == out.shape[0] else take_rows(out, 0, rows)

        return result

    def start_all_gather(self, x: Tensor, sizes: Sequence[int] | None = None) -> Pending:
        """Begin an `all_gather`. Call the result to wait for it."""
        shares = checks.gather_sizes(x, sizes, self.rank, self.size)
        shape = (max(shares), *x.shape[1:])
        if self.on_host or 0 in shape or self._overrides("run_all_gather"):
            done = self.all_gather(x, shares)
            return lambda: done
        call = self._describe("all_gather", x, shape, shares)
        mine, out = (
            contiguous(_pad_rows(x.detach(), shape[0])),
            _empty_rows(x, shape[0] * self.size),
        )
        wait = self._perform(lambda _: self._paddles.start_all_gather(out, mine), call)
        return functools.cache(lambda: (wait(), _without_padding(out, shares))[1])

    def start_all_to_all(
        self, x: Tensor, send_sizes: Sizes | None = None, receive_sizes: Sizes | None = None
    ) -> Pending:
        """Begin an `all_to_all`, once the hosts have shared counts. Call the result to wait."""
        if self.on_host or 0 in x.shape[1:] or any(map(self._overrides, _ALL_TO_ALL)):
            done = self.all_to_all(x, send_sizes, receive_sizes)
            return lambda: done
        plan = checks.all_to_all_plan(x, send_sizes, receive_sizes, self.size)
        call = self._describe("all_to_all in rows", x, x.shape[1:])
        return functools.cache(self._perform(self._start_all_to_all, call, x, plan))

    def start_transfers(
        self,
        sends: Sequence[tuple[Tensor, int]] = (),
        receives: Sequence[tuple[Sequence[int], Any, int]] = (),
    ) -> Callable[[], list[Tensor]]:
        """Begin sends and receives together. Call the result to wait, and get what was received.

        Only the ranks that are named take part, each in a `start_transfers` of its own. Transfers
        from one rank to another match in the order in which they were started. A device runs each
        call's after those of the call before, so two ranks that send to each other must do it in
        one call each, or else one must receive first.

        Args:
            sends: Pairs of a tensor and its destination.
            receives: For each tensor, its shape, its dtype and its source.
        """
        incoming = [self._incoming(*receive) for receive in receives]
        batch = [*(self._outgoing(*send) for send in sends), *incoming]
        if not batch:
            return list
        batch.sort(key=self._place_in_order)
        call = batch[0].call
        wait = self._perform(lambda _: self.run_started_transfers(batch), call)
        self._unawaited.append((turn := next(self._transfer_turns), wait, batch))

        def finish(_: bytes) -> None:
            while self._unawaited and self._unawaited[0][0] <= turn:
                self._unawaited[0][1]()
                self._unawaited.popleft()

        return functools.cache(lambda: (self._perform(finish, call), [t.x for t in incoming])[1])

    def post_note(self, note: Any, destination: int) -> None:
        """Leave small JSON data for `destination`. It waits neither for that nor for a device."""
        checks.member("destination", destination, self.size, but=self.rank)
        call = calls.describe_note(self.group.ranks[self.rank], self.group.ranks[destination])
        self._perform(self.run_post_note, call, note, int(destination))

    def read_note(self, source: int) -> Any:
        """The next note that `source` has posted to this rank. It never waits for a device."""
        checks.member("source", source, self.size, but=self.rank)
        call = calls.describe_note(self.group.ranks[source], self.group.ranks[self.rank])
        return self._perform(self.run_read_note, call, int(source))

    def gather_integers(self, value: int) -> tuple[int, ...]:
        """Every rank's `value`. It never waits for a device."""
        return next(zip(*self.share_integers(_LENGTHS, (int(value),)), strict=True))

    def share_integers(self, call: bytes, values: Sizes) -> Sequence[Sizes]:
        """Every rank's `values`, if all make this `call`. It never waits for a device."""
        return self._perform(self.run_share_integers, call, values)

    def close(self) -> None:
        """Release what this communicator holds. Paddle's group stays as it is."""
        if (sockets := self._sockets) is not None:
            self._sockets = None
            sockets.close()

    def run_all_reduce(self, call: bytes, x: Tensor, op: str, overwrite: bool) -> Tensor:
        """The reduction of every rank's `x`, which may be changed only if `overwrite`."""
        out = _writable(x, overwrite)
        if 0 not in out.shape:
            self._use_library(call, self._paddles.all_reduce, out, op)
        return out

    def run_all_gather(self, call: bytes, x: Tensor, sizes: Sizes) -> Tensor:
        """Every rank's `x`, joined along axis 0. Rank i has `sizes[i]` rows."""
        longest, shape = max(sizes), x.shape[1:]
        is_even = min(sizes) == longest
        out = operators.empty([longest * self.size, *shape], x.dtype)
        if longest and 0 not in shape:
            mine = contiguous(x if is_even else _pad_rows(x, longest))
            self._use_library(call, self._paddles.all_gather, out, mine)
        return out if is_even else _without_padding(out, sizes)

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
        x = contiguous(x.detach())
        if 0 in x.shape[1:]:
            return _empty_rows(x, sum(received))
        has_own_transfers = self._overrides("run_transfer")
        if not has_own_transfers and self._library_exchanges(counts):
            self._paddles.all_to_all(out := _empty_rows(x, sum(received)), x, received, sent)
            return out
        move = self.run_transfer if has_own_transfers else self._move  # the ranks have met already
        batch, pieces = self._as_transfers(call, x, counts)
        for transfer in batch:
            move(*transfer)
        return _joined(pieces)

    def run_transfer(self, call: bytes, x: Tensor, source: int, destination: int) -> None:
        """Called on these two ranks only. The source's contiguous `x` fills the destination's."""
        self._meet(sorted([source, destination]), call, ())
        self._move(call, x, source, destination)

    def run_started_transfers(self, batch: Sequence[Transfer]) -> Wait:
        """Begin these, and return a function that waits for them. Waits come in the same order.

        It is safe to run them one by one in the order given, with each waiting for its peer.
        """
        if self._overrides("run_transfer"):
            for transfer in batch:
                self.run_transfer(*transfer)
            return lambda: None
        self._connect()
        for transfer in batch:
            self._announcements(transfer).post(transfer.call.hex(), calls.readable(transfer.call))
        waits: list[Wait] = []
        for transfer in batch:
            # A receiver compares before the library writes, and a sender before it waits.
            if transfer.destination == self.rank:
                self._compare_with_peer(transfer)
            else:
                waits.append(functools.partial(self._compare_with_peer, transfer))
            waits.append(self._start_move(*transfer))
        return lambda: [wait() for wait in waits]

    def check_transfer(self, transfer: Transfer, theirs: bytes) -> None:
        """Raise unless `theirs`, the peer's `call` for a started transfer, is this rank's."""
        transfers.check_match(self.group.ranks, self.rank, transfer, theirs)

    def run_post_note(self, call: bytes, note: Any, destination: int) -> None:
        """Queue `note` for `destination`, without waiting for it."""
        self._notes("", destination).post(note, calls.readable(call))

    def run_read_note(self, call: bytes, source: int) -> Any:
        """The oldest unread note from `source`, once there is one."""
        self._connect()
        return self._notes("", source).read(calls.readable(call))

    def _notes(self, topic: str, peer: int) -> NoteQueue:
        return note_queue(self.group.id, topic, self.group.ranks[peer])

    def _announcements(self, transfer: Transfer) -> NoteQueue:
        peer = transfer.source + transfer.destination - self.rank
        return self._notes(f"from {transfer.source}", peer)

    def _compare_with_peer(self, transfer: Transfer) -> None:
        theirs = self._announcements(transfer).read(calls.readable(transfer.call))
        self.check_transfer(transfer, bytes.fromhex(theirs))

    def _outgoing(self, x: Tensor, destination: int) -> Transfer:
        checks.member("destination", destination, self.size, but=self.rank)
        require_local(_LABEL, x)
        return self._transfer(contiguous(x), self.rank, int(destination))

    def _incoming(self, shape: Sequence[int], dtype: Any, source: int) -> Transfer:
        checks.member("source", source, self.size, but=self.rank)
        out = paddle.empty([whole_number("A tensor's size", size, 0) for size in shape], dtype)
        return self._transfer(out, int(source), self.rank)

    def _transfer(self, x: Tensor, source: int, destination: int) -> Transfer:
        ends = self.group.ranks[source], self.group.ranks[destination]
        return Transfer(calls.describe_transfer(x.dtype, x.shape, *ends), x, source, destination)

    def _place_in_order(self, transfer: Transfer) -> tuple[int, ...]:
        return transfers.place_in_order(transfer.source, transfer.destination, self.size)

    def _library_exchanges(self, counts: Sequence[Sizes]) -> bool:
        """Whether the library's own all-to-all can be trusted with these counts."""
        return not self._paddles.is_gloo and all(map(all, counts))

    def _as_transfers(
        self, call: bytes, x: Tensor, counts: Sequence[Sizes]
    ) -> tuple[list[Transfer], list[Tensor]]:
        """This rank's part in an all-to-all, in a safe order, and the pieces of its result."""
        me, outgoing = self.rank, _runs(x, counts[self.rank])
        pieces = [_empty_rows(x, row[me]) for row in counts]
        pieces[me], batch = outgoing[me], []
        for peer in set(range(self.size)) - {me}:
            batch.append(Transfer(call, contiguous(outgoing[peer]), me, peer))
            batch.append(Transfer(call, pieces[peer], peer, me))
        return sorted([t for t in batch if t.x.shape[0]], key=self._place_in_order), pieces

    def _start_all_to_all(self, call: bytes, x: Tensor, plan: Sizes) -> Pending:
        counts, x = self.agreed_counts(self.run_share_integers(call, plan)), contiguous(x.detach())
        if self._library_exchanges(counts):
            received = [row[self.rank] for row in counts]
            out = _empty_rows(x, sum(received))
            wait = self._paddles.start_all_to_all(out, x, received, counts[self.rank])
            return lambda: (wait(), out)[1]
        batch, pieces = self._as_transfers(call, x, counts)
        waits = [self._start_move(*transfer) for transfer in batch]
        return lambda: ([wait() for wait in waits], _joined(pieces))[1]

    def _overrides(self, method: str) -> bool:
        """Whether a transport has its own, which a short cut to Paddle's library would pass by."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(Communicator, method)

    def _meet(self, members: Sizes, call: bytes, values: Sizes) -> Sequence[Sizes]:
        self._connect()
        if self._sockets is not None:
            return self._sockets.meet(members, call, values)
        return mailboxes.meet(self.group, members, call, values)

    def _connect(self) -> None:
        if self.size > 2:  # two others may be in a first transfer, which waits for this rank
            self._paddles.connect()

    def _move(self, call: bytes, x: Tensor, source: int, destination: int) -> None:
        if self._paddles.is_gloo:
            self._start_move(call, x, source, destination)()
        elif 0 not in x.shape:
            move = self._paddles.send if source == self.rank else self._paddles.receive
            move(x, source + destination - self.rank)

    def _start_move(self, call: bytes, x: Tensor, source: int, destination: int) -> Wait:
        if 0 in x.shape:
            return lambda: None
        peer, sends = source + destination - self.rank, source == self.rank
        if not self._paddles.is_gloo:
            return (self._paddles.start_send if sends else self._paddles.start_receive)(x, peer)
        pair = mailboxes.mailbox().gloo_pair(self.group, peer)
        # A copy, because Paddle's view of a slice as bytes starts at the wrong place.
        flat = operators.reshape(x.detach().clone() if sends else x, [-1])
        root = int(source > destination)
        wait = self._start_library(call, pair.broadcast, flat.view(paddle.uint8), root)

        def finish() -> None:
            wait()
            if not sends and flat.data_ptr() != x.data_ptr():  # as for a scalar
                x.copy_(flat.reshape(x.shape), False)

        return finish

    def _use_library(self, call: bytes, function: Callable[..., None], *arguments: Any) -> None:
        self._start_library(call, function, *arguments)()

    def _start_library(self, call: bytes, function: Callable[..., None], *arguments: Any) -> Wait:
        function(*arguments)
        return lambda: None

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
