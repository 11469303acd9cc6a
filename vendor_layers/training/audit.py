"""What is checked and decided before a step's gradients are reduced, in some steps only."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from paddle import Tensor

from vendor_layers.mesh.axes import CONTEXT, PARTS, TENSOR
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import Record, splits_gradient
from vendor_layers.training import partial_gradients, replica_check
from vendor_layers.training.gradient_hooks import existing_hooks, hooks_of
from vendor_layers.training.observation import GraphFacts, Observation
from vendor_layers.training.partial_gradients import AVERAGE, EQUAL, REDUCED, REPEATED, SUM
from vendor_layers.training.reduction_plan import ReductionPlan, ReductionPlanner

# Gradients that are zero or have overflowed show nothing, as is usual in the first steps.
_STEPS_OF_RETRIES = 32


def _is_whole(record: Record) -> bool:
    """Whether each tensor rank holds all of it. A 2-D norm is left out: it declares its sums."""
    return not record.real_splits and record.summed.isdisjoint(PARTS[TENSOR])


class Audit:
    """Compares the replicas of one model's parameters, and keeps their plans true to backward.

    Args:
        hooked: None under a `GradientReducer`. Otherwise the `id` of each parameter that Paddle's
            sequence-parallel hooks sum.
    """

    def __init__(
        self,
        members: Sequence[tuple[Tensor, ReductionPlan]],
        planner: ReductionPlanner,
        ties: dict[ParallelGroup, list[Tensor]],
        name_of: Callable[[Tensor], str],
        hooked: Collection[int] | None,
    ) -> None:
        self._members, self._planner, self._ties = members, planner, ties
        self._name_of, self._hooked = name_of, hooked
        self._declared_partial = {id(p) for p, plan in members if planner.tensor in plan.summed}
        self._verdicts: dict[int, dict[ParallelGroup, str]] = {}
        self._facts: dict[int, GraphFacts] = {}  # on which the verdicts rest
        self._summed_by_loop: set[int] = set()
        self._steps = 0
        self._states: dict[ParallelGroup, str] = {}

    @property
    def left_to_loop(self) -> set[ParallelGroup]:
        """The data and context groups over which nothing remains to be reduced."""
        return {peers for peers, state in self._states.items() if state in (REDUCED, REPEATED)}

    def run(self) -> bool:
        """Returns whether a plan, or `left_to_loop`, may have changed."""
        self._steps += 1
        if self._planner.axes and replica_check.is_due(self._steps):
            is_first = self._steps == 1
            replica_check.check_replicas(
                self._members, self._planner, self._ties, self._name_of, is_first
            )
        hooked_members = [(p, plan) for p, plan in self._members if existing_hooks(p) is not None]
        seen = [hooks_of(parameter).observation for parameter, _ in hooked_members]
        decides = bool(self._planner.splitting) or CONTEXT in self._planner.axes
        has_changes = self._steps == 1 or any(map(self._has_changed, seen))
        unclear: set[int] = set()
        if (
            decides := (decides or self._hooked is not None)
            and self._planner.each_on_the_stage([has_changes])[0]
        ):
            trained = [(p, plan) for p, plan in hooked_members if not p.stop_gradient]
            if context := self._planner.axes.get(CONTEXT):
                summed = [p for p, plan in trained if context in plan.summed]
                partial_gradients.refuse_repeated_terms(
                    summed, context, self._planner, self._name_of
                )
            unclear = self._decide_tensor_axis(trained) | self._decide_other_axes(trained)
            self._refuse_edits(trained)
        is_next = self._steps % replica_check.INTERVAL == replica_check.INTERVAL - 1
        for (parameter, _), observation in zip(hooked_members, seen, strict=True):
            is_retried = id(parameter) in unclear and self._steps < _STEPS_OF_RETRIES
            observation.wants_values &= observation.first_checksum is None or is_retried
            observation.wants_values |= is_next
            observation.is_spent = True
            observation.first_checksum = observation.last_squares = None
            self._facts[id(observation)] = observation.facts
        return decides

    def _has_changed(self, observation: Observation) -> bool:
        is_used_anew = observation.facts != self._facts.get(id(observation))
        return is_used_anew or observation.first_checksum is not None

    def _decide_tensor_axis(self, trained: Sequence[tuple[Tensor, ReductionPlan]]) -> set[int]:
        """Returns the `id` of those whose gradients showed nothing."""
        planner, unclear = self._planner, set()
        whole = [(p, plan) for p, plan in trained if _is_whole(plan.record)]
        whole.sort(key=lambda member: bool(member[1].record.distinct))
        common = sum(not plan.record.distinct for _, plan in whole)  # which all data ranks have
        judge = partial_gradients.TensorAxisJudge(self._name_of, self._hooked, self._summed_by_loop)
        for peers in planner.splitting:
            found = partial_gradients.gather_evidence([p for p, _ in whole], peers, measures=True)
            found[:common] = partial_gradients.on_the_stage(found[:common], planner)
            for (parameter, _), evidence in zip(whole, found, strict=True):
                verdicts = self._verdicts.setdefault(id(parameter), {})
                if evidence.is_new or peers not in verdicts:
                    is_marked = id(
                        parameter
                    ) in self._declared_partial and self._is_in_tensor_group(peers)
                    verdicts[peers] = judge.verdict(parameter, evidence, is_marked, peers)
                if not evidence.is_usable:
                    unclear.add(id(parameter))
        for parameter, plan in whole if planner.splitting else ():
            verdicts = self._verdicts[id(parameter)]
            plan.summed = self._with_verdict(plan.summed, verdicts, SUM)
            plan.averaged = self._with_verdict(plan.averaged, verdicts, AVERAGE)
        return unclear

    def _refuse_edits(self, trained: Sequence[tuple[Tensor, ReductionPlan]]) -> None:
        """Without a reducer. A reduction by the loop would look like such an edit."""
        if self._hooked is None or self._summed_by_loop or self.left_to_loop:
            return
        by_peers: dict[ParallelGroup, list[Tensor]] = {}
        for parameter, plan in trained:
            is_compared = plan.record.tie is None and not plan.record.distinct
            is_compared &= not splits_gradient(parameter)
            for peers in (*plan.averaged, *plan.summed) if is_compared else ():
                by_peers.setdefault(peers, []).append(parameter)
        for peers, parameters in by_peers.items():
            partial_gradients.refuse_uneven_edits(parameters, peers, self._planner, self._name_of)

    def _is_in_tensor_group(self, peers: ParallelGroup) -> bool:
        return set(peers.ranks) <= set(self._planner.tensor.ranks)

    def _with_verdict(
        self, groups: list[ParallelGroup], verdicts: dict[ParallelGroup, str], kind: str
    ) -> list[ParallelGroup]:
        others = [t for t in groups if t not in verdicts and t is not self._planner.tensor]
        return others + [peers for peers, verdict in verdicts.items() if verdict == kind]

    def _decide_other_axes(self, trained: Sequence[tuple[Tensor, ReductionPlan]]) -> set[int]:
        """Without a reducer, the loop may have its own way of reducing over replicas."""
        if self._hooked is None:
            return set()
        planner, is_clear = self._planner, True
        by_peers: dict[tuple[ParallelGroup, bool], list[Tensor]] = {}
        for parameter, plan in trained:
            for peers in (*plan.averaged, *plan.summed):
                if not self._is_in_tensor_group(peers) and peers not in planner.splitting:
                    by_peers.setdefault((peers, peers in plan.summed), []).append(parameter)
        for (peers, is_sum), parameters in by_peers.items():
            found = partial_gradients.gather_evidence(parameters, peers, measures=False)
            state = partial_gradients.state_along_replicas(found, planner, is_sum)
            is_clear &= state is not None
            # Without the checksums of backward, a loop's reduction looks like equal gradients.
            if state and not (state in (EQUAL, REPEATED) and self._states.get(peers) == REDUCED):
                self._states[peers] = state
        return set() if is_clear else {id(parameter) for parameter, _ in trained}
