"""One call of a subject: its tensors, forward and backward, and what was found wrong."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.tensors import Function, Saved, dtype_name
from vendor_layers.testing.kit import measure
from vendor_layers.testing.kit.arrays import as_tuple, to_array
from vendor_layers.testing.kit.case_run import Finding, wrong_kind
from vendor_layers.testing.kit.expectation import Expectation, Key
from vendor_layers.testing.kit.views import DENSE, Placed

INCOMING = "the incoming gradient"  # as a key of `views`
Outputs = tuple[Any, ...] | None


class _Feed(Function):
    """Hands gradients to backward as they are. `paddle.autograd.backward` would copy them."""

    def __init__(self, gradients: Sequence[Tensor]) -> None:
        self._gradients = gradients

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        return paddle.zeros([1], "float32"), ()

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor]:
        return self._gradients


class Call:
    """Mismatches go to `finding` and are not raised, so that the ranks stay in step.

    Args:
        views: How each argument lies in memory, if not densely.
        trained: The arguments that want a gradient; by default all that can.
        note: What else a reader needs in order to make this call.

    Attributes:
        ran: Whether the backend has taken the call, at least once.
    """

    def __init__(
        self,
        expected: Expectation,
        views: Mapping[str, str] | None = None,
        trained: Collection[str] | None = None,
        note: str = "",
    ) -> None:
        self.expected, self.case_run, self.subject = expected, expected.case_run, expected.subject
        self.views = views or {}
        self.trained = expected.trainable if trained is None else trained
        self.note = note
        self.ran = not self.subject.counted
        self.finding: Finding | None = None
        self.inputs = {
            name: Placed(values, expected.dtypes[name], self.views.get(name, DENSE))
            for name, values in expected.arrays.items()
        }
        for name in self.trained:
            self.inputs[name].tensor.stop_gradient = False

    def __str__(self) -> str:
        def show(name: str, value: Any) -> str:
            if name not in self.inputs:
                return f"{name}={value!r}"
            kind = f"{self.expected.dtypes[name]}{list(self.expected.arrays[name].shape)}"
            words = [kind, self.views.get(name), name in self.trained and "trained"]
            return f"{name}={' '.join(word for word in words if word)}"

        arguments = ", ".join(show(*item) for item in self.expected.sample.arguments.items())
        incoming = self.trained and (view := self.views.get(INCOMING)) and f"{INCOMING} {view}"
        parts = [f"{self.subject.name}({arguments})", incoming, self.note]
        return ", ".join(str(part) for part in parts if part)

    def complain(self, problem: str) -> None:
        if self.finding is None:
            self.finding = Finding(str(self), [])
        if self.finding.call == str(self):
            self.finding.problems.append(problem)

    def run(self, only_if_taken: bool = False) -> Call:
        """Forward with and without gradients, and backward."""
        self.case_run.running = self
        inferred = self.forward(recording=False)
        outputs = self.forward() if self.trained else None
        if self.ran or not only_if_taken:
            self.check_outputs(inferred, " without gradients" if self.trained else "")
            self.backward(outputs)
            self.check_outputs(outputs)  # only now, since backward must not change them
            self.check_gradients(outputs)
            self.check_inputs()
        return self

    def forward(self, recording: bool = True) -> Outputs:
        self.case_run.running = self
        tensors = {name: placed.tensor for name, placed in self.inputs.items()}
        before = self.case_run.dispatcher.calls.total()
        with paddle.set_grad_enabled(recording and self.subject.differentiable):
            outputs = self.subject.function(**{**self.expected.sample.arguments, **tensors})
        self.ran |= self.case_run.dispatcher.calls.total() > before
        return None if outputs is None else as_tuple(outputs)

    def backward(self, outputs: Outputs, places: Collection[int] | None = None) -> None:
        if outputs is None or not self.trained or len(outputs) != len(self.expected.outputs):
            return
        incoming = {
            place: Placed(grad, self.expected.dtype(place), self.views.get(INCOMING, DENSE))
            for place, grad in self.expected.incoming.items()
            if places is None or place in places
            if not wrong_kind(outputs[place], self.expected.dtype(place), grad.shape)
        }
        end = _Feed([grad.tensor for grad in incoming.values()])(*[outputs[n] for n in incoming])
        if not end.stop_gradient:
            end.backward()
        # Paddle itself adds into the gradient of an output from which another is computed.
        if self.ran and 0 in incoming and not incoming[0].is_intact():
            self.complain(f"backward has overwritten {INCOMING}")

    def check_outputs(self, outputs: Outputs, how: str = "") -> None:
        if outputs is None:
            return
        count = len(self.expected.outputs)
        if len(outputs) != count:
            self.complain(f"there are {len(outputs)} outputs, not {count}")
            return
        for place, output in enumerate(outputs):
            what = f"output {place}{how}" if count > 1 else f"output{how}"
            self.compare(what, output, place)
            if place in self.subject.replicated and isinstance(output, Tensor):
                self.case_run.require_replicated(what, output)

    def check_gradients(self, outputs: Outputs, passes: int = 1) -> None:
        for name in self.trained if outputs is not None else ():
            if name not in self.expected.gradients:
                continue
            grad = self.inputs[name].tensor.grad
            if grad is not None or self.expected.gradients[name].any():
                what = f"gradient of input {self.expected.floats.index(name)}"
                self.compare(what, grad, name, passes)

    def check_inputs(self) -> None:
        writable = self.subject.overwrites(**self.expected.sample.arguments)
        for name, placed in self.inputs.items():
            shape = self.expected.arrays[name].shape
            if wrong_kind(placed.tensor, placed.dtype, shape):
                found = f"{dtype_name(placed.tensor.dtype)}{list(placed.tensor.shape)}"
                self.complain(f"the argument {name} has become {found}")
            elif name not in writable and not placed.is_intact():
                self.complain(f"the argument {name} has been overwritten")

    def compare(self, what: str, actual: Any, key: Key, times: int = 1) -> None:
        expected, dtype = self.expected.value(key), self.expected.dtype(key)
        problem = wrong_kind(actual, dtype, expected.shape)
        if not problem and expected.size:
            values = to_array(actual)
            problem = self.judge(values if times == 1 else values / times, key)
        if problem:
            self.complain(f"the {what} {problem}")

    def judge(self, values: np.ndarray, key: Key) -> str | None:
        expected, dtype = self.expected.value(key), self.expected.dtype(key)
        error, problem = measure.mismatch(values, expected, self.expected.allowed(key), dtype)
        if problem:
            allowed = self.expected.allowed_if_ill_conditioned(key)
            error, problem = measure.mismatch(values, expected, allowed, dtype)
        self.case_run.note_error(error)
        return problem


class MagnitudeCall(Call):
    """For inputs so extreme that right kernels differ in the digits. None may lose the size."""

    def judge(self, values: np.ndarray, key: Key) -> str | None:
        wanted = np.abs(self.expected.value(key)).max()
        found = np.abs(values).max()
        if not np.isfinite(wanted) or not wanted or wanted / 4 <= found <= 4 * wanted:
            return None
        return f"reaches {found:.3g}, not about {wanted:.3g}, as if it had passed through float16"


class NonFiniteCall(Call):
    """Right kernels differ in how far a NaN spreads. None may lose it, or pass it between rows."""

    spreads_in_rows_only = False

    def judge(self, values: np.ndarray, key: Key) -> str | None:
        expected = self.expected.value(key)
        spoilt = ~np.isfinite(expected)
        if spoilt.any() and np.isfinite(values[spoilt]).all():
            return "is finite, so a NaN or an infinity has been swallowed"
        if not self.spreads_in_rows_only or isinstance(key, str) or expected.ndim == 0:
            return None
        exact = self.subject.allowance is not None
        unjudged = spoilt.any(-1, keepdims=True) & (not exact)
        return super().judge(np.where(unjudged, expected, values), key)
