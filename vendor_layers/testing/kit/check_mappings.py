"""The differentiable mappings over the collectives."""

from __future__ import annotations

from typing import Any

import numpy as np

from vendor_layers import mpu
from vendor_layers.testing.kit.case_run import CaseRun

# How the input, the output and the output's gradient are held: whole, as terms of a sum, or split
# along an axis.
_WHOLE, _TERMS = None, "terms"
_MAPPINGS: dict[str, tuple[Any, int | None, Any]] = {
    "copy_to_tensor_model_parallel_region": (_WHOLE, _WHOLE, _TERMS),
    "reduce_from_tensor_model_parallel_region": (_TERMS, _WHOLE, _WHOLE),
    "scatter_to_tensor_model_parallel_region": (_WHOLE, -1, -1),
    "gather_from_tensor_model_parallel_region": (-1, _WHOLE, _WHOLE),
    "scatter_to_sequence_parallel_region": (_WHOLE, 0, 0),
    "gather_from_sequence_parallel_region": (0, _WHOLE, _TERMS),
    "reduce_scatter_to_sequence_parallel_region": (_TERMS, 0, 0),
}


def check_mapping(case_run: CaseRun) -> None:
    length = 2 * case_run.degree + (case_run.variant == "uneven")

    def draw(held: str | int | None) -> tuple[np.ndarray, np.ndarray]:
        """The whole value, and this rank's."""
        terms = [case_run.values(length, 2, length) for _ in range(case_run.degree)]
        if isinstance(held, str):
            return np.sum(terms, axis=0), terms[case_run.rank]
        return terms[0], case_run.share(terms[0], held)

    given, result, incoming = _MAPPINGS[case_run.subject]
    (whole, mine), (whole_grad, my_grad) = draw(given), draw(incoming)
    x = case_run.tensor(mine, trained=True)
    out = getattr(mpu, case_run.subject)(x)
    case_run.compare("output", out, case_run.share(whole, result), replicated=result is None)
    if list(out.shape) == list(my_grad.shape):
        out.backward(case_run.tensor(my_grad))
    axis = given if isinstance(given, int) else None
    case_run.compare(
        "input gradient", x.grad, case_run.share(whole_grad, axis), replicated=axis is None
    )
