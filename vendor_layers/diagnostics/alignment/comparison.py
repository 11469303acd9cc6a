"""`compare()`: whether two records agree, and if not, what to look at first."""

from __future__ import annotations

import math
import os
import statistics
from pathlib import Path

from vendor_layers.diagnostics.alignment import contents, folder
from vendor_layers.diagnostics.alignment.contents import (
    EVALUATION,
    GRADIENT,
    OUTPUT,
    UPDATE,
    WEIGHT,
    ParameterFacts,
    RunRecord,
)
from vendor_layers.diagnostics.alignment.measuring import (
    AGREES,
    DIFFERS,
    NOT_COMPARED,
    PARTIAL_SUM,
    Measurement,
    Measurer,
    match_parameters,
)
from vendor_layers.diagnostics.alignment.result import FirstDifference, RunComparison, some_of
from vendor_layers.diagnostics.alignment.tolerances import tolerances_for
from vendor_layers.errors import UsageError

_DROPOUT = (
    "It draws dropout masks, which are equal only with one seed, mesh and device. Set the dropout "
    "to 0 in both runs."
)
_PADDING = (
    "The batch seems to have padding, whose outputs may rightly differ. If this is no fault, "
    "record a batch that has none."
)


def compare(
    a: str | os.PathLike[str], b: str | os.PathLike[str], tolerance_factor: float = 1.0
) -> RunComparison:
    """Compare two records that `record` or `vendor-layers run --record` has written.

    It does not need Paddle. It raises `RecordError` if either cannot be read.

    Args:
        tolerance_factor: Multiplies the tolerances, which come from the runs' dtypes.

    Returns:
        A result that is true if the records agree. Print it for the report.
    """
    for path in (a, b):
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise UsageError(f"compare takes the paths of two records, not {path!r}.")
    runs = x, y = folder.read(Path(a).expanduser()), folder.read(Path(b).expanduser())
    tolerances = tolerances_for({*x.dtypes, *y.dtypes}, tolerance_factor)
    first = _different_models(x, y) if x.steps and y.steps else None
    measurements: list[Measurement] = []
    if first is None:
        measurer = Measurer(x, y, tolerances)
        measurements = measurer.measurements
        first = _Diagnosis(x, y, measurer).first() or _incomplete(x, y, measurer)
    return RunComparison((os.fspath(a), os.fspath(b)), runs, tolerances, measurements, first)


def _have_one_shape(x: ParameterFacts, y: ParameterFacts) -> bool:
    if x.has_shape and y.has_shape:
        return x.shape == y.shape
    return math.prod(x.shape) == math.prod(y.shape)


def _different_models(a: RunRecord, b: RunRecord) -> FirstDifference | None:
    pairs, facts = match_parameters(a, b), []
    for side, run, matched in (("A", a, dict(pairs)), ("B", b, {y for _, y in pairs})):
        if lonely := [name for name in run.parameters if name not in matched]:
            facts.append(f"Only {side} has {some_of(lonely)}.")
    unlike = [(x, y) for x, y in pairs if not _have_one_shape(a.parameters[x], b.parameters[y])]
    for x, y in unlike[:1]:
        shapes = a.parameters[x].shape, b.parameters[y].shape
        others = f", and {len(unlike) - 1} more shapes differ" * (len(unlike) > 1)
        facts.append(f"{x} has shape {shapes[0]} in A and {shapes[1]} in B{others}.")
        if max(a.ranks, b.ranks) > 1:
            facts.append(
                "If the script splits it by hand, declare that with "
                "mpu.set_tensor_model_parallel_attributes."
            )
    if not facts:
        return None
    return FirstDifference("models", "The records are of different models.", facts)


def _incomplete(a: RunRecord, b: RunRecord, measurer: Measurer) -> FirstDifference | None:
    """What keeps two records from agreeing although nothing in them differs."""
    for side, run in (("A", a), ("B", b)):
        if run.ending != contents.FINISHED:
            done = sum(step.ending != contents.OPEN for step in run.steps)
            headline = f"{side} is incomplete: after {done} step(s), {run.ending}."
            return FirstDifference("incomplete", headline, ["Nothing that both hold differs."])
    agreeing = {x.kind for x in measurer.measurements if x.verdict == AGREES} - {WEIGHT}
    if GRADIENT not in agreeing:  # or they would show that the data are alike after all
        trains = any(step.of(OUTPUT) for step in a.steps)
        for (step, phase), how in measurer.differing_data.items():
            if not (phase and trains):
                return _different_data(step, how)
    if agreeing:
        return None
    empty = [side for side, run in (("A", a), ("B", b)) if not run.steps]
    facts = [
        f"{side} holds no step: its script called no layer in dynamic mode, or ended too early."
        for side in empty
    ]
    return FirstDifference("nothing", "Nothing could be compared.", facts)


def _different_data(step: int, how: str) -> FirstDifference:
    remedy = (
        "Give both runs the same global batch in each step, with the same padding. It may be in "
        "any order, and split in any way over ranks and micro-batches."
    )
    headline = f"The runs were given different data in step {step}."
    return FirstDifference("data", headline, [f"{how}.", remedy], step)


class _Diagnosis:
    def __init__(self, a: RunRecord, b: RunRecord, measurer: Measurer) -> None:
        self._a, self._b, self._measurer = a, b, measurer

    def first(self) -> FirstDifference | None:
        everything = self._measurer.measurements
        index = next((i for i, x in enumerate(everything) if x.verdict == DIFFERS), None)
        if index is None:
            return None
        found = everything[index]
        if found.kind == WEIGHT:
            return self._of_weights(found)
        phase = EVALUATION * found.kind.startswith(EVALUATION)
        how = self._measurer.differing_data.get((found.step, phase))
        if how and found.size is not None:
            return _different_data(found.step, how)
        if found.kind == GRADIENT:
            return self._of_gradients([x for x in everything if x.step == found.step])
        if found.kind == UPDATE:
            return self._of_update(found)
        return self._of_output(found, phase, everything[:index])

    def _at(self, cause: str, layer: str, found: Measurement, facts: list[str]) -> FirstDifference:
        names = layer, self._measurer.layers.get(layer, layer)
        ran = []
        for run, name in zip((self._a, self._b), names, strict=True):
            own = run.layers.get(name)
            kernels = ", ".join(own.ran) if own and own.ran else "Paddle's operators"
            ran.append(
                f"{own.kind} on {run.device}: {kernels}"
                if own
                else f"no call of its own, on {run.device}"
            )
        headline = f"The records differ, first in step {found.step}, at {layer}."
        parameter = found.name if found.kind in contents.OF_PARAMETERS else None
        return FirstDifference(
            cause, headline, facts, found.step, layer, parameter, found.size, found.allowed, ran
        )

    def _layer_of(self, found: Measurement) -> str:
        facts = self._a.parameters.get(found.name)
        return facts.layer if facts else found.name

    def _of_weights(self, found: Measurement) -> FirstDifference:
        weights = [x for x in self._measurer.measurements if x.kind == WEIGHT]
        count = sum(x.verdict == DIFFERS for x in weights)
        facts = [
            _sentence(found.name, found),
            f"Of {len(weights)} parameters, {count} differ. Have both runs load one checkpoint: a "
            "seed gives the same weights only on one device, and with most layers on one mesh.",
        ]
        first = self._at("weights", self._layer_of(found), found, facts)
        first.headline, first.ran = "The runs start from different weights.", None
        return first

    def _of_output(
        self, found: Measurement, phase: str, before: list[Measurement]
    ) -> FirstDifference:
        layer, inputs = found.name, self._measurer.differing_inputs
        ordinal = f" {found.number + 1}" * bool(found.number)
        facts = [_sentence(f"Its {found.kind}{ordinal}", found)]
        if (found.step, phase, layer) in inputs:
            chain = [layer]  # those that only passed the difference on
            while (layer := self._caller(chain[-1])) not in chain:
                if (found.step, phase, layer) not in inputs:
                    break
                chain.append(layer)
            found = inputs[found.step, phase, (callee := chain[-1])]
            if layer:
                facts = [_sentence(f"The input that its own code gives to {callee}", found)]
            else:
                layer, facts = callee, [_sentence("Its input, which no layer made,", found)]
        earlier = [x for x in before if (x.step, x.kind) == (found.step, phase + OUTPUT)]
        while earlier and earlier[-1].reason == PARTIAL_SUM:
            layer, facts = (
                earlier.pop().name,
                ["On each tensor rank its output is one term of a sum, which is never taken."],
            )
            facts.append(_sentence(f"Then the {found.kind} of {found.name}", found))
        unseen: list[str] = []
        while earlier and earlier[-1].verdict == NOT_COMPARED:
            unseen.insert(0, earlier.pop().name)
        if unseen:
            facts.append(f"The cause may lie just before, in {some_of(unseen)}: see below.")
        sides = (self._a, layer), (self._b, self._measurer.layers.get(layer, layer))
        if any(contents.DROPOUT in run.layers[n].ran for run, n in sides if n in run.layers):
            facts.append(_DROPOUT)
        elif found.size is not None and self._a.steps[found.step - self._a.first_step].has_padding:
            facts.append(_PADDING)
        return self._at(OUTPUT, layer, found, facts)

    def _caller(self, layer: str) -> str:
        """On a stage, a layer has none that its counterpart may have."""
        own, other = (
            self._a.layers.get(layer),
            self._b.layers.get(self._measurer.layers.get(layer, "")),
        )
        return (own.caller if own else "") or (other.caller if other else "")

    def _of_gradients(self, step: list[Measurement]) -> FirstDifference:
        """One wrong gradient changes the global norm, and so clipping scales all the others."""
        gradients = [x for x in step if x.kind == GRADIENT]
        differing = [x for x in gradients if x.verdict == DIFFERS]
        factors = [x.factor for x in gradients if x.factor]
        common = statistics.median_low(factors) if factors else 1.0

        def is_only_scaled(x: Measurement) -> bool:
            return bool(x.factor) and math.isclose(
                x.factor or 0, common, rel_tol=min(x.allowed or 0, 0.5)
            )

        is_common = sum(map(is_only_scaled, gradients)) > 1
        is_common &= not any(
            x.factor and x.verdict == AGREES and not is_only_scaled(x) for x in gradients
        )
        own = [x for x in differing if not (is_common and is_only_scaled(x))]
        found = (own or differing)[0]
        facts = [_sentence(f"The gradient of {found.name}", found)]
        if not own:
            facts.append(
                f"Every gradient in B is {common:.4g} times that in A. Look at how the loss is "
                "scaled, how micro-batches and ranks are averaged, and at clipping."
            )
        elif found.factor:
            facts.append(f"In B it is {found.factor:.4g} times that in A.")
        if any(x.kind == OUTPUT and x.verdict == AGREES for x in step):
            facts.append(
                "The outputs agree, so look at the loss, at backward and at the reductions."
            )
        return self._at(GRADIENT, self._layer_of(found), found, facts)

    def _of_update(self, found: Measurement) -> FirstDifference:
        if found.name not in self._a.parameters:
            return self._at(UPDATE, found.name, found, [f"{found.reason}."])
        step = [x for x in self._measurer.measurements if x.step == found.step]
        updates = [x for x in step if x.kind == UPDATE]
        count = sum(x.verdict == DIFFERS for x in updates)
        facts = [_sentence(f"The update of {found.name}", found)]
        if {x.verdict for x in step if x.kind == GRADIENT} == {AGREES}:
            facts.append(
                f"The gradients agree, and {count} of {len(updates)} updates differ. Look at the "
                "optimizer: its settings, its learning rate, and any state that it has loaded."
            )
        return self._at(UPDATE, self._layer_of(found), found, facts)


def _sentence(subject: str, found: Measurement) -> str:
    by = "" if found.size is None else f" by {found.size:.2g} (allowed: {found.allowed:.2g})"
    return f"{subject} differs{by}{f': {found.reason}' * bool(found.reason)}."
