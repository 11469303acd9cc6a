"""A backend's `cross_entropy_terms`."""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import Tensor

from vendor_layers.ops.declaration import Axis, Choose, Draw, Family, Reference, Sample
from vendor_layers.parallel.tensor.loss import backends_terms
from vendor_layers.tensors.disposal import mark_disposable
from vendor_layers.testing.kit.case_run import CaseRun
from vendor_layers.testing.kit.examine import examine
from vendor_layers.testing.kit.subject import Subject

_PEAK = 3  # its place among the terms
_AXES = {"rows": Axis((4, 1, 9)), "width": Axis((40, 2, 7, 130), 160_001)}


def _targets(draw: Draw, rows: int, width: int) -> np.ndarray:
    """The last column, none, the first, and then any."""
    target = (np.abs(draw(rows)) * 1e7).astype("int64") % (width + 1) - 1
    target[:3] = [width - 1, -1, 0][:rows]
    return target


def _sample(variant: str, draw: Draw) -> Sample:
    logits = draw(12, 75, scale=1000.0 if variant == "large" else 3.0)
    target = _targets(draw, *logits.shape)
    if variant == "shifted":
        logits += np.linspace(-3000, 3000, len(logits))[:, None]
    elif variant == "masked":
        logits[3:, :40], target[3:] = -np.inf, np.maximum(target[3:], 40)
    elif variant == "no_targets":
        target[:] = -1
    return Sample({"logits": logits, "target": target})


def _sized(draw: Draw, choose: Choose, rows: int, width: int) -> Sample:
    logits = draw(rows, width, scale=choose(3.0, 1.0))
    logits[:, choose(0, -1)] += choose(0, 0, 120)  # a peak that a partial search would miss
    return Sample({"logits": logits, "target": _targets(draw, rows, width)})


def _reference(logits: np.ndarray, target: np.ndarray) -> Reference:
    peak = logits.max(1)
    shifted = logits - peak[:, None]
    total = np.exp(shifted).sum(1)
    is_target = np.arange(logits.shape[1]) == target[:, None]
    terms = np.log(total), np.where(is_target, shifted, 0).sum(1), shifted.sum(1), peak

    def gradients(dtotal: np.ndarray, dpicked: np.ndarray, dsum: np.ndarray) -> list[np.ndarray]:
        """The peak counts as a constant."""
        softmax = np.exp(shifted) / total[:, None]
        return [softmax * dtotal[:, None] + is_target * dpicked[:, None] + dsum[:, None]]

    # A log-sum-exp near 0 is right to a float's step at 1, and no closer.
    return (terms[0] + 1, *terms[1:]), gradients


def check_loss_terms(case_run: CaseRun) -> None:
    case_run.require_claimed()

    def columns(logits: Tensor, target: Tensor) -> Any:
        """Apart, or the large sums would hide errors in the other terms."""
        if case_run.variant == "disposable":
            mark_disposable(logits := logits.clone())
        terms = backends_terms(case_run.dispatcher, logits, target)
        if terms is None:
            return None
        return (terms[:, 0] + 1, *(terms[:, place] for place in range(1, terms.shape[1])))

    name, family = case_run.subject, Family(_AXES, _sized)
    examine(case_run, Subject(name, columns, _sample, _reference, family, statistics=(_PEAK,)))
