"""What is checked and decided before a step's gradients are reduced, in some steps only."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from paddle import Tensor

from vendor_layers.mesh.axes import CONTEXT, PARTS, TENSOR
from vendor_layers.mesh.records import Record
from vendor_layers.mesh.team import Team
from vendor_layers.training import inference, replicas
from vendor_layers.training.duties import Duties, Duty
from vendor_layers.training.inference import AVERAGE, EQUAL, REDUCED, REPEATED, SUM
from vendor_layers.training.observation import GraphFacts, Observation
from vendor_layers.training.watch import existing_watch, watch_of

# Gradients that are zero or have overflowed show nothing, as is usual in the first steps.
_STEPS_OF_RETRIES = 32


def _is_whole(record: Record) -> bool:
    """Not so a 2-D norm's, which states its own sums."""
    return not record.real_splits and record.summed.isdisjoint(PARTS[TENSOR])


class Audit:
    """Compares the replicas of one model's parameters, and keeps their duties true to backward.

    Args:
        hooked: None under a `GradientReducer`. Otherwise the `id` of each parameter that Paddle's
            sequence-parallel hooks sum.
    """

    def __init__(
        self,
        members: Sequence[tuple[Tensor, Duty]],
        duties: Duties,
        ties: dict[Team, list[Tensor]],
        name_of: Callable[[Tensor], str],
        hooked: Collection[int] | None,
    ) -> None:
        self._members, self._duties, self._ties = members, duties, ties
        self._name_of, self._hooked = name_of, hooked
        self._marked = {id(p) for p, duty in members if duties.tensor in duty.summed}
        self._verdicts: dict[int, dict[Team, str]] = {}
        self._facts: dict[int, GraphFacts] = {}  # on which the verdicts rest
        self._summed_by_loop: set[int] = set()
        self._steps = 0
        self._states: dict[Team, str] = {}

    @property
    def left_to_loop(self) -> set[Team]:
        """The data and context groups over which nothing remains to be reduced."""
        return {team for team, state in self._states.items() if state in (REDUCED, REPEATED)}

    def run(self) -> bool:
        """Returns whether a duty, or `left_to_loop`, may have changed."""
        self._steps += 1
        if self._duties.axes and replicas.is_due(self._steps):
            is_first = self._steps == 1
            replicas.check_replicas(
                self._members, self._duties, self._ties, self._name_of, is_first
            )
        watched = [(p, duty) for p, duty in self._members if existing_watch(p) is not None]
        seen = [watch_of(parameter).observation for parameter, _ in watched]
        decides = bool(self._duties.splitting) or CONTEXT in self._duties.axes
        has_news = self._steps == 1 or any(map(self._is_news, seen))
        unclear: set[int] = set()
        if (
            decides := (decides or self._hooked is not None)
            and self._duties.each_on_the_stage([has_news])[0]
        ):
            trained = [(p, duty) for p, duty in watched if not p.stop_gradient]
            if context := self._duties.axes.get(CONTEXT):
                summed = [p for p, duty in trained if context in duty.summed]
                inference.refuse_repeated_terms(summed, context, self._duties, self._name_of)
            unclear = self._decide_tensor_axis(trained) | self._decide_other_axes(trained)
            self._refuse_edits(trained)
        is_next = self._steps % replicas.INTERVAL == replicas.INTERVAL - 1
        for (parameter, _), observation in zip(watched, seen, strict=True):
            is_retried = id(parameter) in unclear and self._steps < _STEPS_OF_RETRIES
            observation.wants_values &= observation.first_checksum is None or is_retried
            observation.wants_values |= is_next
            observation.is_spent = True
            observation.first_checksum = observation.last_squares = None
            self._facts[id(observation)] = observation.facts
        return decides

    def _is_news(self, observation: Observation) -> bool:
        is_used_anew = observation.facts != self._facts.get(id(observation))
        return is_used_anew or observation.first_checksum is not None

    def _decide_tensor_axis(self, trained: Sequence[tuple[Tensor, Duty]]) -> set[int]:
        """Returns the `id` of those whose gradients showed nothing."""
        duties, unclear = self._duties, set()
        whole = [(p, duty) for p, duty in trained if _is_whole(duty.record)]
        whole.sort(key=lambda member: bool(member[1].record.distinct))
        common = sum(not duty.record.distinct for _, duty in whole)  # which all data ranks have
        judge = inference.TensorAxisJudge(self._name_of, self._hooked, self._summed_by_loop)
        for team in duties.splitting:
            found = inference.gather_evidence([p for p, _ in whole], team, measures=True)
            found[:common] = inference.on_the_stage(found[:common], duties)
            for (parameter, _), evidence in zip(whole, found, strict=True):
                verdicts = self._verdicts.setdefault(id(parameter), {})
                if evidence.is_new or team not in verdicts:
                    is_marked = id(parameter) in self._marked and self._is_in_tensor_group(team)
                    verdicts[team] = judge.verdict(parameter, evidence, is_marked, team)
                if not evidence.is_usable:
                    unclear.add(id(parameter))
        for parameter, duty in whole if duties.splitting else ():
            verdicts = self._verdicts[id(parameter)]
            duty.summed = self._with_verdict(duty.summed, verdicts, SUM)
            duty.averaged = self._with_verdict(duty.averaged, verdicts, AVERAGE)
        return unclear

    def _refuse_edits(self, trained: Sequence[tuple[Tensor, Duty]]) -> None:
        """Without a reducer. A reduction by the loop would look like such an edit."""
        if self._hooked is None or self._summed_by_loop or self.left_to_loop:
            return
        by_team: dict[Team, list[Tensor]] = {}
        for parameter, duty in trained:
            is_compared = duty.record.tie is None and not duty.record.distinct
            for team in (*duty.averaged, *duty.summed) if is_compared else ():
                by_team.setdefault(team, []).append(parameter)
        for team, parameters in by_team.items():
            inference.refuse_uneven_edits(parameters, team, self._duties, self._name_of)

    def _is_in_tensor_group(self, team: Team) -> bool:
        return set(team.ranks) <= set(self._duties.tensor.ranks)

    def _with_verdict(self, teams: list[Team], verdicts: dict[Team, str], kind: str) -> list[Team]:
        others = [t for t in teams if t not in verdicts and t is not self._duties.tensor]
        return others + [team for team, verdict in verdicts.items() if verdict == kind]

    def _decide_other_axes(self, trained: Sequence[tuple[Tensor, Duty]]) -> set[int]:
        """Without a reducer, the loop may have its own way of reducing over replicas."""
        if self._hooked is None:
            return set()
        duties, is_clear = self._duties, True
        by_team: dict[tuple[Team, bool], list[Tensor]] = {}
        for parameter, duty in trained:
            for team in (*duty.averaged, *duty.summed):
                if not self._is_in_tensor_group(team) and team not in duties.splitting:
                    by_team.setdefault((team, team in duty.summed), []).append(parameter)
        for (team, is_sum), parameters in by_team.items():
            found = inference.gather_evidence(parameters, team, measures=False)
            state = inference.state_along_replicas(found, duties, is_sum)
            is_clear &= state is not None
            # Without the checksums of backward, a loop's reduction looks like equal gradients.
            if state and not (state in (EQUAL, REPEATED) and self._states.get(team) == REDUCED):
                self._states[team] = state
        return set() if is_clear else {id(parameter) for parameter, _ in trained}
