"""Runs a subject's case: a variant called in every way, a sweep of an axis, or random calls."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from vendor_layers import mpu
from vendor_layers.comm import mailboxes
from vendor_layers.testing.kit import sweeps
from vendor_layers.testing.kit.arrays import drawing
from vendor_layers.testing.kit.call import INCOMING, Call
from vendor_layers.testing.kit.call_variants import CALL_VARIANTS
from vendor_layers.testing.kit.case_run import CaseRun, Finding, NotApplicable
from vendor_layers.testing.kit.cases import HUGE, RANDOM, SWEEP
from vendor_layers.testing.kit.expectation import Expectation
from vendor_layers.testing.kit.subject import Subject
from vendor_layers.testing.kit.sweeps import SweepPlan
from vendor_layers.testing.kit.views import DENSE, VIEWS

_THOROUGH_ROUNDS = 5


def examine(case_run: CaseRun, subject: Subject) -> None:
    if subject.family is None or not (
        case_run.variant == RANDOM or case_run.variant.startswith(SWEEP)
    ):
        _examine_variant(case_run, subject)
    elif subject.counted and not case_run.is_claimed(subject.name) and not case_run.thorough:
        raise NotApplicable("only --thorough takes a portable form through every size")
    else:
        _examine_family(case_run, subject)


def _mine(case_run: CaseRun, subject: Subject, work: Sequence[Any]) -> Sequence[Any]:
    return work if subject.communicates else work[case_run.rank :: case_run.degree]


def _first_finding(
    case_run: CaseRun, subject: Subject, make_calls: Callable[[], Iterable[Call]]
) -> Finding | None:
    if subject.communicates:  # to the end, as the other ranks do
        findings = [call.finding for call in make_calls()]
        return next(filter(None, findings), None)
    try:
        return next(filter(None, (call.finding for call in make_calls())), None)
    except Exception as error:  # a backend under test can raise anything
        return Finding(str(case_run.running), [case_run.note_exception(error)])


def _examine_variant(case_run: CaseRun, subject: Subject) -> None:
    expected = Expectation(case_run, subject, subject.sample(case_run.variant, case_run.drawing()))
    views = dict.fromkeys([*expected.arrays, INCOMING], "transposed")
    call = Call(expected, views if case_run.variant == "strided" else None)
    case_run.report(_first_finding(case_run, subject, lambda: [call.run()]))
    sizes = [values.size for values in expected.arrays.values()]
    if subject.counted and all(sizes):
        case_run.expect(subject.name)
    if case_run.quick or case_run.variant == HUGE or not (call.ran or case_run.thorough):
        return
    for call_variant in _mine(case_run, subject, CALL_VARIANTS):
        if subject.communicates or not case_run.problems:
            case_run.report(_first_finding(case_run, subject, partial(call_variant, expected)))


def _planned_call(case_run: CaseRun, subject: Subject, plan: SweepPlan) -> Call:
    assert subject.family is not None
    chance = random.Random(plan.seed)

    def choose(*options: Any) -> Any:
        # One draw whatever the options, so that a smaller call makes the same choices.
        return options[0 if plan.plain else int(chance.random() * len(options))]

    sample = subject.family.sample(drawing([plan.seed], case_run.dtype), choose, **plan.sizes)
    expected = Expectation(case_run, subject, sample)
    views = {}
    if choose(False, False, True):
        views = {name: choose(DENSE, *VIEWS) for name in [*expected.arrays, INCOMING]}
        views |= dict.fromkeys(subject.overwrites(**sample.arguments), DENSE)
    trained = [name for name in expected.trainable if choose(*[True] * 7, False)]
    return Call(expected, views, trained).run(only_if_taken=not case_run.thorough)


def _examine_family(case_run: CaseRun, subject: Subject) -> None:
    family, axis = subject.family, case_run.variant.removeprefix(SWEEP)
    assert family is not None
    chance = random.Random(str(case_run.next_seed()))
    plans: list[SweepPlan] = []
    for _ in range(subject.rounds * (_THOROUGH_ROUNDS if case_run.thorough else 1)):
        is_random = case_run.variant == RANDOM
        plans += (
            sweeps.at_random(family, chance) if is_random else sweeps.along(family, axis, chance)
        )
    if (
        case_run.dispatcher.device == "cpu"
        and case_run.dtype != "float32"
        and not case_run.thorough
    ):
        # There the other dtypes mostly share float32's kernels. The largest sizes all stay.
        plans = [plan for n, plan in enumerate(plans) if n % 3 == 0 or n >= len(plans) - 3]
    taken: list[SweepPlan] = []

    def finding_of(plan: SweepPlan) -> Finding | None:
        def calls() -> Iterable[Call]:
            call = _planned_call(case_run, subject, plan)
            taken.extend([plan] * call.ran)
            yield call

        return _first_finding(case_run, subject, calls)

    failed: tuple[SweepPlan, Finding] | None = None
    for drawn in _mine(case_run, subject, plans):
        plain = sweeps.plainest(family, axis, drawn) if axis in family.axes else None
        for plan in filter(None, (drawn, plain)):
            if (finding := finding_of(plan)) and failed is None:
                failed = plan, finding
            if plan in taken[-1:]:
                break
        if failed and not subject.communicates:
            break
    for plan in taken:
        case_run.note_sizes(plan.sizes)
    _report_smallest(case_run, subject, failed, finding_of)


def _report_smallest(
    case_run: CaseRun,
    subject: Subject,
    failed: tuple[SweepPlan, Finding] | None,
    finding_of: Callable[[SweepPlan], Finding | None],
) -> None:
    def first_of_all(mine: Any) -> Any:
        """Through the store, since the communicator is itself under test."""
        if not subject.communicates:
            return mine
        group = mpu.get_tensor_model_parallel_group()
        return next(filter(None, mailboxes.exchange(group, "the kit's findings", mine)), None)

    start = first_of_all(failed and failed[0])
    if start is None:
        return
    finding = failed and failed[1]

    def fails(plan: SweepPlan) -> bool:
        nonlocal finding
        found = finding_of(plan)
        if anywhere := bool(first_of_all(found is not None)):
            finding = found
        return anywhere

    sweeps.shrink(SweepPlan(*start), fails)
    case_run.report(finding)
