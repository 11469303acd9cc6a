"""Collectives on Paddle's gloo, with what it lacks or gets wrong made up for.

Gloo has no reduce-scatter, sums float16 wrongly, has no deadline of ours, and pairs up calls that
do not match. So every call first compares a description of itself, and runs on a worker thread
that the caller can stop waiting for.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers import settings
from vendor_layers.comm import calls, rendezvous
from vendor_layers.comm.base import Communicator, take_rows
from vendor_layers.errors import CollectiveError

if TYPE_CHECKING:
    from paddle.distributed.communication.group import Group

_WIDER = {
    paddle.float16: paddle.float32,
    paddle.bfloat16: paddle.float32,
    paddle.int16: paddle.int32,
    paddle.bool: paddle.int32,
}
_POLL_SECONDS = 0.25
_ROLL_CALL_SECONDS = 1.5
_Job = tuple[Callable[[], object], Future]


def _work(jobs: queue.SimpleQueue[_Job | None]) -> None:
    while (job := jobs.get()) is not None:
        try:
            job[1].set_result(job[0]())
        except Exception as error:  # the waiting caller raises it
            job[1].set_exception(error)
        del job  # an idle thread must not keep tensors alive


class GlooCommunicator(Communicator):
    on_host = True

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._timeout = settings.timeout()
        self._failure: CollectiveError | None = None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        # A daemon, unlike an executor's thread, lets the process exit while gloo is stuck.
        threading.Thread(target=_work, args=(self._jobs,), daemon=True).start()

    def all_reduce(self, x: Tensor, op: str = "sum", *, overwrite: bool = False) -> Tensor:
        self._reduction(op)
        self._agree(calls.describe(f"all_reduce({op})", x.dtype, tuple(x.shape), ()))
        return self._reduce(x, op, overwrite)

    def all_gather(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        sizes = self._gather_sizes(x, sizes)
        self._agree(calls.describe_gather(x.dtype, x.shape, sizes))
        if x.dtype in _WIDER:
            return super().all_gather(x.detach().astype(_WIDER[x.dtype]), sizes).astype(x.dtype)
        return super().all_gather(x.detach(), sizes)

    def reduce_scatter(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        sizes = self._scatter_sizes(x, sizes)
        self._agree(calls.describe("reduce_scatter", x.dtype, tuple(x.shape), tuple(sizes)))
        start = sum(sizes[: self.rank])
        # A copy, so that the share does not keep the whole sum alive.
        return take_rows(self._reduce(x, "sum", False), start, start + sizes[self.rank]).clone()

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        self._check_source(source)
        self._agree(calls.describe(f"broadcast({source})", x.dtype, tuple(x.shape), ()))
        return self._in_place(x, False, lambda t: self._process_group.broadcast(t, source, True))

    def close(self) -> None:
        self._failure = CollectiveError("This communicator is closed.")
        self._jobs.put(None)

    def _reduce(self, x: Tensor, op: str, overwrite: bool) -> Tensor:
        reduction = self._reduction(op)
        return self._in_place(
            x, overwrite, lambda t: self._process_group.all_reduce(t, reduction, True)
        )

    def _in_place(self, x: Tensor, overwrite: bool, run: Callable[[Tensor], object]) -> Tensor:
        if x.dtype in _WIDER:
            return self._in_place(x.detach().astype(_WIDER[x.dtype]), True, run).astype(x.dtype)
        out = self._writable(x, overwrite)
        if 0 not in out.shape:
            self._run(lambda: run(out))
        return out

    def _all_gather_into(self, out: Tensor, x: Tensor) -> None:
        self._run(lambda: self._process_group.all_gather_into_tensor(out, x, True))

    def _agree(self, call: bytes) -> None:
        self._doing = calls.readable(call)
        mine = paddle.to_tensor(np.frombuffer(call, np.uint8), place=paddle.CPUPlace())
        everyone = paddle.empty([self.size * calls.CALL_BYTES], paddle.uint8)
        self._all_gather_into(everyone, mine)
        rows = everyone.numpy().reshape(self.size, calls.CALL_BYTES)
        if rows.tobytes() != call * self.size:
            raise calls.disagreement(self.group.ranks, [row.tobytes() for row in rows])

    def _run(self, job: Callable[[], object]) -> None:
        if self._failure is not None:
            raise self._failure
        done: Future = Future()
        self._jobs.put((job, done))
        deadline = time.monotonic() + self._timeout
        while not wait([done], min(_POLL_SECONDS, self._timeout)).done:
            if time.monotonic() >= deadline or self._alarm_raised():
                break
        cause = done.exception() if done.done() else None
        if done.done() and cause is None:
            return
        # Gloo's own error is "TIMEOUT" whatever happened, and names no rank.
        stalled = time.monotonic() >= deadline - _ROLL_CALL_SECONDS and cause is None
        missing = rendezvous.roll_call(self.group, "failure", _ROLL_CALL_SECONDS)
        if not missing:
            self._failure = CollectiveError(f"Gloo did not finish {self._doing}: {cause}")
        elif stalled:
            self._failure = calls.stall(missing, self._doing, self._timeout)
        else:
            self._failure = calls.death(missing, self._doing)
        raise self._failure from cause

    def _alarm_raised(self) -> bool:
        """Whether another rank has seen a failure. Gloo tells only a dead rank's neighbours."""
        try:
            return len(rendezvous.Board(self.group, "failure").silent_ranks()) < self.size
        except rendezvous.STORE_ERRORS:
            return False  # rank 0 holds the store, and may have finished its own work
