"""Runs one case of a subject: a variant in every manner, a sweep of one axis, or random calls."""

from __future__ import annotations

import random
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from vendor_layers import mpu
from vendor_layers.comm import rendezvous
from vendor_layers.testing.kit import sweeps
from vendor_layers.testing.kit.arrays import drawing
from vendor_layers.testing.kit.call import INCOMING, Call
from vendor_layers.testing.kit.cases import HUGE, RANDOM, SWEEP
from vendor_layers.testing.kit.expectation import Expectation
from vendor_layers.testing.kit.manners import MANNERS
from vendor_layers.testing.kit.subject import Subject
from vendor_layers.testing.kit.sweeps import Plan
from vendor_layers.testing.kit.trial import Finding, NotApplicable, Trial, summary
from vendor_layers.testing.kit.views import DENSE, VIEWS

_THOROUGH_ROUNDS = 5


def examine(trial: Trial, subject: Subject) -> None:
    if subject.family is None or not (trial.variant == RANDOM or trial.variant.startswith(SWEEP)):
        _examine_variant(trial, subject)
    elif subject.counted and not trial.is_claimed(subject.name) and not trial.thorough:
        raise NotApplicable("only --thorough takes a portable form through every size")
    else:
        _examine_family(trial, subject)


def _mine(trial: Trial, subject: Subject, work: Sequence[Any]) -> Sequence[Any]:
    return work if subject.communicates else work[trial.rank :: trial.degree]


def _first_finding(
    trial: Trial, subject: Subject, make_calls: Callable[[], Iterable[Call]]
) -> Finding | None:
    if subject.communicates:  # to the end, as the other ranks do
        findings = [call.finding for call in make_calls()]
        return next(filter(None, findings), None)
    try:
        return next(filter(None, (call.finding for call in make_calls())), None)
    except Exception as error:  # a backend under test can raise anything
        traceback.print_exc()
        return Finding(str(trial.running), [summary(error)])


def _examine_variant(trial: Trial, subject: Subject) -> None:
    expected = Expectation(trial, subject, subject.sample(trial.variant, trial.drawing()))
    views = dict.fromkeys([*expected.arrays, INCOMING], "transposed")
    call = Call(expected, views if trial.variant == "strided" else None)
    trial.report(_first_finding(trial, subject, lambda: [call.run()]))
    sizes = [values.size for values in expected.arrays.values()]
    if subject.counted and all(sizes):
        trial.expect(subject.name)
    if trial.quick or trial.variant == HUGE or not (call.ran or trial.thorough):
        return
    for manner in _mine(trial, subject, MANNERS):
        if subject.communicates or not trial.problems:
            trial.report(_first_finding(trial, subject, partial(manner, expected)))


def _planned_call(trial: Trial, subject: Subject, plan: Plan) -> Call:
    assert subject.family is not None
    chance = random.Random(plan.seed)

    def choose(*options: Any) -> Any:
        # One draw whatever the options, so that a smaller call makes the same choices.
        return options[0 if plan.plain else int(chance.random() * len(options))]

    sample = subject.family.sample(drawing([plan.seed], trial.dtype), choose, **plan.sizes)
    expected = Expectation(trial, subject, sample)
    views = {}
    if choose(False, False, True):
        views = {name: choose(DENSE, *VIEWS) for name in [*expected.arrays, INCOMING]}
        views |= dict.fromkeys(subject.overwrites(**sample.arguments), DENSE)
    trained = [name for name in expected.trainable if choose(*[True] * 7, False)]
    return Call(expected, views, trained).run(only_if_taken=not trial.thorough)


def _examine_family(trial: Trial, subject: Subject) -> None:
    family, axis = subject.family, trial.variant.removeprefix(SWEEP)
    assert family is not None
    chance = random.Random(str(trial.next_seed()))
    plans: list[Plan] = []
    for _ in range(subject.rounds * (_THOROUGH_ROUNDS if trial.thorough else 1)):
        is_random = trial.variant == RANDOM
        plans += (
            sweeps.at_random(family, chance) if is_random else sweeps.along(family, axis, chance)
        )
    if trial.selection.device == "cpu" and trial.dtype != "float32" and not trial.thorough:
        # There the other dtypes mostly share float32's kernels. The largest sizes all stay.
        plans = [plan for n, plan in enumerate(plans) if n % 3 == 0 or n >= len(plans) - 3]
    taken: list[Plan] = []

    def finding_of(plan: Plan) -> Finding | None:
        def calls() -> Iterable[Call]:
            call = _planned_call(trial, subject, plan)
            taken.extend([plan] * call.ran)
            yield call

        return _first_finding(trial, subject, calls)

    failed: tuple[Plan, Finding] | None = None
    for drawn in _mine(trial, subject, plans):
        plain = sweeps.plainest(family, axis, drawn) if axis in family.axes else None
        for plan in filter(None, (drawn, plain)):
            if (finding := finding_of(plan)) and failed is None:
                failed = plan, finding
            if plan in taken[-1:]:
                break
        if failed and not subject.communicates:
            break
    for plan in taken:
        trial.note_sizes(plan.sizes)
    _report_smallest(trial, subject, failed, finding_of)


def _report_smallest(
    trial: Trial,
    subject: Subject,
    failed: tuple[Plan, Finding] | None,
    finding_of: Callable[[Plan], Finding | None],
) -> None:
    def first_of_all(mine: Any) -> Any:
        """Through the store, since the communicator is itself on trial."""
        if not subject.communicates:
            return mine
        group = mpu.get_tensor_model_parallel_group()
        return next(filter(None, rendezvous.exchange(group, "the kit's findings", mine)), None)

    start = first_of_all(failed and failed[0])
    if start is None:
        return
    finding = failed and failed[1]

    def fails(plan: Plan) -> bool:
        nonlocal finding
        found = finding_of(plan)
        if anywhere := bool(first_of_all(found is not None)):
            finding = found
        return anywhere

    sweeps.shrink(Plan(*start), fails)
    trial.report(finding)
