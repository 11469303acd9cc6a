"""Paddle's process groups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.distributed import collective
from paddle.distributed.communication.group import Group as Group

from vendor_layers.paddle_internals.stores import Store

REDUCTIONS = {"sum": core.ReduceOp.SUM, "max": core.ReduceOp.MAX, "min": core.ReduceOp.MIN}
FIRST_PAIR_ID = 2**30  # clear of those that new_group gives out


def world() -> Group:
    return collective._get_default_group()


def group_of_one(rank: int) -> Group:
    return Group(0, -1, [rank])


def all_ranks() -> Group:
    """The ranks of `world`, for messages through the store before there is any group."""
    size = paddle.distributed.get_world_size()
    return Group(paddle.distributed.get_rank(), 0, list(range(size)))


def skip_group_id() -> None:
    """Keep count with the ranks that do call `new_group` now."""
    collective._new_ring_id()


def communicator_name(group: Group, device_index: int) -> str:
    """The device library's name for it. Neither the global nor the group's rank is the index."""
    return group.process_group.get_comm_name(device_index)


class Library:
    """A group's own collectives: NCCL, HCCL, gloo and so on. They write into their first tensor.

    A device's are queued behind its computation, and gloo's return when they are done.
    """

    def __init__(self, process_group: Any) -> None:
        self._native = process_group
        self.name: str = process_group.name().lower()
        self.is_gloo = self.name == "gloo"
        self._may_be_unconnected = hasattr(process_group, "get_comm_name")

    @classmethod
    def gloo_pair(cls, store: Store, rank: int, group_id: int) -> Library:
        """Gloo numbers all of a group's calls in one series, so a send between two of its ranks
        would put them out of step with a third. A pair needs a group of its own."""
        pair = cls(core.ProcessGroupGloo.create(store.native, rank, 2, group_id))
        vars(pair)["store"] = store  # which serves for as long as it is referenced
        return pair

    def all_reduce(self, x: Tensor, op: str) -> None:
        if self.is_gloo:
            self._native.all_reduce(x, REDUCTIONS[op], True)
        else:
            self._native.all_reduce_on_calc_stream(x, REDUCTIONS[op])

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        if self.is_gloo:
            self._native.all_gather_into_tensor(out, x, True)
        else:
            self._native.all_gather_into_tensor_on_calc_stream(out, x)

    def broadcast(self, x: Tensor, source: int) -> None:
        self._native.broadcast(x, source, True).wait()

    def connect(self) -> None:
        """A plug-in's group connects at its first call, even a send, and that needs all its ranks.

        Asking for its name connects it too, and queues nothing.
        """
        if self._may_be_unconnected:
            with suppress(NotImplementedError):  # a plug-in need not have names
                self._native.get_comm_name(int(paddle.get_device().partition(":")[2] or 0))
            self._may_be_unconnected = False

    def connect_together(self) -> None:
        """All the ranks call this. It is for a group that `connect` cannot serve, as BKCL's.

        That too connects all its ranks at a first send, and only a collective can do so earlier.
        NCCL and gloo connect each pair on its own.
        """
        if not self._may_be_unconnected and self.name not in ("gloo", "nccl"):
            self.all_reduce(paddle.zeros([1], "float32"), "sum")

    # Gloo has none of the rest.

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        self._native.reduce_scatter_tensor_on_calc_stream(out, x, REDUCTIONS["sum"])

    def all_to_all(
        self, out: Tensor, x: Tensor, received: Sequence[int], sent: Sequence[int]
    ) -> None:
        self._native.all_to_all_single_on_calc_stream(out, x, list(received), list(sent))

    def send(self, x: Tensor, destination: int) -> None:
        self._native.send_on_calc_stream(x, destination)

    def receive(self, out: Tensor, source: int) -> None:
        self._native.recv_on_calc_stream(out, source)

    def start_all_reduce(self, x: Tensor) -> Callable[[], object]:
        return self._native.all_reduce(x, REDUCTIONS["sum"], False).wait

    def start_reduce_scatter(self, out: Tensor, x: Tensor) -> Callable[[], object]:
        return self._native.reduce_scatter_tensor(out, x, REDUCTIONS["sum"], False).wait

    def start_all_gather(self, out: Tensor, x: Tensor) -> Callable[[], object]:
        return self._native.all_gather_into_tensor(out, x, False).wait

    def start_all_to_all(
        self, out: Tensor, x: Tensor, received: Sequence[int], sent: Sequence[int]
    ) -> Callable[[], object]:
        return self._native.all_to_all_single(out, x, list(received), list(sent), False).wait

    def start_send(self, x: Tensor, destination: int) -> Callable[[], object]:
        return self._native.send(x, destination, False).wait

    def start_receive(self, out: Tensor, source: int) -> Callable[[], object]:
        return self._native.recv(out, source, False).wait
