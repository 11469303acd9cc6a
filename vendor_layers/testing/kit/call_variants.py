"""The ways of making one sample's call in which a kernel that cuts corners goes wrong.

Each way yields the calls that it has made and checked.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from vendor_layers.ops.declaration import Sample
from vendor_layers.testing.kit.arrays import stored
from vendor_layers.testing.kit.call import INCOMING, Call, MagnitudeCall, NonFiniteCall, Outputs
from vendor_layers.testing.kit.expectation import Expectation
from vendor_layers.testing.kit.subject import PerRank, changed, replaced
from vendor_layers.testing.kit.views import BROADCAST, VIEWS, has_views, overwrite

CallVariant = Callable[[Expectation], Iterator[Call]]
# Equal terms all round the same way, so the error of their sum grows faster than is allowed for.
_LONG_SUMS = ("positive", "large_weight", "bfloat16_matmul")
_HELD_RESULTS = 9  # more than a small ring of buffers has


def _redrawn(expected: Expectation) -> Expectation:
    """The same variant with other values."""
    case_run = expected.case_run
    return expected.but(expected.subject.sample(case_run.variant, case_run.drawing()))


def as_views(expected: Expectation) -> Iterator[Call]:
    if not has_views():
        return
    names = [*expected.arrays, *[INCOMING] * bool(expected.trainable)]
    for view in VIEWS:
        yield Call(expected, dict.fromkeys(names, view)).run()
    # One at a time too, since a kernel may look at the strides of only some arguments.
    for name in names if len(names) > 1 else ():
        view = expected.case_run.choose("transposed", "sliced", "stepped")
        yield Call(expected, {name: view}).run()


def as_broadcasts(expected: Expectation) -> Iterator[Call]:
    def repeated(values: np.ndarray, axis: int) -> np.ndarray:
        if values.size == 0 or values.ndim < max(1, -axis):
            return values
        return np.broadcast_to(values.take([0], axis), values.shape)

    if not has_views() or expected.sample.by_row:
        return
    if expected.case_run.variant in _LONG_SUMS:
        return
    if not all(np.isfinite(values).all() for values in expected.arrays.values()):
        return  # repeating a row would move junk to where it counts
    names = [name for name, values in expected.arrays.items() if values.dtype.kind in "fb"]
    for axis in (0, -2):
        sample = changed(expected.sample, names, partial(repeated, axis=axis))
        along = axis or -1  # and a gradient that is constant in each row, as that of a sum is
        broadcast = expected.but(sample, lambda _, grad, n=along: repeated(grad, n))
        yield Call(broadcast, dict.fromkeys([*names, INCOMING], BROADCAST)).run()


def with_some_gradients(expected: Expectation) -> Iterator[Call]:
    names = expected.trainable
    if not names:
        return
    subsets = [[], *([name] for name in names if len(names) > 1)]
    subsets += [[other for other in names if other != name] for name in names if len(names) > 2]
    for trained in subsets:
        yield Call(expected, trained=trained).run()
    for used in expected.incoming if len(expected.incoming) > 1 else ():
        only = expected.but(expected.sample, lambda n, grad, m=used: grad * (n == m))
        call = Call(only, note=f"with a gradient for output {used} alone")
        outputs = call.forward()
        call.backward(outputs, [used])
        call.check_gradients(outputs)
        yield call


def interleaved(expected: Expectation) -> Iterator[Call]:
    """Nothing is read until all is done, so a buffer or a saved value that calls share shows."""
    note = "among other calls of this shape, with every forward before any backward"
    first, second = Call(expected, note=note), Call(_redrawn(expected), note=note)
    if expected.subject.overwrites(**expected.sample.arguments):
        calls = [first, second]
    elif expected.trainable:
        calls = [first, second, first]  # whose gradients then add up
    else:
        calls = [first, *[second] * (_HELD_RESULTS - 1)]
    results = [call.forward() for call in calls]
    for call, outputs in zip(calls, results, strict=True):
        call.backward(outputs)
    for call, outputs in zip(calls[:2], results, strict=False):
        call.check_outputs(outputs)
        call.check_gradients(outputs, passes=calls.count(call))
        call.check_inputs()
        yield call


def _swapped(values: np.ndarray) -> np.ndarray:
    """Two inner values change places. The ends and the sum, which a cache may go by, stay."""
    flat = values.flatten()
    inner = flat[flat.size // 3 : flat.size - flat.size // 3]
    if inner.size and np.isfinite(flat).all():
        low, high = inner.argmin(), inner.argmax()
        inner[[low, high]] = inner[[high, low]]
    return flat.reshape(values.shape)


def _scribble(outputs: Outputs, expected: Expectation) -> None:
    for place, (output, wanted) in enumerate(zip(outputs or (), expected.outputs, strict=False)):
        if wanted.size and list(getattr(output, "shape", ())) == list(wanted.shape):
            overwrite(output, stored(np.ones(wanted.shape), expected.dtype(place)))


def after_changes_in_place(expected: Expectation) -> Iterator[Call]:
    """The same tensors at the same addresses, with new values, as after an optimizer's step."""
    if expected.subject.overwrites(**expected.sample.arguments):
        return
    call = Call(expected, note="again, after its first result was changed in place")
    _scribble(call.forward(recording=False), expected)
    call.check_inputs()
    yield call.run()
    other = _redrawn(expected)
    steps: list[tuple[list[str], Callable[[Sample], Sample]]] = [
        ([name], partial(changed, names=[name], change=_swapped)) for name in expected.floats
    ]
    if [x.shape for x in other.arrays.values()] == [x.shape for x in expected.arrays.values()]:
        steps.append((list(other.arrays), lambda _: other.sample))
    for names, change in steps:
        held = call.forward(recording=False)
        before, call.expected = call.expected, expected.but(change(call.expected.sample))
        call.note = f"again, after {' and '.join(names)} changed in place"
        for name, placed in call.inputs.items():
            placed.tensor.clear_gradient(False)
            if name in names:
                placed.write(call.expected.arrays[name])
        call.run()
        now, call.expected = call.expected, before
        call.check_outputs(held, " of the call before")
        call.expected = now
        yield call


def _spoilt(values: np.ndarray, junk: float, place: float) -> np.ndarray:
    flat = values.flatten()
    flat[int(place * (flat.size - 1)) :][:1] = junk
    return flat.reshape(values.shape)


def with_non_finite_values(expected: Expectation) -> Iterator[Call]:
    """A loss scaler finds an overflow only if every kernel on the way passes it on."""
    if expected.case_run.variant not in expected.subject.non_finite:
        return
    for junk, place in ((math.nan, 0.4), (math.nan, 1.0), (math.inf, 0.0)):
        spoil = partial(_spoilt, junk=junk, place=place)
        for name in expected.floats:
            value = expected.sample.arguments[name]
            if isinstance(value, PerRank):  # on the last rank alone
                terms = PerRank([*value[:-1], spoil(value[-1])])
                sample = replaced(expected.sample, **{name: terms})
            else:
                sample = changed(expected.sample, [name], spoil)
            # The slope at infinity is a limit, which a kernel may know and the reference does not.
            trained: list[str] | None = None if math.isnan(junk) else []
            sample = dataclasses.replace(sample, by_row=False)
            call = NonFiniteCall(expected.but(sample), None, trained, f"with {junk} in {name}")
            call.spreads_in_rows_only = math.isnan(junk)
            yield call.run()
        if expected.trainable:
            spoilt = expected.but(expected.sample, lambda _, grad, f=spoil: f(grad))
            yield NonFiniteCall(spoilt, note=f"with {junk} in {INCOMING}").run()


def beyond_float16(expected: Expectation) -> Iterator[Call]:
    """A chip without bfloat16 is tempted to compute it in float16, whose range is far smaller."""
    case_run, subject = expected.case_run, expected.subject
    if case_run.variant not in subject.non_finite or case_run.dtype == "float16":
        return
    for power in (20, -30):
        scaled = partial(np.multiply, 2.0**power)
        for name in expected.trainable:
            sample = changed(expected.sample, [name], scaled)
            yield MagnitudeCall(expected.but(sample), None, [], f"with {name} * 2^{power}").run()
        if expected.trainable:
            far = expected.but(expected.sample, lambda _, grad, f=scaled: f(grad))
            yield Call(far, note=f"with {INCOMING} * 2^{power}").run()


def with_zeros(expected: Expectation) -> Iterator[Call]:
    """Weights often start so, and are then no missing argument."""
    for name in expected.floats if expected.case_run.variant in expected.subject.non_finite else ():
        sample = changed(expected.sample, [name], np.zeros_like)
        yield Call(expected.but(sample), note=f"with {name} all zero").run()


CALL_VARIANTS: tuple[CallVariant, ...] = (
    as_views,
    with_some_gradients,
    as_broadcasts,
    after_changes_in_place,
    interleaved,
    with_non_finite_values,
    beyond_float16,
    with_zeros,
)
