"""One reduction of some parameters over one group, in buckets.

Buckets reduce copies, and `finish` writes the results back. So a gradient that changes after its
bucket began costs a second all-reduce, and is never summed twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import paddle
from paddle import Tensor

from vendor_layers.mesh.team import Team
from vendor_layers.tensors.kinds import cast, widened
from vendor_layers.training.gradients import FusedReduction, gradient_of, set_gradient, squares

Run = list[Tensor]


def _fingerprint(run: Run) -> Tensor:
    """Of the values, since `clear_grad` and `set_value` leave no other trace on a tensor."""
    parts = []
    for grad in map(gradient_of, run):
        if grad is None or 0 in grad.shape:
            parts.append(paddle.zeros([2], "float32"))
        else:
            parts += [squares(grad), cast(widened(grad).sum().reshape([1]), paddle.float32)]
    return paddle.concat(parts)


class Lane:
    """`buckets` holds its parameters in the order of backward."""

    def __init__(self, team: Team, average: bool, buckets: Iterable[Run]) -> None:
        self.team, self.average = team, average
        self.buckets = [bucket for bucket in buckets if bucket]
        self._reset()

    def _reset(self) -> None:
        # Fixed now, when all ranks are here: they need not all take part in each backward.
        self._queue = self._trainable()
        self._started: list[tuple[FusedReduction, Tensor]] = []
        self._added: set[int] = set()

    def _trainable(self, excepting: Sequence[Run] = ()) -> list[Run]:
        known = {id(parameter) for run in excepting for parameter in run}
        runs = ([p for p in b if not p.stop_gradient and id(p) not in known] for b in self.buckets)
        return [run for run in runs if run]

    def _start(self, run: Run) -> FusedReduction:
        return FusedReduction(run, self.team.comm, self.average)

    def start_early(self, parameter: Tensor) -> None:
        """After an addition to this gradient, begin each bucket that has had one to all of its."""
        self._added.add(id(parameter))
        # In order, so that ranks whose gradients arrive differently still agree.
        for run in self._queue[len(self._started) :]:
            if not all(id(member) in self._added for member in run):
                break
            self._started.append((self._start(run), _fingerprint(run)))

    def finish(self, may_have_started: bool) -> list[Tensor]:
        """Reduce the gradients, and return their parameters. One that no rank has stays None."""
        queue, started = self._queue if may_have_started else [], self._started
        self._reset()
        runs = [*queue, *self._trainable(excepting=queue)]
        members = [parameter for run in runs for parameter in run]
        if not members:
            return []
        flags = paddle.to_tensor([gradient_of(p) is not None for p in members], "int32")
        reductions: list[FusedReduction | None] = [None] * len(runs)
        if may_have_started:  # on another rank, if not on this one
            pairs = zip(started, runs, strict=False)
            changed = [(then != _fingerprint(run)).any().reshape([1]) for (_, then), run in pairs]
            unchanged = paddle.zeros([len(runs) - len(started) + 1], "int32")
            flags = paddle.concat([flags, *(x.astype("int32") for x in changed), unchanged])
            reductions = [early for early, _ in started]
            reductions += [self._start(run) for run in runs[len(started) :]]
        answers = self.team.comm.all_reduce(flags, "max").tolist()
        used = {
            id(p)
            for p, answer in zip(members, answers, strict=False)
            if answer and not p.stop_gradient
        }
        for n, (run, reduction) in enumerate(zip(runs, reductions, strict=True)):
            results = reduction.wait() if reduction else []
            if reduction is None or answers[len(members) + n]:
                results = self._start(run).wait()
            for parameter, grad in results:
                if id(parameter) in used:
                    set_gradient(parameter, grad)
        return [parameter for parameter in members if not parameter.stop_gradient]
