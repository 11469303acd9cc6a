"""A backend's part in a step: an embedding's gradient, a gradient's norm, and AdamW."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor

from vendor_layers.backend import AdamWStep
from vendor_layers.ops.declaration import Axis, Choose, Draw, Family, Reference, Sample
from vendor_layers.tensors import contiguous
from vendor_layers.testing.kit.case_run import CaseRun
from vendor_layers.testing.kit.examine import examine
from vendor_layers.testing.kit.subject import Subject

_AXES = {"rows": Axis((5, 1, 40)), "width": Axis((64, 3, 37))}
_STATE = ("parameter", "grad", "moment1", "moment2")


def _lookups(draw: Draw, choose: Choose, rows: int, width: int) -> Sample:
    table_rows = choose(7, 1, 300)
    ids = (np.abs(draw(rows)) * 1e6).astype("int64") % table_rows
    ids[-1] = table_rows - 1
    return Sample({"ids": ids, "grad": draw(rows, width), "rows": table_rows})


def _scattered(ids: np.ndarray, grad: np.ndarray, rows: int) -> Reference:
    np.add.at(out := np.zeros((rows, grad.shape[1])), ids, grad)
    return out, tuple


def _gradient(draw: Draw, choose: Choose, rows: int, width: int) -> Sample:
    return Sample({"x": draw(*choose((rows, width), (rows * width,)))})


def _squares(x: np.ndarray) -> Reference:
    with np.errstate(over="ignore"):  # as it must in float32
        return np.array([(x * x).sum()], "float32").astype("float64"), tuple


def _state(draw: Draw, choose: Choose, rows: int, width: int) -> Sample:
    # Steps as large as the parameter, or its own values would hide their errors.
    arrays = {name: draw(rows, width) for name in _STATE}
    arrays["moment2"] = np.abs(arrays["moment2"]) + 0.5
    count, (beta1, beta2) = choose(3, 1, 500), choose((0.75, 0.875), (0.5, 0.96875))
    rates = choose(0.25, 1.0), 0.5, choose(0.5, 0.0)
    step = AdamWStep(*rates, beta1, beta2, beta1**count, beta2**count, choose(0.25, 1e-8))
    return Sample(arrays | {"step": step})


def _updated(
    parameter: np.ndarray, grad: np.ndarray, moment1: np.ndarray, moment2: np.ndarray, step: Any
) -> Reference:
    grad = grad * step.scale
    moment1 = step.beta1 * moment1 + (1 - step.beta1) * grad
    moment2 = step.beta2 * moment2 + (1 - step.beta2) * grad**2
    moment2 = np.where(moment2 > 3e38, np.inf, moment2)
    root = np.sqrt(moment2 / (1 - step.beta2_power))
    change = moment1 / (1 - step.beta1_power) / (root + step.epsilon)
    parameter = parameter - step.rate * (step.decay * parameter + change)
    return (parameter, grad, moment1, moment2), tuple


def _update_copies(
    case_run: CaseRun, step: AdamWStep, **state: Tensor
) -> tuple[Tensor, ...] | None:
    """The results are what the tensors hold afterwards, whatever the method returns."""
    copies = tuple(contiguous(state[name].clone()) for name in _STATE)
    aliases = [x.detach() for x in copies]
    return None if case_run.dispatcher.attempt("adamw", *aliases, step) is None else copies


_FORMS: dict[str, tuple[Callable[..., Sample], Callable[..., Reference]]] = {
    "embedding_gradient": (_lookups, _scattered),
    "sum_of_squares": (_gradient, _squares),
    "adamw": (_state, _updated),
}


def check_update(case_run: CaseRun) -> None:
    name = case_run.subject
    case_run.require_claimed()
    sized, reference = _FORMS[name]

    def sample(variant: str, draw: Draw) -> Sample:
        return sized(draw, lambda *options: options[variant == "other"], 19, 37)

    def attempt(**arguments: Any) -> Any:
        return case_run.dispatcher.attempt(name, *arguments.values())

    function = partial(_update_copies, case_run) if name == "adamw" else attempt
    subject = Subject(
        name, function, sample, reference, Family(_AXES, sized), ("plain",), differentiable=False
    )
    examine(case_run, subject)
