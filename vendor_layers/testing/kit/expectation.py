"""What a sample must give, and how closely."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from vendor_layers.ops.declaration import Sample
from vendor_layers.testing.kit import measure
from vendor_layers.testing.kit.arrays import (
    as_tuple,
    at_least_float32,
    drawing,
    is_floating,
    rounded,
)
from vendor_layers.testing.kit.case_run import CaseRun
from vendor_layers.testing.kit.subject import Subject, arrays_of, changed

Key = int | str  # an output's place, or the name of the argument whose gradient it is
Reshape = Callable[..., np.ndarray]
_NUDGES = 4
_STEPS_IN_A_TOLERANCE = 3


class Expectation:
    """The reference runs when it is first needed, which is never if the backend declines.

    Args:
        reshape_gradient: From an output's place and a random gradient, the one that it gets.
    """

    def __init__(
        self,
        case_run: CaseRun,
        subject: Subject,
        sample: Sample,
        reshape_gradient: Reshape | None = None,
    ) -> None:
        self.case_run, self.subject = case_run, subject
        self._reshape_gradient = reshape_gradient or (lambda place, grad: grad)
        self.dtypes: dict[str, str] = {}
        for name, values in arrays_of(sample, case_run.rank).items():
            floating = at_least_float32(case_run.dtype) if name in sample.wide else case_run.dtype
            floating = "bfloat16" if name in sample.bfloat16 else floating
            self.dtypes[name] = floating if is_floating(values) else values.dtype.name
        self.floats = [name for name, dtype in self.dtypes.items() if "float" in dtype]
        for name in self.floats:
            sample = changed(sample, [name], partial(rounded, dtype=self.dtypes[name]))
        self.sample = sample
        self.arrays = arrays_of(sample, case_run.rank)
        trainable = (
            self.floats
            if subject.differentiable and not case_run.dispatcher.training_refusal
            else []
        )
        self.trainable = [name for name in trainable if name not in sample.constant]
        self._allowed: dict[Key, Any] = {}

    def but(self, sample: Sample, reshape_gradient: Reshape | None = None) -> Expectation:
        """Of the same subject, for another sample or other incoming gradients."""
        return Expectation(self.case_run, self.subject, sample, reshape_gradient)

    @cached_property
    def _reference(self) -> tuple[Any, Any]:
        return self.subject.reference(**self.sample.arguments)

    @cached_property
    def outputs(self) -> tuple[np.ndarray, ...]:
        return tuple(map(np.asarray, as_tuple(self._reference[0])))

    def dtype(self, key: Key) -> str:
        if isinstance(key, str):
            return self.dtypes[key]
        if not is_floating(self.outputs[key]):
            return self.outputs[key].dtype.name
        is_wide = key in self.subject.statistics
        return at_least_float32(self.case_run.dtype) if is_wide else self.case_run.dtype

    @cached_property
    def incoming(self) -> dict[int, np.ndarray]:
        """The gradient of each output that carries one."""
        draw = drawing(self.case_run.next_private_seed(), self.case_run.dtype)
        return {
            place: self._reshape_gradient(place, draw(*output.shape))
            for place, output in enumerate(self.outputs)
            if is_floating(output) and place not in self.subject.statistics
        }

    @cached_property
    def gradients(self) -> dict[str, np.ndarray]:
        found = self._reference[1](*self.incoming.values())
        return dict(zip(self.floats, map(np.asarray, found), strict=False))

    def value(self, key: Key) -> np.ndarray:
        return self.gradients[key] if isinstance(key, str) else self.outputs[key]

    @cached_property
    def _tolerance(self) -> float:
        """The declared one, unless a sum is so long that float32 cannot keep to it."""
        filled = [x for x in self.arrays.values() if x.ndim and x.size]
        terms = max((max(x.shape[-1], x.size // x.shape[-1]) for x in filled), default=1)
        dtype = self.case_run.dtype
        growth = measure.summing_tolerance(dtype, terms) - measure.summing_tolerance(dtype, 1)
        return self.subject.tolerances["float16" if self.case_run.in_tf32 else dtype] + growth

    @cached_property
    def _allowances(self) -> tuple[Any, ...]:
        assert self.subject.allowance is not None
        return as_tuple(self.subject.allowance(**self.sample.arguments))

    def allowed(self, key: Key) -> Any:
        if self.subject.allowance is not None and isinstance(key, int):
            return self._allowances[key]
        if key not in self._allowed:
            scale = measure.largest(self.value(key), self.sample.by_row)
            self._allowed[key] = self._tolerance * (scale if np.any(scale) else 1.0)
        return self._allowed[key]

    def allowed_if_ill_conditioned(self, key: Key) -> Any:
        """Where terms cancel, no kernel does better than the reference on inputs a step away."""
        if self.subject.allowance is not None:
            return self.allowed(key)
        moves = [nudged[key] - self.value(key) for nudged in self._nudged]
        spread = np.max([measure.largest(move, self.sample.by_row) for move in moves], axis=0)
        return np.maximum(self.allowed(key), spread)

    @cached_property
    def _nudged(self) -> list[Mapping[Key, np.ndarray]]:
        generator, step = np.random.default_rng(0), self._tolerance / _STEPS_IN_A_TOLERANCE

        def nudge(values: np.ndarray) -> np.ndarray:
            return values * (1 + generator.uniform(-step, step, values.shape))

        # A constant, such as a mask, is applied as it is.
        inexact = [name for name in self.floats if name not in self.sample.constant]
        results: list[Mapping[Key, np.ndarray]] = []
        for _ in range(_NUDGES):
            arguments = changed(self.sample, inexact, nudge).arguments
            outputs, gradients = self.subject.reference(**arguments)
            result: dict[Key, np.ndarray] = dict(enumerate(as_tuple(outputs)))
            if self.trainable:
                found = gradients(*map(nudge, self.incoming.values()))
                result.update(zip(self.floats, found, strict=False))
            results.append(result)
        return results
