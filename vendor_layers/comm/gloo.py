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
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.comm import calls, mailboxes
from vendor_layers.comm.base import Communicator, Sizes
from vendor_layers.comm.carrying import Wait
from vendor_layers.core import settings
from vendor_layers.errors import CollectiveError
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.tensors.dtypes import cast
from vendor_layers.tensors.views import take_rows

_WIDER = {
    paddle.float16: paddle.float32,
    paddle.bfloat16: paddle.float32,
    paddle.int16: paddle.int32,
    paddle.bool: paddle.int32,
}
_POLL_SECONDS = 0.25
_ROLL_CALL_SECONDS = 1.5
_Job = tuple[Callable[[], object], Future]


def _widened(x: Tensor) -> Tensor:
    return cast(x.detach(), _WIDER.get(x.dtype, x.dtype))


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
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        # A daemon, unlike an executor's thread, lets the process exit while gloo is stuck.
        self._worker = threading.Thread(target=_work, args=(self._jobs,), daemon=True)
        self._worker.start()

    def close(self) -> None:
        self._jobs.put(None)
        self.closed = True
        self._worker.join(_POLL_SECONDS)

    def run_all_reduce(self, call: bytes, x: Tensor, op: str, overwrite: bool) -> Tensor:
        self._agree(call)
        wide = _widened(x)
        return cast(super().run_all_reduce(call, wide, op, overwrite or x.dtype in _WIDER), x.dtype)

    def run_all_gather(self, call: bytes, x: Tensor, sizes: Sizes) -> Tensor:
        self._agree(call)
        return cast(super().run_all_gather(call, _widened(x), sizes), x.dtype)

    def run_reduce_scatter(self, call: bytes, x: Tensor, sizes: Sizes) -> Tensor:
        total, start = self.run_all_reduce(call, x, "sum", False), sum(sizes[: self.rank])
        # A copy, so that the share does not keep the whole sum alive.
        return take_rows(total, start, start + sizes[self.rank]).clone()

    def run_broadcast(self, call: bytes, x: Tensor, source: int) -> Tensor:
        self._agree(call)
        return cast(super().run_broadcast(call, _widened(x), source), x.dtype)

    def run_share_integers(self, call: bytes, values: Sizes) -> Sequence[Sizes]:
        mine = paddle.to_tensor([values], "int64", paddle.CPUPlace())
        return self.run_all_gather(call, mine, (1,) * self.size).tolist()

    def _agree(self, call: bytes) -> None:
        def exchange(message: bytes) -> list[bytes]:
            mine = paddle.to_tensor(np.frombuffer(message, np.uint8), place=paddle.CPUPlace())
            everyone = paddle.empty([self.size * calls.CALL_BYTES], paddle.uint8)
            self._use_library(call, self._paddles.all_gather, everyone, mine)
            return [row.tobytes() for row in everyone.numpy().reshape(self.size, -1)]

        calls.agree(self.group.ranks, call, exchange)

    def _start_library(self, call: bytes, function: Callable[..., None], *arguments: Any) -> Wait:
        done: Future = Future()
        self._jobs.put((lambda: function(*arguments), done))
        return lambda: self._await(call, done)

    def _await(self, call: bytes, done: Future) -> None:
        deadline = time.monotonic() + self._timeout
        while not wait([done], min(_POLL_SECONDS, self._timeout)).done:
            if time.monotonic() >= deadline or self._alarm_raised():
                break
        cause = done.exception() if done.done() else None
        if done.done() and cause is None:
            return
        # Gloo's own error is "TIMEOUT" whatever happened, and names no rank.
        stalled = time.monotonic() >= deadline - _ROLL_CALL_SECONDS and cause is None
        roll_call = mailboxes.Board(self.group, "failure")
        roll_call.post(None)
        missing = roll_call.wait(_ROLL_CALL_SECONDS)
        doing = calls.readable(call)
        if not missing:
            raise CollectiveError(f"Gloo did not finish {doing}: {cause}") from cause
        if stalled:
            raise calls.rank_stalled(missing, doing, self._timeout)
        raise calls.rank_died(missing, doing) from cause

    def _alarm_raised(self) -> bool:
        """Whether another rank has seen a failure. Gloo tells only a dead rank's neighbours."""
        return len(mailboxes.Board(self.group, "failure").silent_ranks()) < self.size - 1
