"""Measures how far apart two records are, tensor by tensor, in the order of execution."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vendor_layers.diagnostics.alignment import contents
from vendor_layers.diagnostics.alignment.contents import (
    DATA,
    EVALUATION,
    GRADIENT,
    INPUT,
    OUTPUT,
    UPDATE,
    WEIGHT,
    RunRecord,
)
from vendor_layers.diagnostics.alignment.fingerprints import (
    Fingerprint,
    distance,
    gap,
    ratio,
    rms,
    share_positions,
)
from vendor_layers.diagnostics.alignment.tolerances import FOR_VECTORS, Tolerances, spacing

AGREES, DIFFERS, NOT_COMPARED = "agrees", "differs", "not compared"
PARTIAL_SUM = "each rank holds one term of a sum, and only the sum agrees"
_PADDING = "they differ, but the gradients agree, so the cause is taken to be the padded tokens"
_ADRIFT = "rounding to 16 bits has swallowed so much of one run's updates that the weights differ"
_MEAN_ROUNDING = 0.3  # of the spacing
_SAME_INTEGERS, _SAME_WEIGHTS = 3e-6, 1e-5
# A gradient this much smaller than its layer's others, or than the model's, may be only noise.
_BIAS_FLOOR, _MODEL_FLOOR = 0.1, 1e-3


@dataclass
class Measurement:
    """One tensor of one step.

    Attributes:
        name: The layer's or the parameter's. `number` counts the tensors of a layer's output.
        size: |a - b| / max(|a|, |b|), or None where that has no meaning.
        has_positions: False if only norms and sums were compared, which no permutation changes.
        factor: For a gradient that differs in nothing else: B's is this many times A's.
    """

    step: int
    kind: str
    name: str
    verdict: str
    size: float | None = None
    allowed: float | None = None
    reason: str = ""
    number: int = 0
    has_positions: bool = True
    factor: float | None = None


def match_parameters(a: RunRecord, b: RunRecord) -> list[tuple[str, str]]:
    """A tied weight may be one parameter on one side, and one for each stage on the other."""
    known = {alias: name for name, facts in b.parameters.items() for alias in facts.names}
    pairs = (
        (name, known[alias])
        for name, facts in a.parameters.items()
        for alias in facts.names
        if alias in known
    )
    return list(dict.fromkeys(pairs))


def match_layers(a: RunRecord, b: RunRecord) -> dict[str, str]:
    """By name. A pipeline's loss has none, so it is matched by its class, if that is unique."""
    pairs = {name: name for name in a.layers if name in b.layers}
    left = [{n: x.kind for n, x in side.layers.items() if n not in pairs} for side in (a, b)]
    counts = [Counter(kinds.values()) for kinds in left]
    theirs = {kind: name for name, kind in left[1].items()}
    for name, kind in left[0].items():
        nameless = f"({kind.rpartition('.')[2]})"
        if counts[0][kind] == counts[1][kind] == 1 and nameless in (name, theirs[kind]):
            pairs[name] = theirs[kind]
    return pairs


def _not_finite(x: Fingerprint, y: Fingerprint, allows_infinity: bool) -> str:
    """Why they differ for that reason, if they do. Masks and logits may hold infinities."""
    if x.nans or y.nans:
        return f"{x.nans} of A's values and {y.nans} of B's are NaN"
    is_alike = x.infinities * y.count == y.infinities * x.count
    if (x.infinities or y.infinities) and not (allows_infinity and is_alike):
        return f"{x.infinities} of A's values and {y.infinities} of B's are infinite"
    return ""


class Measurer:
    """It measures the steps that both records have.

    Attributes:
        layers: B's name for each of A's layers.
        differing_inputs: By step, phase and layer. They only help to place a difference.
        differing_data: How the data differ, by step and phase.
    """

    def __init__(self, a: RunRecord, b: RunRecord, tolerances: Tolerances) -> None:
        self._a, self._b, self._base = a, b, tolerances
        self._allowed = tolerances
        self.layers = match_layers(a, b)
        # A record without stages has seen everything in its true order.
        self._is_bs_order = b.mesh.get("pipeline", 1) < a.mesh.get("pipeline", 1)
        self._parameters = sorted(match_parameters(a, b), key=self._parameter_order)
        self._reordered: set[str] = set()
        self._noise: set[str] = set()
        self._drift: defaultdict[str, float] = defaultdict(float)
        self._moved: defaultdict[str, float] = defaultdict(float)
        self._swallowed: dict[str, float] = {}
        self._padding_differs = False
        self.measurements: list[Measurement] = []
        self.differing_inputs: dict[tuple[int, str, str], Measurement] = {}
        self.differing_data: dict[tuple[int, str], str] = {}
        for index, (x, y) in enumerate(zip(a.steps, b.steps, strict=False)):
            self._number, self._x, self._y = a.first_step + index, x, y
            self._measure_step()

    def _parameter_order(self, pair: tuple[str, str]) -> list[int]:
        return (self._a, self._b)[self._is_bs_order].parameters[pair[self._is_bs_order]].order

    def _layer_order(self, name: str) -> list[int]:
        if self._is_bs_order:
            return self._b.layers[self.layers[name]].order
        return self._a.layers[name].order

    def _result(
        self, kind: str, name: str, size: float, allowed: float, reason: str = ""
    ) -> Measurement:
        if self._swallowed and allowed >= 1 and math.isfinite(size):  # anything would pass
            return self._skipped(kind, name, _ADRIFT)
        verdict = AGREES if size <= allowed else DIFFERS
        shown = size if math.isfinite(size) else None
        return Measurement(self._number, kind, name, verdict, shown, allowed, reason)

    def _skipped(self, kind: str, name: str, reason: str) -> Measurement:
        return Measurement(self._number, kind, name, NOT_COMPARED, reason=reason)

    def _measure_step(self) -> None:
        self.measurements += self._weights()
        if self._drift:
            # What is swallowed lies along the gradient, so its effect adds up over the whole model.
            swallowed = math.hypot(*self._swallowed.values())
            self._allowed = self._base.after(max(self._drift.values()) + swallowed)
        outputs = [*self._outputs(EVALUATION), *self._outputs("")]
        gradients = self._gradients()
        self._excuse_padding(outputs, gradients)
        self.measurements += [*outputs, *gradients, *self._updates()]

    # Outputs

    def _was_cut_short(self) -> bool:
        """Whether a run failed during this step."""
        return any(
            step.ending == contents.OPEN and run.ending != contents.FINISHED
            for run, step in ((self._a, self._x), (self._b, self._y))
        )

    def _outputs(self, phase: str) -> Iterator[Measurement]:
        kind = phase + OUTPUT
        ours, theirs = self._x.of(kind), self._y.of(kind)
        shared = sorted((n for n in ours if self.layers.get(n) in theirs), key=self._layer_order)
        if why := self._data_difference(phase):
            self.differing_data[self._number, phase] = why
        trains = any(step.of(OUTPUT) for step in self._a.steps)
        for name in shared:
            if why and phase and trains:
                yield self._skipped(kind, name, "the runs evaluate different data")
                continue
            other = self.layers[name]
            inputs = self._x.of(phase + INPUT).get(name), self._y.of(phase + INPUT).get(other)
            floor = 0.0
            if inputs[0] and inputs[1] and not inputs[0][0].is_integer:
                first = self._activation(phase + INPUT, name, inputs[0][0], inputs[1][0])
                if first.verdict == DIFFERS:
                    self.differing_inputs[self._number, phase, name] = first
                floor = ratio(inputs[0][0].norm, math.sqrt(inputs[0][0].count))
            xs, ys = ours[name], theirs[other]
            is_alike = len(xs) == len(ys)
            is_alike &= self._a.layers[name].kind == self._b.layers[other].kind
            for number in range(max(len(xs), len(ys))):
                if number and not is_alike:
                    found = self._skipped(kind, name, "the layers return different things")
                else:
                    found = self._activation(kind, name, xs[number], ys[number], floor)
                yield replace(found, number=number)
        matched = {*shared, *map(self.layers.get, shared)}
        for side, own in (("A", ours), ("B", theirs)):
            for name in (name for name in own if name not in matched):
                yield self._skipped(kind, name, f"only {side} calls the layer")

    def _data_difference(self, phase: str) -> str:
        theirs = self._y.of(phase + DATA)
        for model, xs in () if self._was_cut_short() else self._x.of(phase + DATA).items():
            for number, (x, y) in enumerate(zip(xs, theirs.get(model, ()), strict=False)):
                # Further arguments, such as masks, may rightly take other forms.
                if x.part != y.part or x.is_integer != y.is_integer or not (x.count and y.count):
                    continue
                if number and x.count != y.count:
                    continue
                subject = "The model" if model == "(model)" else model
                what = f"tensor {number + 1} of its input" if number else "its input"
                allowed = _SAME_INTEGERS if x.is_integer else self._allowed.outputs
                share = x.count / y.count
                if distance(x, y.scaled(share, share)) > allowed:
                    if x.count != y.count:
                        return f"{subject} gets {x.count} values in A, and {y.count} in B"
                    return f"{subject} gets other values in {what}"
        return ""

    def _activation(
        self, kind: str, name: str, x: Fingerprint, y: Fingerprint, scalar_floor: float = 0.0
    ) -> Measurement:
        allowed = self._allowed.outputs
        if why := _not_finite(x, y, allows_infinity=not (x.is_scalar or y.is_scalar)):
            return self._result(kind, name, math.inf, allowed, why)
        if not (x.count and y.count):
            return self._skipped(kind, name, "the tensor is empty")
        if x.is_scalar and y.is_scalar:
            return self._scalar(kind, name, x, y, scalar_floor)
        if f"{name}.weight" in self._reordered:
            x = x.without_positions()
        # A tensor that does not depend on the batch, such as a rotary table, comes once per call.
        share = x.count / y.count
        size = distance(x, y.scaled(share, share), row_bias=self._allowed.row_bias)
        found = self._result(kind, name, size, allowed)
        is_paired = x.paired_with == y.paired_with != ""
        found.has_positions = share_positions(x, y) and (x.width > 1 or is_paired)
        if x.count == y.count or found.verdict != DIFFERS:
            return found
        for side, many, one in (("A", x, y), ("B", y, x)):
            has_rows = one.width > 1 and one.count > one.width * one.calls
            if many.count == one.count * many.terms and share_positions(x, y) and has_rows:
                size = ratio(gap(x.projections, y.projections), max(one.norm, rms(one.projections)))
                if size <= allowed:
                    return self._skipped(kind, name, PARTIAL_SUM)
                found.reason = f"{side}'s tensor ranks each hold other values, and not one tensor"
                return found
        return self._skipped(kind, name, "the runs have different numbers of values")

    def _scalar(
        self, kind: str, name: str, x: Fingerprint, y: Fingerprint, floor: float
    ) -> Measurement:
        """A loss may be the sum over the micro-batches, or their mean."""
        share = x.count / y.count
        size = min(distance(x, y, floor), distance(x, y.scaled(share, share), floor))
        means = f"its mean is {x.total / x.count:.6g} in A, and {y.total / y.count:.6g} in B"
        found = self._result(kind, name, size, self._allowed.outputs)
        contexts = {run.mesh.get("context", 1) for run in (self._a, self._b)}
        if found.verdict != DIFFERS:
            return found
        if (x.calls, x.terms) == (y.calls, y.terms) and len(contexts) == 1:
            return replace(found, reason=means)
        return self._skipped(kind, name, f"it is one number for each part of the batch; {means}")

    def _excuse_padding(self, outputs: list[Measurement], gradients: list[Measurement]) -> None:
        """Kernels rightly disagree on tokens that nothing attends to and the loss leaves out."""
        differing = [found for found in outputs if found.verdict == DIFFERS]
        if any(found.reason for found in differing):  # a NaN, or a loss
            return
        if gradients:
            limit = self._allowed.outputs
            are_close = all(g.verdict == AGREES and (g.size or 0) <= limit for g in gradients)
            has_padding = self._x.has_padding and self._y.has_padding
            in_training = any(found.kind == OUTPUT for found in differing)
            if not (has_padding and are_close):
                return
            self._padding_differs |= in_training
        for found in differing if self._padding_differs else ():
            found.verdict, found.reason = NOT_COMPARED, _PADDING

    # Parameters

    def _pairs(self, kind: str) -> Iterator[tuple[str, Fingerprint | None, Fingerprint | None]]:
        for name, other in self._parameters:
            x, y = (s.of(kind).get(n, [None])[0] for s, n in ((self._x, name), (self._y, other)))
            if x and name in self._reordered:
                x = x.without_positions()
            if x or y:
                yield name, x, y

    def _of_parameter(
        self, kind: str, name: str, x: Fingerprint | None, y: Fingerprint | None, allowed: float
    ) -> Measurement | None:
        """What can be said without looking at the sums."""
        if x is None or y is None:
            side, run, step = ("A", self._a, self._x) if x is None else ("B", self._b, self._y)
            present = x or y
            assert present is not None
            if why := _not_finite(x or Fingerprint(""), y or Fingerprint(""), False):
                return self._result(kind, name, math.inf, allowed, why)
            # Other notes, such as that on a long evaluation, excuse no missing gradient.
            is_unread = any(word in note for note in run.notes for word in contents.OF_PARAMETERS)
            has_stepped = step.of(kind) or step.ending == contents.UPDATED
            if kind == WEIGHT or is_unread or not has_stepped:
                return self._skipped(kind, name, f"{side} has not recorded it")
            return self._result(kind, name, float(present.norm > 0), allowed, f"{side} has none")
        if why := _not_finite(x, y, allows_infinity=kind == WEIGHT):
            return self._result(kind, name, math.inf, allowed, why)
        if not x.count == y.count == math.prod(self._a.parameters[name].shape):
            return self._skipped(kind, name, "only some of its shards were recorded")
        return None

    def _copies(
        self, kind: str, name: str, x: Fingerprint, y: Fingerprint, allowed: float, floor: float = 0
    ) -> Measurement | None:
        for side, own in (("A", x), ("B", y)):
            if (size := own.spread * min(1.0, ratio(own.norm, floor) if floor else 1)) > allowed:
                ranks = " and ".join(map(str, own.spread_ranks))
                why = f"in {side}, ranks {ranks} hold different values, where they should be copies"
                return self._result(kind, name, size, allowed, why)
        return None

    def _weights(self) -> Iterator[Measurement]:
        pairs = list(self._pairs(WEIGHT))
        dtypes = [found.dtype for _, *both in pairs for found in both if found]
        allowed = max(spacing("float32", *dtypes), _SAME_WEIGHTS)
        if is_late := max(self._a.first_step, self._b.first_step) > 1:
            allowed = max(allowed, self._base.gradients)
        for name, x, y in pairs:
            found = self._of_parameter(WEIGHT, name, x, y, allowed)
            if found is None and x and y:
                found = self._copies(WEIGHT, name, x, y, allowed) or self._weight(
                    name, x, y, allowed
                )
                if is_late and found.verdict == AGREES and len(self._a.parameters[name].shape) > 1:
                    self._drift[name] += found.size or 0
            assert found is not None
            yield found

    def _weight(self, name: str, x: Fingerprint, y: Fingerprint, allowed: float) -> Measurement:
        found = self._result(WEIGHT, name, distance(x, y), allowed)
        found.has_positions = share_positions(x, y)
        other = dict(self._parameters)[name] if found.verdict == DIFFERS else None
        if other and (self._a.parameters[name].is_split or self._b.parameters[other].is_split):
            # A fused layer whose parts were never declared has the same values in another order.
            size = ratio(max(abs(x.total - y.total), abs(x.norm - y.norm)), max(x.norm, y.norm))
            if size <= allowed:
                self._reordered.add(name)
                return replace(found, verdict=AGREES, size=size, has_positions=False)
        return found

    def _leeway(self, name: str) -> float:
        return 1.0 if len(self._a.parameters[name].shape) > 1 else FOR_VECTORS

    def _floors(self) -> dict[str, float]:
        """Softmax ignores a bias of the keys, for one, so its gradient is pure rounding noise."""
        sizes = {n: ratio(x.norm, math.sqrt(x.count)) for n, x, _ in self._pairs(GRADIENT) if x}
        largest: defaultdict[str, float] = defaultdict(float)
        for name, size in sizes.items():
            layer = self._a.parameters[name].layer
            largest[layer] = max(largest[layer], size)
        least = _MODEL_FLOOR * statistics.median(sizes.values() or [0.0])
        floors = {}
        for name in sizes:
            facts = self._a.parameters[name]
            own = _BIAS_FLOOR * largest[facts.layer] * (len(facts.shape) == 1)
            floors[name] = max(least, own) * math.sqrt(math.prod(facts.shape))
        return floors

    def _gradients(self) -> list[Measurement]:
        """In the order of backward."""
        floors, results = self._floors(), []
        self._noise = set()
        skips = [step.ending == contents.SKIPPED for step in (self._x, self._y)]
        for name, x, y in reversed(list(self._pairs(GRADIENT))):
            allowed = self._allowed.gradients * self._leeway(name)
            found = self._of_parameter(GRADIENT, name, x, y, allowed)
            if found is None and x and y:
                floor = floors[name]
                found = self._copies(GRADIENT, name, x, y, self._base.gradients, floor)
                if found is None:
                    found = self._result(GRADIENT, name, distance(x, y, floor), allowed)
                    found.has_positions = share_positions(x, y)
                    is_noise = max(x.norm, y.norm) <= self._base.gradients * floor
                    self._noise.update([name] * (is_noise and max(x.norm, y.norm) > 0))
                    found.factor = None if is_noise else _factor(x, y, allowed)
            assert found is not None
            results.append(found)
        if all(skips):
            results.append(self._skipped(UPDATE, "(model)", "both runs skipped the step"))
        elif any(skips) and contents.OPEN not in (self._x.ending, self._y.ending):
            why = f"{'AB'[skips[1]]} skipped the step, since a gradient was not finite"
            results.append(self._result(UPDATE, "(model)", math.inf, self._allowed.updates, why))
        return results

    def _updates(self) -> Iterator[Measurement]:
        for name, x, y in reversed(list(self._pairs(UPDATE))):
            found = self._of_parameter(UPDATE, name, x, y, self._allowed.updates)
            if found is None and name in self._noise:
                found = self._skipped(UPDATE, name, "its gradient is only rounding noise")
            elif found is None and x and y:
                found = self._update(name, x, y)
            assert found is not None
            yield found

    def _update(self, name: str, x: Fingerprint, y: Fingerprint) -> Measurement:
        """An update is known only as exactly as the weight that it was added to."""
        allowed, unit = self._allowed, spacing(x.dtype, y.dtype)
        weight = math.sqrt(max(x.weight_squares, y.weight_squares))
        is_matrix, is_placed = len(self._a.parameters[name].shape) > 1, share_positions(x, y)
        apart = gap(x.projections, y.projections) if is_placed else abs(x.norm - y.norm)
        plain = ratio(max(0.0, apart - unit * weight), max(x.norm, y.norm))
        results = [self._result(UPDATE, name, plain, allowed.plain_updates)]
        if is_placed and x.paired_with and y.paired_with:
            rounding = unit * math.sqrt(max(x.paired_weight_squares, y.paired_weight_squares))
            norm = math.sqrt(max(x.paired_squares, y.paired_squares))
            size = ratio(max(0.0, gap(x.paired, y.paired) - rounding), norm)
            # Much of a fused bias may have only noise for a gradient.
            results = [
                self._result(UPDATE, name, size, allowed.updates * self._leeway(name)),
                *results * is_matrix,
            ]
        found = next((found for found in results if found.verdict == DIFFERS), results[0])
        if found.verdict != DIFFERS:
            self._drift[name] += ratio(apart, weight) if is_matrix and weight else 0.0
            self._note_rounding(name, x, y, weight)
        return replace(found, has_positions=is_placed)

    def _note_rounding(self, name: str, x: Fingerprint, y: Fingerprint, weight: float) -> None:
        """A run that computes with 16-bit copies of its weights does not see a small update."""
        units = {spacing("float32", *run.dtypes) for run in (self._a, self._b)}
        if len(units) > 1 or spacing(x.dtype) != spacing(y.dtype):
            self._moved[name] += max(x.norm, y.norm)
            visibility = ratio(self._moved[name], _MEAN_ROUNDING * max(units) * weight)
            self._swallowed[name] = self._moved[name] / (1 + visibility * visibility)


def _factor(x: Fingerprint, y: Fingerprint, allowed: float) -> float | None:
    """If `y` is a multiple of `x`."""
    if not (x.norm and y.norm and share_positions(x, y)):
        return None
    factor = y.norm / x.norm
    return factor if distance(x.scaled(factor), y) <= allowed else None
