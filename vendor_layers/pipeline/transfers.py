"""A stage's exchanges with its neighbours, on the backend's communicator.

Each message is announced by a note that has its tensors' shapes. So the receiver assumes nothing:
every micro-batch may have shapes of its own, and a gradient that does not exist is not sent.
"""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.comm import Communicator
from vendor_layers.comm.transfers import place_in_order
from vendor_layers.errors import UsageError
from vendor_layers.paddle_internals.p2p import Message, flattened
from vendor_layers.paddle_internals.storage import take_over_memory
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.tensors.dtypes import dtype_name

_MOST_UNAWAITED = 4  # messages, each of which holds a copy of its tensors on a device


class Arrival:
    """A message that is on its way to this stage."""

    def __init__(self, comm: Communicator, source: int, unbegun: deque[Arrival]) -> None:
        """`unbegun` is shared by those from one source, which must begin in order."""
        self._comm, self._source, self._unbegun = comm, source, unbegun
        self._message: Message = ()
        self._fill: Callable[[], None] | None = None
        unbegun.append(self)

    @untraced
    def begin(self) -> Message:
        """Wait for its note. The tensors that this returns have no values until `wait`."""
        while self in self._unbegun:
            self._unbegun.popleft().start()
        return self._message

    @untraced
    def wait(self) -> Message:
        message = self.begin()
        if self._fill is not None:
            fill, self._fill = self._fill, None
            fill()
        return message

    def start(self) -> None:
        """For `begin`, once the earlier ones have started."""
        note = self._comm.read_note(self._source)
        tensors = [row and _placeholder(**row) for row in note["tensors"]]
        self._message = tensors[0] if note["is_one"] else tuple(tensors)
        rows = [(x, row) for x, row in zip(tensors, note["tensors"], strict=True) if row]
        rows = [(x, row) for x, row in rows if 0 not in row["shape"]]
        wanted = [(row["shape"], row["dtype"], self._source) for _, row in rows]
        wait = self._comm.start_transfers(receives=wanted)

        def fill() -> None:
            for (x, _), arrived in zip(rows, wait(), strict=True):
                take_over_memory(x, arrived)

        self._fill = fill


class StageLinks:
    """Ranks are numbered within the pipeline group. Each sends all of its tensor, since fleet's
    way, in parts, is wrong for split activations."""

    def __init__(self, communicator: Callable[[], Communicator]) -> None:
        self._communicator = communicator
        self._unbegun: defaultdict[int, deque[Arrival]] = defaultdict(deque)
        self._unawaited: deque[Callable[[], object]] = deque()

    @untraced
    def exchange(
        self, sends: Sequence[tuple[Message, int]], sources: Sequence[int]
    ) -> list[Arrival]:
        """Begin to send these messages, and to receive one from each of `sources`."""
        if not (sends or sources):
            return []
        comm = self._communicator()
        steps: list[tuple[int, int, Callable[[], object]]] = []
        for message, destination in sends:
            comm.post_note(_note(message, comm.rank), destination)
            send = functools.partial(self._send, comm, message, destination)
            steps.append((comm.rank, destination, send))
        arrivals = [Arrival(comm, source, self._unbegun[source]) for source in sources]
        # Where sends are buffered, a receive can be left until its tensors are needed. Elsewhere
        # each transfer holds up the later ones, so all the stages take the links in one order.
        if not comm.buffers_sends:
            steps += [(s, comm.rank, a.begin) for s, a in zip(sources, arrivals, strict=True)]
        for _, _, step in sorted(
            steps, key=lambda step: place_in_order(step[0], step[1], comm.size)
        ):
            step()
        self.finish_sends(but=_MOST_UNAWAITED)
        return arrivals

    @untraced
    def finish_sends(self, but: int = 0) -> None:
        """Wait for all but the latest `but`."""
        while len(self._unawaited) > but:
            self._unawaited.popleft()()

    def _send(self, comm: Communicator, message: Message, destination: int) -> None:
        tensors = [x.detach() for x in flattened(message) if x is not None and 0 not in x.shape]
        if comm.buffers_sends:
            comm.start_transfers([(x, destination) for x in tensors])()
        else:  # copies, since the schedule frees these and the next micro-batch may change them
            self._unawaited.append(
                comm.start_transfers([(x.clone(), destination) for x in tensors])
            )


def _note(message: Message, stage: int) -> dict[str, Any]:
    rows: list[dict[str, Any] | None] = []
    for x in flattened(message):
        if not (x is None or isinstance(x, Tensor)):
            raise UsageError(
                f"Stage {stage} has returned a {type(x).__name__} for the next stage, and only "
                "tensors can travel. Return a tensor, or a flat tuple or dict of them."
            )
        rows.append(None if x is None else _describe(x))
    return {"is_one": isinstance(message, Tensor), "tensors": rows}


def _describe(x: Tensor) -> dict[str, Any]:
    """Fleet turns a dict into a tuple of tensors that each have a `key`."""
    about = {"shape": list(x.shape), "dtype": dtype_name(x.dtype)}
    return about | {"stop_gradient": x.stop_gradient, "key": getattr(x, "key", None)}


def _placeholder(shape: list[int], dtype: str, stop_gradient: bool, key: str | None) -> Tensor:
    x = paddle.empty(shape if 0 in shape else [], dtype)
    x.stop_gradient = stop_gradient
    if key is not None:
        x.key = key
    return x
