"""The object through which fleet's 1F1B and interleaved schedules reach the neighbouring stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from paddle import Tensor

Message: TypeAlias = Tensor | Sequence[Tensor | None]


class Arriving(Protocol):
    def begin(self) -> Message: ...

    def wait(self) -> Message: ...


class Links(Protocol):
    def exchange(
        self, sends: Sequence[tuple[Message, int]], sources: Sequence[int]
    ) -> Sequence[Arriving]: ...

    def finish_sends(self) -> None: ...


def flattened(message: Any) -> list[Any]:
    return list(message) if isinstance(message, tuple | list) else [message]


def needing_gradients(message: Any) -> list[Tensor]:
    return [x for x in flattened(message) if x is not None and not x.stop_gradient]


def with_gradients(outputs: Any, gradients: Any) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The outputs that the next stage has used, and their gradients.

    It sends one gradient, or None, for each output that needs one.
    """
    pairs = zip(needing_gradients(outputs), flattened(gradients), strict=True)
    used = [(x, grad.detach()) for x, grad in pairs if grad is not None]
    return tuple(x for x, _ in used), tuple(grad for _, grad in used)


class Neighbours:
    """In place of fleet's `P2pHelper`, whose methods it has. It remembers no shapes.

    The stages form a ring, since an interleaved schedule goes from the last back to the first.
    """

    def __init__(self, links: Links, stage: int, stages: int) -> None:
        self.links = links
        self._previous, self._next = (stage - 1) % stages, (stage + 1) % stages

    def clear_meta_cache(self) -> None:
        """Trainers call it when their shapes change."""

    def recv_forward(self, pp_first_stage: bool, *_: Any, **__: Any) -> Any:
        return self._both_ways(None, None, not pp_first_stage, False)[0]

    def recv_backward(self, pp_last_stage: bool, *_: Any, **__: Any) -> Any:
        return self._both_ways(None, None, False, not pp_last_stage)[1]

    def send_forward(self, output_tensor: Any, pp_last_stage: bool, *_: Any, **__: Any) -> None:
        self._both_ways(None if pp_last_stage else output_tensor, None, False, False)

    def send_backward(self, gradients: Any, pp_first_stage: bool, *_: Any, **__: Any) -> None:
        self._both_ways(None, None if pp_first_stage else gradients, False, False)

    def send_forward_recv_backward(self, output: Any, pp_last_stage: bool, **_: Any) -> Any:
        return None if pp_last_stage else self._both_ways(output, None, False, True)[1]

    def send_backward_recv_forward(self, gradients: Any, pp_first_stage: bool, **_: Any) -> Any:
        return None if pp_first_stage else self._both_ways(None, gradients, True, False)[0]

    def send_forward_backward_recv_forward_backward(
        self, output: Any, gradients: Any, recv_prev: bool, recv_next: bool, **_: Any
    ) -> tuple[Any, Any]:
        return self._both_ways(output, gradients, recv_prev, recv_next)

    def send_forward_recv_forward(
        self, output: Any, recv_prev: bool, overlap_p2p_comm: bool = False, **_: Any
    ) -> Any:
        return self._one_way(output, self._next, [self._previous] * recv_prev, overlap_p2p_comm)

    def send_backward_recv_backward(
        self, gradients: Any, recv_next: bool, overlap_p2p_comm: bool = False, **_: Any
    ) -> Any:
        return self._one_way(gradients, self._previous, [self._next] * recv_next, overlap_p2p_comm)

    def _both_ways(
        self, output: Any, gradients: Any, from_previous: bool, from_next: bool
    ) -> tuple[Any, Any]:
        sends = [(output, self._next), (gradients, self._previous)]
        sources = [self._previous] * from_previous + [self._next] * from_next
        arrivals = self.links.exchange([send for send in sends if send[0] is not None], sources)
        found = [arrival.wait() for arrival in arrivals]
        return found[0] if from_previous else None, found[-1] if from_next else None

    def _one_way(self, message: Any, destination: int, sources: list[int], overlaps: bool) -> Any:
        """If it `overlaps`, the schedule waits for each arrival before it uses the tensors."""
        arrivals = self.links.exchange([(message, destination)] * (message is not None), sources)
        if overlaps:
            return arrivals[0].begin() if arrivals else None, arrivals
        return arrivals[0].wait() if arrivals else None
