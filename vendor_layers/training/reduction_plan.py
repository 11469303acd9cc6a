"""What a parameter's record comes to on the running mesh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from paddle import Tensor

from vendor_layers.comm import mailboxes
from vendor_layers.core.layout import Shard
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import AXES, CONTEXT, PARTS, PIPELINE, TENSOR, TENSOR_Y, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import Record
from vendor_layers.paddle_internals.groups import Group, world


@dataclass
class ReductionPlan:
    """One parameter's.

    Attributes:
        averaged, summed: The groups over which its gradient is, apart from `heads`.
        heads: Its shard and group, if it holds key-value heads that other ranks hold too.
        copies: The groups whose first rank's values it starts with.
        is_counted: Whether this rank is the one that counts it in a norm.
        nominal_bytes: A size that is equal on every rank, so that all plan the same buckets.
    """

    record: Record
    nominal_bytes: int
    averaged: list[ParallelGroup] = field(default_factory=list)
    summed: list[ParallelGroup] = field(default_factory=list)
    heads: tuple[Shard, ParallelGroup] | None = None
    copies: list[ParallelGroup] = field(default_factory=list)
    is_counted: bool = True


class ReductionPlanner:
    """Every rank asks about the same parameters, in the same order.

    Attributes:
        axes: The group along each axis of more than one rank. Together they span the job.
        parts: Likewise along each part of an axis.
        tensor: The group that sums partial gradients: `group`, or else the mesh's.
        splitting: The smallest groups over which a whole parameter's gradient may be partial.
        has_own_groups: Whether some parameter is split over a group that is no axis.
    """

    def __init__(self, records: Sequence[Record], group: Group | None) -> None:
        mesh = current_mesh()
        mesh.require_known_axes("GradientReducer")
        self.axes = {axis: ParallelGroup(axis=axis) for axis in AXES if mesh.is_running(axis)}
        parts = [part for axis in self.axes for part in PARTS.get(axis, ())]
        self.parts = {part: ParallelGroup(axis=part) for part in parts if mesh.is_running(part)}
        own = [
            s.group for r in records for s in r.real_splits if not self._is_axis(s.group, s.axis)
        ]
        self.has_own_groups = bool(own)
        own = list(dict.fromkeys(own)) if TENSOR not in self.axes else []
        if group is None and own:
            if len(own) > 1 and any(TENSOR in record.summed for record in records):
                raise UsageError(
                    "The model has layers with several mp_groups, and parameters whose gradients "
                    "are partial. Say over which ranks: GradientReducer(model, group=...)."
                )
            group = own[0]
        is_on_mesh = group is None and TENSOR in self.axes
        self.tensor = self.axes[TENSOR] if is_on_mesh else ParallelGroup(group)
        if mesh.hybrid is None and group is not None and self.tensor.degree > 1:
            self.axes[TENSOR] = self.tensor
        grid = [self.parts[part] for part in PARTS[TENSOR] if part in self.parts]
        self.splitting = (
            grid if TENSOR_Y in self.parts else [self.tensor] * (self.tensor.degree > 1)
        )
        self.splitting += [ParallelGroup(other) for other in own if other is not group]
        self._holders: dict[Group, ParallelGroup] = {}

    def _is_axis(self, group: Group | None, axis: str) -> bool:
        peers = self.axes.get(axis) or self.parts.get(axis)
        return group is None or (peers is not None and peers.ranks == group.ranks)

    def _across_a_stage(self, record: Record) -> dict[str, tuple[str, ParallelGroup]]:
        """Groups that span it, each with the axis whose rule holds there. An axis is taken part
        by part if the record names one of its parts."""
        found: dict[str, tuple[str, ParallelGroup]] = {}
        for axis, peers in self.axes.items():
            parts = [part for part in PARTS.get(axis, ()) if part in self.parts]
            if not record.axes.isdisjoint(parts):
                found |= {p: (p if p in record.summed else axis, self.parts[p]) for p in parts}
            elif axis != PIPELINE:
                found[axis] = axis, peers
        return found

    def of(self, name: str, parameter: Tensor, record: Record) -> ReductionPlan:
        if self.axes and (record.foreign_rule or parameter.is_dist()):
            what = record.foreign_rule or "the placements of shard_tensor"
            raise UnsupportedError(
                f"{name} has {what}, which GradientReducer cannot follow. Leave this model to "
                "Paddle's own optimizer, or mark the parameter no_sync and reduce it yourself."
            )
        plan = ReductionPlan(
            record, _nominal_bytes(parameter, record), is_counted=record.is_first_copy
        )
        remaining, portion = self._across_a_stage(record), record.portion
        sharers = set(portion.group.ranks) if portion and portion.splits_gradient else set()
        for split in record.real_splits:
            if split.shard.has_replicas and not sharers:
                plan.heads = split.shard, ParallelGroup(split.group)
            if self._is_axis(split.group, split.axis):
                remaining.pop(split.axis, None)
            elif record.averaged:
                remaining = {}
                self._share(plan, self._holders_of(name, split.group), plan.averaged)
            else:
                remaining = {}
        for axis, peers in remaining.values():
            if portion and sharers.issuperset(peers.ranks):  # whose average it is already
                plan.copies += [peers] * (not portion.is_run)
            elif axis not in record.distinct:
                is_summed = axis in record.summed and axis != TENSOR
                bucket_group = (
                    plan.averaged if axis in record.averaged else plan.summed if is_summed else []
                )
                self._share(plan, peers, bucket_group)
        if TENSOR in record.summed and self.tensor.degree > 1:
            plan.summed.append(self.tensor)
        return plan

    @staticmethod
    def _share(
        plan: ReductionPlan, peers: ParallelGroup, bucket_group: list[ParallelGroup]
    ) -> None:
        if peers.degree > 1:
            bucket_group.append(peers)
            plan.copies += [peers] * plan.record.is_synchronised
            plan.is_counted &= peers.rank == 0

    def _holders_of(self, name: str, group: Group) -> ParallelGroup:
        """The ranks that have this rank's shard of a layer with a group of its own."""
        if group not in self._holders:
            mesh = current_mesh()
            if mesh.hybrid is None or PIPELINE in self.axes or CONTEXT in self.axes:
                raise UnsupportedError(
                    f"{name} is split over ranks {group.ranks}, which are not the tensor group. "
                    "That needs mpu.initialize_model_parallel(), with no pipeline or sep_degree."
                )
            places = mailboxes.exchange(world(), "the set-up of a GradientReducer", group.rank)
            lists = [[r for r, p in enumerate(places) if p == place] for place in sorted({*places})]
            self._holders[group] = ParallelGroup(mesh.partition(lists))
        return self._holders[group]

    def anywhere(self, flag: bool) -> bool:
        """Whether it holds on any rank."""
        for peers in self.axes.values():
            flag = peers.on_any_rank(flag, "a GradientReducer's step")
        return flag

    def each_on_the_stage(self, flags: Sequence[bool]) -> list[bool]:
        """For each, whether it holds on any rank of this pipeline stage."""
        found = list(flags)
        for axis, peers in self.axes.items():
            if axis != PIPELINE and found:
                found = peers.each_on_any_rank(found, "the completion of gradients")
        return found

    def stage_total(self, values: Tensor) -> Tensor:
        """The sum over the ranks of this pipeline stage, in which some may count twice."""
        groups = [peers for axis, peers in self.axes.items() if axis != PIPELINE]
        for peers in dict.fromkeys([*groups, self.tensor]):
            values = peers.comm.all_reduce(values) if peers.degree > 1 else values
        return values

    def total(self, values: Tensor) -> Tensor:
        """The sum over all ranks, alike on each."""
        for peers in self.axes.values():
            values = peers.comm.all_reduce(values)
        return values


def _nominal_bytes(parameter: Tensor, record: Record) -> int:
    if record.distinct:  # which the ranks may have different numbers of
        return 0
    splits = record.real_splits
    count = math.prod(splits[0].shard.layout.shape if splits else parameter.shape)
    return count * parameter.element_size() // math.prod(split.shard.degree for split in splits)
