"""One rank's record. At any moment one layer has the time, and collectives take theirs from it."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.comm import Communicator
from vendor_layers.paddle_internals.autograd import before_gradient

OUTSIDE, STEP = "(outside layers)", "(reducer.step)"
MOST_EVENTS = 200_000
_SEEN = "vendor_profiled"
_PEERS = {"send": "destination", "receive": "source"}
_PEERS |= {"post_note": "destination", "read_note": "source"}


def _leaves(values: Any) -> list[Any]:
    """Paddle's `flatten` sorts a dict's keys, which not all can be."""
    if not isinstance(values, dict | list | tuple):
        return [values]
    members = values.values() if isinstance(values, dict) else values
    return [leaf for member in members for leaf in _leaves(member)]


class Timeline:
    """Times are nanoseconds of the wall clock, which hosts have in common.

    Attributes:
        compute: By layer, without its sublayers and its collectives.
        spans: For the trace: a name, a kind, a start and an end.
        meetings: Each collective's name, layer, start and end, under a key that its ranks share.
        unmatched: By layer, the time of collectives beyond the most that are kept.
    """

    def __init__(self, wait_for_device: Callable[[], None]) -> None:
        self._wait_for_device = wait_for_device
        self._names: dict[int, tuple[nn.Layer, str]] = {}
        self._owner, self._in_collective = OUTSIDE, False
        self._turns: Counter[str] = Counter()
        self._is_in_backward = False
        self.is_over = False
        self.compute: Counter[str] = Counter()
        self.unmatched: Counter[str] = Counter()
        self.spans: list[tuple[str, str, int, int]] = []
        self.meetings: dict[str, tuple[str, str, int, int]] = {}
        self.start = self._since = 0

    def begin(self) -> None:
        self.start = self._since = self._now()

    def _now(self) -> int:
        self._wait_for_device()
        return time.time_ns()

    def switch(self, owner: str) -> int:
        now = self._now()
        self.compute[self._owner] += now - self._since
        if self._is_in_backward and self._owner != OUTSIDE:
            self._note(self._owner, "backward", self._since, now)
        self._owner, self._since = owner, now
        return now

    def _note(self, name: str, kind: str, start: int, end: int) -> None:
        if len(self.spans) < MOST_EVENTS:
            self.spans.append((name, kind, start, end))

    def during(
        self, owner: str, kind: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        outer, was_in_backward = self._owner, self._is_in_backward
        start = self.switch(owner)
        self._is_in_backward = kind == "pass"
        try:
            return function(*args, **kwargs)
        finally:
            end = self.switch(outer)
            self._note("backward" if kind == "pass" else owner, kind, start, end)
            self._is_in_backward = was_in_backward

    def backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.during(self._owner, "pass", original, *args, **kwargs)

    def call_layer(self, original: Any, layer: nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
        if id(layer) not in self._names:
            for path, part in layer.named_sublayers(type(layer).__name__, include_self=True):
                self._names.setdefault(id(part), (part, path))
        name, outer = self._names[id(layer)][1], self._owner
        self._hand_over_at((args, kwargs), outer)
        result = self.during(name, "forward", original, layer, *args, **kwargs)
        self._hand_over_at(result, name)
        return result

    def _hand_over_at(self, values: Any, owner: str) -> None:
        """What backward does once it has these tensors' gradients is the work of `owner`."""

        def hand_over(grad: Tensor) -> None:
            if not self.is_over:
                self.switch(owner)

        for x in _leaves(values) if paddle.in_dynamic_mode() else ():
            is_computed = isinstance(x, Tensor) and not (x.stop_gradient or x.is_leaf)
            if is_computed and not getattr(x, _SEEN, False):  # the layer that made it came first
                setattr(x, _SEEN, True)
                before_gradient(x, hand_over)

    def collective(
        self, name: str, original: Any, comm: Communicator, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._in_collective:
            return original(comm, *args, **kwargs)
        if name not in _PEERS:
            key = self._next_key(comm, "all", comm.group.ranks)
        else:
            ends = [comm.rank, kwargs[_PEERS[name]] if _PEERS[name] in kwargs else args[-1]]
            kind = "note" if name.endswith("note") else "transfer"
            key = self._next_key(comm, kind, ends[:: 1 if _PEERS[name] == "destination" else -1])
        return self._meeting(name.removeprefix("start_"), key, original, comm, *args, **kwargs)

    def transfers(
        self, original: Any, comm: Communicator, /, sends: Any = (), receives: Any = ()
    ) -> Any:
        """Their start and their wait each count as a meeting with the last source's start."""
        if self._in_collective or not (sends or receives):
            return original(comm, sends, receives)
        keys = [self._next_key(comm, "started", [comm.rank, send[-1]]) for send in sends]
        if len(self.meetings) < MOST_EVENTS:
            now = self.switch(self._owner)
            for key in [*keys, *(f"{key} awaited" for key in keys)]:
                self.meetings[key] = "send", self._owner, now, now
        keys += [self._next_key(comm, "started", [item[-1], comm.rank]) for item in receives]
        name = "receive" if receives else "send"
        wait = self._meeting(name, keys[-1], original, comm, sends, receives)
        awaited = f"{keys[-1]} awaited" if receives else f"{keys[-1]} awaited by its sender"
        return functools.cache(
            lambda: wait() if self.is_over else self._meeting(name, awaited, wait)
        )

    def _next_key(self, comm: Communicator, kind: str, ranks: Any) -> str:
        self._turns[channel := f"{comm.group.id} {kind} {[str(rank) for rank in ranks]}"] += 1
        return f"{channel} {self._turns[channel]}"

    def _meeting(self, name: str, key: str, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        start, self._in_collective = self.switch(self._owner), True
        try:
            return run(*args, **kwargs)
        finally:
            self._since, self._in_collective = self._now(), False
            if len(self.meetings) < MOST_EVENTS:
                self.meetings[key] = name, self._owner, start, self._since
            else:
                self.unmatched[self._owner] += self._since - start

    def finish(self) -> dict[str, Any]:
        """All of it, as JSON data."""
        end, self.is_over = self.switch(OUTSIDE), True
        self._names.clear()
        fields = ("start", "compute", "unmatched", "spans", "meetings")
        return {"end": end} | {field: getattr(self, field) for field in fields}
