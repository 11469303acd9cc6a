"""The differentiable mappings over the collectives."""

from __future__ import annotations

from typing import Any

import numpy as np

from vendor_layers import mpu
from vendor_layers.testing.kit.trial import Trial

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


def check_mapping(trial: Trial) -> None:
    length = 2 * trial.degree + (trial.variant == "uneven")

    def draw(held: str | int | None) -> tuple[np.ndarray, np.ndarray]:
        """The whole value, and this rank's."""
        terms = [trial.values(length, 2, length) for _ in range(trial.degree)]
        if isinstance(held, str):
            return np.sum(terms, axis=0), terms[trial.rank]
        return terms[0], trial.share(terms[0], held)

    given, result, incoming = _MAPPINGS[trial.subject]
    (whole, mine), (whole_grad, my_grad) = draw(given), draw(incoming)
    x = trial.tensor(mine, trained=True)
    out = getattr(mpu, trial.subject)(x)
    trial.compare("output", out, trial.share(whole, result), replicated=result is None)
    if list(out.shape) == list(my_grad.shape):
        out.backward(trial.tensor(my_grad))
    axis = given if isinstance(given, int) else None
    trial.compare("input gradient", x.grad, trial.share(whole_grad, axis), replicated=axis is None)
