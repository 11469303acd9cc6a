"""The one place where gradients are completed across ranks.

Buckets reduce copies, and `finish` writes the results back. So a gradient that changes after its
bucket began (under accumulation, or with a weight that two recomputed blocks share) costs a second
all-reduce, and is never summed twice.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor, nn

from vendor_layers.comm import Communicator
from vendor_layers.errors import UsageError
from vendor_layers.mesh import collectives
from vendor_layers.mesh.records import has_partial_gradient
from vendor_layers.mesh.team import Team
from vendor_layers.mpu import groups
from vendor_layers.paddle_internals.reducers import OtherReducers, find_other_reducers
from vendor_layers.training import clipping, gradients
from vendor_layers.training.buckets import plan_buckets
from vendor_layers.training.gradients import FusedReduction, gradient_of, set_gradient
from vendor_layers.training.stepping import ClippedStep

if TYPE_CHECKING:
    from paddle.distributed.communication.group import Group


@dataclass
class _Lane:
    """One reduction over one group, of the parameters at `members`."""

    label: str
    comm: Communicator
    members: set[int]
    average: bool = False


class GradientReducer:
    """Completes a model's gradients. Call `finish` or `step` after backward, on every rank.

    It sums over the tensor group the gradients of parameters marked by `mark_partial_gradient`
    and of replicated key-value heads, sums `tied` ones between the first and last pipeline
    stages, and averages all over the data group. Printing it shows the plan.

    Args:
        bucket_size: The most bytes in one all-reduce; 25 MiB by default.
        bucket_indices: Instead, the index in `model.parameters()` of each bucket's last one.
        bucket_percentages: Instead, each bucket's share of the bytes, in that same order.
        tied: This stage's copies of weights that the pipeline's other end holds too.
        overlap: Begin buckets during backward. Turn it off if the ranks of a tensor group use
            different marked parameters in one step.
        broadcast: First copy the parameters from the first rank that holds each.
        group: The tensor group, if the layers were given an `mp_group`.
    """

    def __init__(
        self,
        model: nn.Layer,
        *,
        bucket_size: int | None = None,
        bucket_indices: Sequence[int] | None = None,
        bucket_percentages: Sequence[float] | None = None,
        tied: Sequence[Tensor] = (),
        overlap: bool = True,
        broadcast: bool = True,
        group: Group | None = None,
    ) -> None:
        if not isinstance(model, nn.Layer):
            raise UsageError(
                f"GradientReducer takes a paddle.nn.Layer, not {type(model).__name__}."
            )
        named = list(model.named_parameters())
        self._names = [name for name, _ in named]
        self._parameters: list[Tensor] = [parameter for _, parameter in named]
        self._sizes = [gradients.nominal_bytes(parameter) for parameter in self._parameters]
        self._buckets = plan_buckets(self._sizes, bucket_size, bucket_indices, bucket_percentages)
        self._tensor = Team(group)
        self._closed = self._deferring = self._complete = self._finished = False
        self._seen: set[int] | None = None  # None between a finish and the next backward
        self.grad_norm: float | None = None
        self._error: Exception | None = None
        for parameter in self._parameters:
            if earlier := getattr(parameter, "gradient_reducer", None):
                earlier().close()
        self._plan_lanes([tied] if isinstance(tied, Tensor) else tied, overlap)
        if broadcast:
            self._broadcast()
        self._install_hooks(model)

    def _plan_lanes(self, tied: Sequence[Tensor], overlap: bool) -> None:
        indices = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        if any(id(parameter) not in indices for parameter in tied):
            raise UsageError("Each of `tied` must be a parameter of the model on this stage.")
        replicas = groups.replica_groups()
        others = find_other_reducers() if self._tensor.degree > 1 or replicas else OtherReducers()
        averaged = {index for key, index in indices.items() if key in others.averaged}
        if self._tensor.degree > 1:
            others.check_data_parallel(self._parameters, self._tensor.comm)
        self._hooked = {index for key, index in indices.items() if key in others.summed}
        self._lanes = [
            _Lane("averaged over", Team(group).comm, set(indices.values()) - averaged, True)
            for group in replicas
        ]
        self._summed: set[int] = set()
        self._replicated_heads: set[int] = set()
        if self._tensor.degree > 1:
            for index, parameter in enumerate(self._parameters):
                if getattr(getattr(parameter, "vendor_shard", None), "has_replicas", False):
                    self._replicated_heads.add(index)
                elif has_partial_gradient(parameter) and index not in self._hooked:
                    self._summed.add(index)
            self._lanes.append(_Lane("summed over", self._tensor.comm, self._summed))
        self._lanes = [lane for lane in self._lanes if lane.members]
        # DataParallel rewrites gradients at the end of backward, after a bucket has copied them.
        self._overlap = overlap and not averaged
        self._tied: list[int] = []
        if tied and groups.get_pipeline_model_parallel_world_size() > 1:
            self._tied = [indices[id(parameter)] for parameter in tied]
            self._ends = Team(groups.get_embedding_group()).comm
            for parameter in tied:
                parameter.is_firstly_shared = self._ends.rank == 0

    @paddle.no_grad()
    def _broadcast(self) -> None:
        for parameter in self._parameters:
            comms = [Team(group).comm for group in groups.replica_groups()]
            if self._tensor.degree > 1 and not getattr(parameter, "is_distributed", False):
                comms.append(self._tensor.comm)
            for comm in comms:
                parameter.copy_(comm.broadcast(parameter.detach()), False)
        for parameter in map(self._parameters.__getitem__, self._tied):
            parameter.copy_(self._ends.broadcast(parameter.detach()), False)

    def _install_hooks(self, model: nn.Layer) -> None:
        for index, parameter in enumerate(self._parameters):
            parameter.gradient_reducer = _Reference(self)
            if index in self._summed:
                parameter.sequence_parallel, parameter.summed_by_reducer = False, True
            if (
                self._lanes or self._tied or self._replicated_heads
            ) and parameter.is_floating_point():
                frozen, parameter.stop_gradient = parameter.stop_gradient, False
                parameter._register_grad_hook(self._before_gradient)
                parameter._register_backward_hook(functools.partial(self._after_gradient, index))
                parameter.stop_gradient = frozen
        # A `main_grad` hook accumulates before ours runs, so also watch those layers' outputs.
        self._added = self._summed | self._replicated_heads | set(self._tied)
        added = {id(self._parameters[index]) for index in self._added}
        self._layer_hooks = [
            layer.register_forward_post_hook(self._watch_outputs)
            for layer in model.sublayers(include_self=True)
            if added & set(map(id, layer.parameters(include_sublayers=layer is model)))
        ]

    def _watch_outputs(self, layer: nn.Layer, inputs: Any, outputs: Any) -> None:
        if self._complete and hasattr(self._parameters[min(self._added)], "main_grad"):
            for output in paddle.utils.flatten(outputs):
                if isinstance(output, Tensor) and not output.stop_gradient:
                    output._register_grad_hook(self._before_gradient)

    def _before_gradient(self, grad: Tensor) -> None:
        self._raise_kept_error()
        if self._seen is None and not self._closed:
            self._begin()

    def _raise_kept_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    @paddle.no_grad()
    def _begin(self) -> None:
        self._seen = set()
        self._stale: set[int] = set()
        self._witness: tuple[int, Tensor] | None = None
        self._started: list[FusedReduction] = []
        self._trainable = {i for i, p in enumerate(self._parameters) if not p.stop_gradient}
        self._queue = self._runs(self._lanes[0]) if self._lanes else []
        self._waiting = [set(run) for run in self._queue]
        self._run_of = {index: n for n, run in enumerate(self._queue) for index in run}
        if self._complete:
            self._complete = self._finished = False
            self._keep_one_copy()

    def _keep_one_copy(self) -> None:
        """A complete gradient that was not cleared must enter the next sum from one rank only."""
        for index in self._added & self._trainable:
            parameter = self._parameters[index]
            if (grad := gradient_of(parameter)) is None:
                continue
            if index in self._replicated_heads:
                set_gradient(parameter, gradients.owned_part(grad, parameter.vendor_shard))
            if (index in self._summed and self._tensor.rank) or (
                index in self._tied and self._ends.rank
            ):
                grad.zero_()

    def _runs(self, lane: _Lane) -> list[list[int]]:
        """The lane's buckets, in the order of backward."""
        active = lane.members & self._trainable
        runs = [[index for index in bucket if index in active] for bucket in self._buckets]
        return [run for run in reversed(runs) if run]

    def _start(self, lane: _Lane, run: Sequence[int]) -> FusedReduction:
        return FusedReduction([self._parameters[index] for index in run], lane.comm, lane.average)

    def _after_gradient(self, index: int) -> None:
        try:
            if not self._closed:
                self._advance(index)
        except Exception as error:  # Paddle loses what this kind of hook raises
            self._error = error

    @paddle.no_grad()
    def _advance(self, index: int) -> None:
        if self._seen is None:
            self._begin()
        assert self._seen is not None
        run = self._run_of.get(index)
        if run is not None and run < len(self._started):
            self._stale.add(run)
        if self._deferring:
            return
        self._check_unchanged(index)
        self._seen.add(index)
        if run is not None and self._overlap and index not in self._hooked:
            self._waiting[run].discard(index)
            if self._tensor.has_idle_ranks and self._lanes[0].members is self._summed:
                return  # the bucket would fall between different collectives of the layers
            # In order, so that ranks whose gradients arrive differently still agree.
            while (n := len(self._started)) < len(self._queue) and not self._waiting[n]:
                self._started.append(self._start(self._lanes[0], self._queue[n]))

    def _check_unchanged(self, index: int) -> None:
        """Catch a loop that steps its optimizer without ever calling `finish`."""
        if self._witness is None or self._witness[0] == index:
            sample = gradients.computable(self._parameters[index].detach().flatten()[:1024]).clone()
            if self._witness is not None and bool(((sample - self._witness[1]).abs() > 0).any()):
                raise UsageError(
                    f"{self._names[index]} was updated before its gradient was complete. Call "
                    "reducer.finish() between backward and optimizer.step(), or reducer.step()."
                )
            self._witness = index, sample

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """For all but the last backward of an accumulation: begin no buckets. Only saves time."""
        previous, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = previous

    @paddle.no_grad()
    def finish(self) -> None:
        """Complete the gradients. One that no rank has stays None."""
        if self._closed:
            raise UsageError("This reducer is closed, or a newer one has taken over its model.")
        self._raise_kept_error()
        self._check_new_marks()
        if self._seen is None:
            self._begin()
        for lane in self._lanes:
            early = lane is self._lanes[0]
            runs = self._queue if early else self._runs(lane)
            started = self._started if early else []
            started += [self._start(lane, run) for run in runs[len(started) :]]
            self._write_back(lane, runs, started, self._stale if early else set())
        for index in sorted(self._replicated_heads & self._trainable):
            parameter, comm = self._parameters[index], self._tensor.comm
            if any(comm.gather_integers(gradient_of(parameter) is not None)):
                grad = gradients.gradient_or_zeros(parameter)
                set_gradient(
                    parameter, collectives.sum_replicas(grad, comm, parameter.vendor_shard)
                )
        if run := [index for index in self._tied if index in self._trainable]:
            lane = _Lane("tied", self._ends, set(run))
            self._write_back(lane, [run], [self._start(lane, run)], set())
        self._seen, self._started = None, []
        self._complete = self._finished = True

    def _check_new_marks(self) -> None:
        if self._tensor.degree > 1:
            for index, parameter in enumerate(self._parameters):
                marked = getattr(parameter, "sequence_parallel", False)
                if marked and index not in self._hooked and index not in self._summed:
                    raise UsageError(
                        f"{self._names[index]} was marked after this reducer was built. "
                        "Build the reducer last."
                    )

    def _write_back(
        self, lane: _Lane, runs: list[list[int]], started: list[FusedReduction], stale: set[int]
    ) -> None:
        if not runs:
            return
        members = [self._parameters[index] for run in runs for index in run]
        mine = [n in stale or started[n].is_outdated() for n in range(len(runs))] + [
            gradient_of(p) is not None for p in members
        ]
        flags = lane.comm.all_reduce(paddle.to_tensor(mine, "int32"), "max").tolist()
        used = {id(p) for p, flag in zip(members, flags[len(runs) :], strict=True) if flag}
        for n, run in enumerate(runs):
            results = started[n].wait()
            for parameter, grad in self._start(lane, run).wait() if flags[n] else results:
                if id(parameter) in used:
                    set_gradient(parameter, grad)

    @paddle.no_grad()
    def clip_grad_norm(self, max_norm: float) -> float:
        """Finish, and scale the gradients to a global norm of at most `max_norm`.

        Returns the norm before clipping. If that is infinite, the gradients are left alone.
        """
        norm = self._norm()
        clipping.scale_gradients(self._parameters, 1.0, clipping.clip_factor(norm, max_norm))
        return norm

    def _norm(self) -> float:
        if not self._finished:
            self.finish()
        self._finished = False  # by calls, not by hooks: a rank may have had no gradient at all
        trainable = [parameter for parameter in self._parameters if not parameter.stop_gradient]
        return clipping.global_norm([(p, gradient_of(p)) for p in trainable], self._tensor)

    @paddle.no_grad()
    def step(self, optimizer: Any, *, max_norm: float | None = None, scaler: Any = None) -> bool:
        """Finish, unscale, clip and step. It leaves clearing the gradients to the caller.

        Args:
            max_norm: By default, the limit of the optimizer's own `ClipGradByGlobalNorm`, which
                would see only this rank's shards and is therefore done here.
            scaler: The `paddle.amp.GradScaler` that scaled the loss. It is updated too.

        Returns:
            False, on every rank, if any rank's gradient overflowed and the step was skipped.
            `grad_norm` holds the norm before clipping.
        """
        step = ClippedStep(optimizer, max_norm, scaler)
        self.grad_norm = self._norm() * step.unscale
        return step.take(self._parameters, self.grad_norm)

    def close(self) -> None:
        """Stop reducing, and give the parameters their marks back."""
        self._closed = True
        for hook in self._layer_hooks:
            hook.remove()
        for index, parameter in enumerate(self._parameters):
            parameter.gradient_reducer = None
            if index in self._summed:
                parameter.sequence_parallel, parameter.summed_by_reducer = True, False

    def __str__(self) -> str:
        lines = []
        for bucket in reversed(self._buckets):
            size = sum(self._sizes[index] for index in bucket) / 2**20
            span = f"{self._names[bucket[0]]} to {self._names[bucket[-1]]}"
            lines.append(f"parameters {bucket[0]}-{bucket[-1]} ({span}), {size:.2f} MiB")
            for lane in self._lanes:
                if count := len(lane.members.intersection(bucket)):
                    lines.append(f"  {count} {lane.label} ranks {lane.comm.group.ranks}")
        for label, indices in (
            ("summed between replicated heads", self._replicated_heads),
            ("summed between pipeline stages", self._tied),
            ("left to Paddle's hooks", self._hooked),
        ):
            lines += [f"{self._names[index]}: {label}" for index in sorted(indices)]
        return "\n".join(lines)


class _Reference:
    """A parameter's link to its reducer. A copy of the parameter has none."""

    def __init__(self, reducer: GradientReducer) -> None:
        self._reducer = reducer

    def __call__(self) -> GradientReducer:
        return self._reducer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
