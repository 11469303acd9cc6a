"""Collectives between the ranks of one host, through shared memory.

Each rank has two slots and uses them in turn. In a round it writes its own slot, waits at the
barrier, and reads the others'. One barrier a round is enough: a rank returns to a slot only after
the next round's barrier, which no rank reaches before it has finished reading. The barrier goes
through the kernel, which orders memory on every architecture.

Sums run in rank order on every rank, so the results are bit-equal between ranks and between runs.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import struct
from collections.abc import Callable, Sequence
from ctypes import memmove
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers import toolkit
from vendor_layers.backends.cpu.connections import Connections
from vendor_layers.backends.cpu.memory import (
    FLOAT32,
    NO_OTHER_DEVICE,
    WRITABLE,
    array_at,
    empty,
    is_on_host,
    memory_at,
)
from vendor_layers.backends.cpu.outbox import NOTE, TENSOR, Outbox
from vendor_layers.comm import Communicator, Transfer
from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.tensors import contiguous, dtype_name
from vendor_layers.toolkit import even_sizes

Round = list[tuple[int, int, int]]  # for each cell: the other rank, an offset, and its bytes
_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_NUMPY_TYPES: dict[Any, np.dtype] = {
    getattr(paddle, name): np.dtype(name)
    for name in ("float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")
} | {paddle.complex64: np.dtype("complex64"), paddle.complex128: np.dtype("complex128")}
_HALVES = (paddle.float16, paddle.bfloat16)
# Above this, it pays for each rank to sum one share and then gather the others.
_SHARED_SUM_BYTES = 64 * 1024
_SHARED_SUM_BYTES_OF_TWO = 2**20


class SharedMemoryCommunicator(Communicator):
    on_host = True
    buffers_sends = True

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.transport = "shared memory"
        self._connections = Connections(group)
        self._outbox = Outbox(self._connections, group.ranks)
        self._ranks = group.ranks
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._slot_bytes = self._connections.slot
        memory = np.frombuffer(self._connections.memory, np.uint8).reshape(2, self.size, -1)
        self._addresses = [[slot.ctypes.data for slot in turn] for turn in memory]
        self._slots = {dtype: memory.view(dtype) for dtype in _NUMPY_TYPES.values()}
        self._shared_sum_bytes = _SHARED_SUM_BYTES if self.size > 2 else _SHARED_SUM_BYTES_OF_TWO
        self._plan_format = struct.Struct(f"{2 * self.size}q")
        self._cell_bytes = (self._slot_bytes - self._plan_format.size) // self.size // 64 * 64
        self._plans = [[slot[-self._plan_format.size :].data for slot in turn] for turn in memory]
        self._latest_plans = b""
        self._turn = 0

    def run_all_reduce(self, call: bytes, x: Tensor, op: str, overwrite: bool) -> Tensor:
        shape, dtype = x.shape, x.dtype
        is_usual = dtype == FLOAT32 and NO_OTHER_DEVICE and x.is_contiguous()
        source = x if is_usual else self._summable(x)
        out = source if overwrite or source is not x else empty(shape, dtype)
        count, item = math.prod(shape), _NUMPY_TYPES[source.dtype]
        if (size := count * item.itemsize) > min(self._shared_sum_bytes, self._slot_bytes):
            sizes = [share * item.itemsize for share in even_sizes(count, self.size)]
            mine = out.data_ptr() + sum(sizes[: self.rank])
            self._scatter_bytes(call, source.data_ptr(), mine, sizes, item, op)
            self._gather_bytes(call, mine, out.data_ptr(), sizes)
        elif size:
            terms = self._slots[item][self._turn, :, :count]
            memmove(self._addresses[self._turn][self.rank], source.data_ptr(), size)
            self._barrier(call)
            _combine(op, terms, np.frombuffer(memory_at(out.data_ptr(), size, WRITABLE), item))
        else:
            self._barrier(call)
        return out if out.dtype == dtype else out.astype(dtype)

    def run_all_gather(self, call: bytes, x: Tensor, sizes: Sequence[int]) -> Tensor:
        shape = x.shape
        source = self._readable(x)
        out = empty([sum(sizes), *shape[1:]], x.dtype)
        row = math.prod(shape[1:]) * x.element_size()
        self._gather_bytes(call, source.data_ptr(), out.data_ptr(), [row * n for n in sizes])
        return out

    def run_reduce_scatter(self, call: bytes, x: Tensor, sizes: Sequence[int]) -> Tensor:
        shape, dtype = x.shape, x.dtype
        source = self._summable(x)
        out = empty([sizes[self.rank], *shape[1:]], source.dtype)
        item = _NUMPY_TYPES[source.dtype]
        shares = [n * math.prod(shape[1:]) * item.itemsize for n in sizes]
        self._scatter_bytes(call, source.data_ptr(), out.data_ptr(), shares, item, "sum")
        return out if out.dtype == dtype else out.astype(dtype)

    def run_broadcast(self, call: bytes, x: Tensor, source: int) -> Tensor:
        x, out = self._readable(x), empty(x.shape, x.dtype)
        sizes = [0] * self.size
        sizes[source] = math.prod(x.shape) * x.element_size()
        self._gather_bytes(call, x.data_ptr(), out.data_ptr(), sizes)
        return out

    def run_share_integers(self, call: bytes, values: Sequence[int]) -> Sequence[Sequence[int]]:
        shared = self._slots[_NUMPY_TYPES[paddle.int64]][self._turn, :, : len(values)]
        shared[self.rank] = values
        self._barrier(call)
        return shared.tolist()

    def run_planned_all_to_all(self, call: bytes, x: Tensor, plan: Sequence[int]) -> Tensor:
        """Each round, a slot holds one cell for every other rank. In the first, a rank's plan
        travels at its end, so a small exchange needs one barrier."""
        x, me, cell, turn = self._readable(x), self.rank, self._cell_bytes, self._turn
        shape, start, slots = x.shape, x.data_ptr(), self._addresses[turn]
        row = math.prod(shape[1:]) * x.element_size()
        own, size, outgoing = _cells(plan[: self.size], row, cell, me)
        self._plan_format.pack_into(self._plans[turn][me], 0, *plan)
        for rank, offset, length in outgoing[0]:
            memmove(slots[me] + rank * cell, start + offset, length)
        self._barrier(call)
        received, longest = self._arrivals(b"".join(self._plans[turn]))
        shape[0] = sum(received)
        out, (kept, _, incoming) = empty(shape, x.dtype), _cells(received, row, cell, me)
        target = out.data_ptr()
        if size:
            memmove(target + kept, start + own, size)
        for index in range(-(-row * longest // cell)):
            if index:
                slots = self._addresses[self._turn]
                for rank, offset, length in outgoing[index] if index < len(outgoing) else ():
                    memmove(slots[me] + rank * cell, start + offset, length)
                self._barrier(call)
            for rank, offset, length in incoming[index] if index < len(incoming) else ():
                memmove(target + offset, slots[rank] + me * cell, length)
        return out

    def _arrivals(self, plans: bytes) -> tuple[tuple[int, ...], int]:
        """The rows that come from each rank, and the most that any rank sends to another."""
        if plans != self._latest_plans:  # a model repeats its exchanges
            counts = self.agreed_counts(list(self._plan_format.iter_unpack(plans)))
            pairs = itertools.permutations(range(self.size), 2)
            received = tuple([row[self.rank] for row in counts])
            self._latest_arrivals = received, max([counts[i][j] for i, j in pairs])
            self._latest_plans = plans
        return self._latest_arrivals

    def run_transfer(self, call: bytes, x: Tensor, source: int, destination: int) -> None:
        """Through the slot that the source will write next, which no third rank is reading."""
        start, size = self._readable(x).data_ptr(), math.prod(x.shape) * x.element_size()
        slot, peer = self._addresses[self._turn][source], [source + destination - self.rank]
        ranks = [self.group.ranks[rank] for rank in sorted([source, destination])]

        def meet() -> None:
            toolkit.agree(ranks, call, lambda mine: self._connections.exchange(mine, call, peer))

        for done in range(0, size or 1, self._slot_bytes):
            length = min(self._slot_bytes, size - done)
            if length and self.rank == source:
                memmove(slot, start + done, length)
            meet()
            if length and self.rank == destination:
                memmove(start + done, slot, length)
            meet()

    def run_started_transfers(self, batch: Sequence[Transfer]) -> Callable[[], None]:
        for call, x, source, destination in batch:
            if source == self.rank:
                self._outbox.send(destination, TENSOR, call, _bytes_of(self._readable(x)))
        return functools.partial(self._fetch, [t for t in batch if t.source != self.rank])

    def _fetch(self, transfers: Sequence[Transfer]) -> None:
        for transfer in transfers:
            notice = self._outbox.next_notice(transfer.source, TENSOR, transfer.call)
            self.check_transfer(transfer, notice.call)
            self._outbox.fetch(transfer.source, notice, _bytes_of(self._readable(transfer.x)))

    def run_post_note(self, call: bytes, note: Any, destination: int) -> None:
        self._outbox.send(destination, NOTE, call, memoryview(json.dumps(note).encode()))

    def run_read_note(self, call: bytes, source: int) -> Any:
        notice = self._outbox.next_notice(source, NOTE, call)
        self._outbox.fetch(source, notice, memoryview(text := bytearray(notice.size)))
        return json.loads(text)

    def close(self) -> None:
        self.closed = True
        self._connections.close()
        self._outbox.close()

    @staticmethod
    def _readable(x: Tensor) -> Tensor:
        if not is_on_host(x):
            raise UsageError(f"The cpu backend got a tensor on {x.place}. Move it to the CPU.")
        return contiguous(x)

    def _summable(self, x: Tensor) -> Tensor:
        if x.dtype in _HALVES:  # summed in float32 and rounded once
            x = x.detach().astype(paddle.float32)
        elif x.dtype not in _NUMPY_TYPES:
            raise UsageError(f"Cannot reduce {dtype_name(x.dtype)}. Cast it to float32 first.")
        return self._readable(x)

    def _barrier(self, call: bytes) -> None:
        self._turn ^= 1
        exchange, others = self._connections.exchange, self._others
        if (heard := exchange(call, call, others)).count(call) < self.size:
            # It finds what differs, from these answers and perhaps one more round.
            first = [heard]
            toolkit.agree(
                self._ranks,
                call,
                lambda mine: first.pop() if first else exchange(mine, call, others),
            )

    def _gather_bytes(self, call: bytes, source: int, out: int, sizes: Sequence[int]) -> None:
        starts = [0, *itertools.accumulate(sizes)]
        for done in range(0, max(sizes) or 1, self._slot_bytes):
            slots = self._addresses[self._turn]
            if (mine := min(self._slot_bytes, sizes[self.rank] - done)) > 0:
                memmove(slots[self.rank], source + done, mine)
            self._barrier(call)
            for rank, size in enumerate(sizes):
                if (length := min(self._slot_bytes, size - done)) > 0:
                    memmove(out + starts[rank] + done, slots[rank], length)

    def _scatter_bytes(
        self, call: bytes, source: int, out: int, sizes: Sequence[int], item: np.dtype, op: str
    ) -> None:
        """Each round, a slot holds one cell for every other rank."""
        cell = self._cell_bytes
        starts = [0, *itertools.accumulate(sizes)]
        first = self.rank * cell // item.itemsize
        for done in range(0, max(sizes) or 1, cell):
            turn = self._turn
            slot = self._addresses[turn][self.rank]
            for rank, size in enumerate(sizes):
                # With two ranks, this one's own term is read where it is.
                if (length := min(cell, size - done)) > 0 and (rank != self.rank or self.size > 2):
                    memmove(slot + rank * cell, source + starts[rank] + done, length)
            self._barrier(call)
            if (length := min(cell, sizes[self.rank] - done)) > 0:
                terms = list(self._slots[item][turn, :, first : first + length // item.itemsize])
                if self.size == 2:
                    terms[self.rank] = array_at(source + starts[self.rank] + done, length, item)
                _combine(op, terms, array_at(out + done, length, item))


def _bytes_of(x: Tensor) -> memoryview:
    size = math.prod(x.shape) * x.element_size()
    return memory_at(x.data_ptr(), size, WRITABLE) if size else memoryview(b"")


@functools.lru_cache(maxsize=64)
def _cells(counts: tuple[int, ...], row: int, cell: int, me: int) -> tuple[int, int, list[Round]]:
    """Of runs of rows, one for each rank: where this rank's own starts, its bytes, and how the
    others pass through cells. There is at least one round."""
    starts = [row * start for start in itertools.accumulate(counts, initial=0)]
    others = [(rank, row * count) for rank, count in enumerate(counts) if rank != me]
    rounds = [
        [
            (rank, starts[rank] + done, min(cell, size - done))
            for rank, size in others
            if size > done
        ]
        for done in range(0, max([size for _, size in others]) or 1, cell)
    ]
    return starts[me], row * counts[me], rounds


@np.errstate(all="ignore")  # an overflow is the training loop's to find, as on any device
def _combine(op: str, terms: Any, out: np.ndarray) -> None:
    combine = _COMBINE[op]
    combine(terms[0], terms[1], out)
    for rank in range(2, len(terms)):
        combine(out, terms[rank], out)
