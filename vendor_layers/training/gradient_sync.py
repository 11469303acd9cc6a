"""Completes one model's gradients across ranks, whatever the loop does between two finishes."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import paddle
from paddle import Tensor, nn

from vendor_layers.core.layout import Shard
from vendor_layers.errors import UsageError
from vendor_layers.mesh import collectives, records
from vendor_layers.mesh.axes import EXPERT, PIPELINE, TENSOR, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals import operators
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.owners import Owners
from vendor_layers.paddle_internals.reducers import OtherReducers, SequenceHook, find_other_reducers
from vendor_layers.resolver import resolve
from vendor_layers.tensors.deferred import pending_checks
from vendor_layers.training import gradients, portions
from vendor_layers.training.audit import Audit
from vendor_layers.training.bucket_group import BucketGroup
from vendor_layers.training.gradient_hooks import (
    GradientFixup,
    GradientHooks,
    drop_copy,
    drop_tied_copy,
    hooks_of,
    listener_of,
    tick,
)
from vendor_layers.training.gradients import gradient_of, set_gradient
from vendor_layers.training.reduction_plan import ReductionPlan, ReductionPlanner

_SAMPLE = 1024


class GradientSync:
    """Listens to the `GradientHooks` of its parameters.

    Attributes:
        is_automatic: Whether it serves an optimizer that has no `GradientReducer`. Then the layers
            go on summing replicated heads, and a pipeline's schedule its tied weights.
        is_sharded: Whether that optimizer reduces over the replicas by itself.
        finished_at: The `tick` of the latest finish, or 0.
    """

    def __init__(
        self,
        parameters: dict[str, Tensor],
        found: dict[int, records.Record],
        tied: Sequence[Tensor] = (),
        group: Group | None = None,
    ) -> None:
        """`found` has the record of each of the named `parameters`, by its `id`."""
        self.is_closed, self._is_deferring, self.finished_at = True, False, 0
        self.is_automatic = self.is_sharded = self._is_stepping = False
        self.parameters, self._hybrid = parameters, current_mesh().hybrid
        self._names = {id(parameter): name for name, parameter in self.parameters.items()}
        if any(id(parameter) not in self._names for parameter in tied):
            raise UsageError("Each of `tied` must be a parameter of the model on this stage.")
        self._ends = _pipeline_ends() if tied else None
        ends = [self._ends] if self._ends else []
        for parameter, peers in itertools.product(tied, ends):
            records.mark_tied(parameter, is_first_copy=peers.rank == 0)
            found[id(parameter)] = replace(found[id(parameter)], is_first_copy=peers.rank == 0)
        self.planner = ReductionPlanner(list(found.values()), group)
        self.plan = {
            id(p): self.planner.of(name, p, found[id(p)]) for name, p in self.parameters.items()
        }
        for parameter in tied:
            self.plan[id(parameter)].summed += ends * (found[id(parameter)].tie is None)
            self.plan[id(parameter)].copies += ends
        self._ties = self._take_ties()
        self._shared_out = [p for p in parameters.values() if records.splits_gradient(p)]
        self.bucket_groups: list[BucketGroup] = []
        self._early: BucketGroup | None = None
        self._paused: list[SequenceHook] = []
        self._hooks: list[GradientHooks] = []

    def _take_ties(self) -> dict[ParallelGroup, list[Tensor]]:
        """What a `PipelineLayer` shares between stages, in an order that all of them have."""
        groups: dict[Group, ParallelGroup] = {}
        found: dict[ParallelGroup, list[Tensor]] = {}
        ties = [(plan.record.tie, p) for p, plan in self.members() if plan.record.tie]
        for tie, parameter in sorted(ties, key=lambda pair: pair[0].name):
            peers = groups.setdefault(tie.group, ParallelGroup(tie.group))
            self.plan[id(parameter)].summed.append(peers)
            found.setdefault(peers, []).append(parameter)
        return found

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Begin no buckets meanwhile."""
        previous, self._is_deferring = self._is_deferring, True
        try:
            yield
        finally:
            self._is_deferring = previous

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """For a reducer's step, in which the gradients are known to be complete."""
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False

    def members(self) -> list[tuple[Tensor, ReductionPlan]]:
        return [(parameter, self.plan[id(parameter)]) for parameter in self.parameters.values()]

    def take_over(self, buckets: Sequence[Sequence[Tensor]], overlap: bool) -> None:
        """For a `GradientReducer`. `buckets` are in the order of backward."""
        others = find_other_reducers() if self.planner.axes else OtherReducers()
        wrapped = self._under_data_parallel(others)
        for parameter, plan in wrapped:
            ranks = set(others.averaged[id(parameter)])
            plan.averaged = [peers for peers in plan.averaged if not ranks.issuperset(peers.ranks)]
        for parameter in self.parameters.values():
            if isinstance(earlier := listener_of(parameter), GradientSync):
                earlier.close()
        for parameter, plan in self.members():
            is_summed = self.planner.tensor in plan.summed
            records.hand_to_reducer(
                parameter, plan.record, is_summed, PIPELINE in self.planner.axes
            )
        # They count additions, so a skipped batch or a recomputed block would throw them off.
        self._paused = [hook for hook in others.hooks if self._sums(hook.parameter_id)]
        for hook in self._paused:
            hook.pause()
        self._begin(buckets, self._names.__getitem__, None)
        # DataParallel rewrites gradients at the end of backward, after a bucket has copied them.
        # On the host a collective takes the very cores that it would overlap with.
        overlap &= not self._shared_out
        if overlap and not (wrapped or self.planner.has_own_groups or resolve().device == "cpu"):
            self._prepare_overlap()

    def _prepare_overlap(self) -> None:
        background = current_mesh().background_group() if self.planner.axes else None
        if (
            background is not None
            and self.bucket_groups
            and self.bucket_groups[0].peers.ranks == background.ranks
        ):
            self._early = self.bucket_groups[0]
            self._early.overlap_in(ParallelGroup(background))

    def serve_optimizer(
        self, buckets: Sequence[Sequence[Tensor]], others: OtherReducers, is_sharded: bool
    ) -> None:
        """In place of `take_over`. A sharded optimizer reduces over the replicas by itself."""
        self.is_automatic, self.is_sharded = True, is_sharded
        self._under_data_parallel(others)
        for _, plan in self.members():
            plan.heads = None
            plan.summed = [peers for peers in plan.summed if peers not in self._ties]
            if is_sharded:
                plan.averaged = []
                plan.summed = [peers for peers in plan.summed if peers is self.planner.tensor]
        self._begin(buckets, None, {hook.parameter_id for hook in others.hooks})

    def _begin(
        self,
        buckets: Sequence[Sequence[Tensor]],
        name_of: Callable[[int], str] | None,
        hooked: Collection[int] | None,
    ) -> None:
        for parameter in self.parameters.values():
            if parameter.is_floating_point() or parameter.is_complex():
                self._hooks.append(hooks_of(parameter))
                self._hooks[-1].listen(self)
        self._buckets = buckets
        self._audit = Audit(
            self.members(),
            self.planner,
            self._ties,
            lambda p: Owners().name_of(p) if name_of is None else name_of(id(p)),
            hooked,
        )
        self._plan_bucket_groups()
        self.is_closed = False

    @property
    def reduces_replicas(self) -> bool:
        return not (self.is_sharded or self._audit.left_to_loop)

    def _sums(self, key: int) -> bool:
        return key in self.plan and self.planner.tensor in self.plan[key].summed

    def _plan_bucket_groups(self) -> None:
        # The other stage cannot know if such a gradient's bucket has to be done again.
        tied = {
            key for key, plan in self.plan.items() if self._ends in plan.summed or plan.record.tie
        }
        order = [*self.planner.axes.values(), self.planner.tensor]
        order += [peers for plan in self.plan.values() for peers in (*plan.averaged, *plan.summed)]
        early, self.bucket_groups = self._early, []
        for average, peers in itertools.product((True, False), dict.fromkeys(order)):
            chosen = {
                k for k, d in self.plan.items() if peers in (d.averaged if average else d.summed)
            }
            if early is not None and (early.peers, early.average) == (peers, average):
                self.bucket_groups.append(early)  # whose buckets may be under way
            elif chosen and peers not in self._ties and peers not in self._audit.left_to_loop:
                runs = ([p for p in bucket if id(p) in chosen] for bucket in self._buckets)
                self.bucket_groups.append(BucketGroup(peers, average, runs, never_early=tied))
        if not self.is_automatic:
            self.bucket_groups += [
                BucketGroup(peers, False, [run], tied) for peers, run in self._ties.items()
            ]

    def _under_data_parallel(self, others: OtherReducers) -> list[tuple[Tensor, ReductionPlan]]:
        """Its members that `DataParallel` averages. Refuses the ways in which that spoils them."""
        wrapped = [(p, d) for p, d in self.members() if id(p) in others.averaged]
        wrapped = [(p, d) for p, d in wrapped if EXPERT not in d.record.axes]  # it skips those
        for parameter, plan in wrapped:
            ranks = set(others.averaged[id(parameter)])
            if len(ranks.intersection(self.planner.tensor.ranks)) > 1:
                raise UsageError(
                    "DataParallel is averaging different shards of the model. "
                    "Give it group=mpu.get_data_parallel_group()."
                )
            if any(ranks.issuperset(peers.ranks) for peers in plan.summed):
                raise UsageError(
                    "DataParallel is averaging over ranks whose gradients must be summed. Leave "
                    "it out, since the step averages over data ranks too."
                )
            for split in plan.record.real_splits:
                if not split.shard.has_replicas and _is_copied(
                    parameter, ParallelGroup(split.group)
                ):
                    raise UsageError(
                        f"Every rank holds the same shard of {parameter.name}: DataParallel's "
                        "constructor copies rank 0's to all. Leave DataParallel out, since "
                        "the step averages over data ranks too, or load the weights after wrapping."
                    )
        return wrapped

    @paddle.no_grad()
    def broadcast(self) -> None:
        for parameter, plan in self.members():
            # `copy_` would leave an empty parameter frozen, and without its memory.
            for peers in plan.copies if 0 not in parameter.shape else ():
                portions.put_away(parameter)
                held = portions.held_values(parameter)
                held.copy_(peers.comm.broadcast(held.detach()), False)

    def meet(self) -> None:
        """Under sharding, a rank that is still in backward needs the others before all else."""
        for sharder in portions.sharders_of(self._shared_out):
            sharder.meet()

    def after_addition(self, parameter: Tensor) -> None:
        if self._early is not None and not self._is_deferring:
            with paddle.no_grad():
                self._early.start_early(parameter)

    def complete(self, parameters: Iterable[Tensor]) -> None:
        """Finish, unless the gradients of these parameters are complete and not used yet."""
        if self._is_stepping:
            return
        self.meet()
        used = (hooks_of(p).used_at for p in parameters if not p.stop_gradient)
        is_due = not self.finished_at or max(used, default=0) > self.finished_at
        is_due |= any(hooks.added_at > self.finished_at for hooks in self._hooks)
        if self.planner.each_on_the_stage([is_due])[0]:
            self.reduce() if self.is_automatic else self.finish()

    def has_additions_since(self, moment: int) -> bool:
        """On any rank: one of them may have had no batch."""
        self.meet()
        return self.planner.anywhere(any(hooks.added_at > moment for hooks in self._hooks))

    def require_open(self) -> None:
        if self.is_closed:
            raise UsageError(
                "This reducer is closed, or a newer one has taken over its model. Build a reducer "
                "last, after group_sharded_parallel too."
            )

    def finish(self) -> None:
        self.reduce()
        if flags := self.pending_flags():
            self.resolve_pending_flags(self.planner.stage_total(paddle.concat(flags)).tolist())

    def pending_flags(self) -> list[Tensor]:
        """On an accelerator, two flags: that a bucket began too soon, and that a check failed."""
        if resolve().device == "cpu":
            return []
        stale = None if self._early is None else self._early.is_stale
        return [
            paddle.zeros([1], "float32") if stale is None else stale,
            pending_checks.failure_flag(),
        ]

    @paddle.no_grad()
    def resolve_pending_flags(self, totals: Sequence[float]) -> bool:
        """Given the ranks' `pending_flags`, mend or raise. Returns whether all was well."""
        is_stale, has_failed = totals or (0, 0)
        if self._early is not None:
            self._early.confirm(may_be_stale=bool(is_stale))
        if has_failed:
            pending_checks.settle()
            raise UsageError(
                "A check of this step failed on another rank, such as that of the token ids, so "
                "no rank updates. That rank's own error names the cause."
            )
        if totals:
            pending_checks.dismiss()
        return not is_stale

    @paddle.no_grad()
    def reduce(self) -> None:
        """`finish`, without its wait for an accelerator. `resolve_pending_flags` must follow."""
        self.require_open()
        self.meet()
        if not self.is_automatic and (change := self.change_since_built()):
            raise UsageError(f"{change} after this reducer was built. Build the reducer last.")
        for hooks in self._hooks:
            hooks.is_attended = True
            hooks.raise_kept_error()
        trainable = [(p, plan) for p, plan in self.members() if not p.stop_gradient]
        for parameter, _ in trainable:
            hooks_of(parameter).apply_fixups(but=drop_tied_copy if self.is_automatic else None)
        if self._audit.run():
            self._plan_bucket_groups()
        fixups: dict[int, tuple[Tensor, list[GradientFixup]]] = {}
        for bucket_group in self.bucket_groups:
            for parameter in bucket_group.finish(
                self.planner.stage_total if bucket_group is self._early else None
            ):
                if not bucket_group.average and bucket_group.peers.rank:
                    fixups.setdefault(id(parameter), (parameter, []))[1].append(drop_copy)
        for parameter, plan in trainable:
            if plan.heads is not None and (fixup := _sum_heads(parameter, *plan.heads)):
                fixups.setdefault(id(parameter), (parameter, []))[1].append(fixup)
        for parameter, own in fixups.values():
            hooks_of(parameter).add_fixups(own)
        self.finished_at, current_mesh().has_new_parameters = tick(), False
        portions.note_gradients(self._shared_out)

    def change_since_built(self) -> str | None:
        """What makes its plan wrong now, if anything."""
        hybrid = current_mesh().hybrid
        if hybrid is not None and hybrid is not self._hybrid and hybrid.nranks > 1:
            return "The groups were made"
        for parameter, plan in self.members():
            then, now = plan.record, records.record_of(parameter)
            if now.is_clipped != then.is_clipped:
                plan.record = replace(then, is_clipped=now.is_clipped)
            if now.portion != then.portion:
                return "group_sharded_parallel was called"
            if self.planner.axes and (
                now.distinct != then.distinct
                or len(now.real_splits) > len(then.real_splits)
                or (TENSOR in now.summed - then.summed and self.planner.tensor.degree > 1)
            ):
                return f"{self._names[id(parameter)]} was marked"
        return None

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        for hook in self._paused:
            hook.resume()
        for hooks in self._hooks:
            hooks.listen(None)
            hooks.observation.wants_values = True
        for parameter in () if self.is_automatic else self.parameters.values():
            records.take_from_reducer(parameter)
        self._early, self._paused, self._hooks = None, [], []

    __del__ = close


def records_of(model: nn.Layer) -> dict[int, records.Record]:
    found: dict[int, records.Record] = {}
    for layer in model.sublayers(include_self=True):
        group = getattr(layer, "model_parallel_group", None)
        for parameter in layer.parameters(include_sublayers=False):
            if id(parameter) not in found:
                own = group if isinstance(group, Group) else None
                found[id(parameter)] = records.record_of(parameter, own)
    return found


def _pipeline_ends() -> ParallelGroup | None:
    mesh = current_mesh()
    if mesh.size(PIPELINE) == 1:
        return None
    if not mesh.is_adopted:
        raise UsageError("Call mpu.initialize_model_parallel() on every rank, after fleet.init.")
    if (ends := mesh.ends()) is None:
        raise UsageError("Only the first and last pipeline stages can have `tied` weights.")
    return ParallelGroup(ends)


def _is_copied(parameter: Tensor, peers: ParallelGroup) -> bool:
    sample = operators.reshape(parameter.detach(), [-1])[:_SAMPLE].numpy()
    digests = peers.comm.gather_integers(zlib.crc32(sample.tobytes()))
    return len(set(digests)) == 1 and len(set(sample.tolist())) > 1


def _sum_heads(parameter: Tensor, shard: Shard, peers: ParallelGroup) -> GradientFixup | None:
    if not peers.on_any_rank(gradient_of(parameter) is not None, "a sum of replicated heads"):
        return None
    grad = gradients.gradient_or_zeros(parameter)
    set_gradient(parameter, collectives.sum_replicas(grad, peers.comm, shard))
    return lambda p: set_gradient(p, gradients.owned_part(gradients.gradient_or_zeros(p), shard))
