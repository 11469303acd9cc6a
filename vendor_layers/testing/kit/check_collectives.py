"""The communicator's collectives, and the differentiable mappings over them."""

from __future__ import annotations

from typing import Any

import numpy as np

from vendor_layers import mpu
from vendor_layers.testing.kit.trial import NotApplicable, Trial


def _reduced(name: str, terms: list[np.ndarray]) -> np.ndarray:
    return getattr(np, name if name in ("max", "min") else "sum")(terms, axis=0)


def check_collective(trial: Trial) -> None:
    if trial.degree == 1:
        raise NotApplicable("one rank has no collectives")
    comm = trial.selection.communicator(mpu.get_tensor_model_parallel_group())
    variant = trial.variant
    rows = {"empty": 0, "uneven": 2 * trial.degree - 1}.get(variant, 2 * trial.degree)
    terms = [trial.values(rows, 3, 15001 if variant == "large" else 5) for _ in range(trial.degree)]
    sizes = [len(share) for share in np.array_split(terms[0], trial.degree)]
    shares = sizes if variant == "uneven" else None
    mine = trial.share(terms[0], 0) if trial.subject == "all_gather" else terms[trial.rank]
    x = trial.tensor(mine)
    if trial.subject == "all_gather":
        out, expected = comm.all_gather(x, shares), terms[0]
    elif trial.subject == "broadcast":
        out, expected = comm.broadcast(x, trial.degree - 1), terms[-1]
    elif trial.subject == "all_to_all":
        # Uneven: each rank cuts its rows differently, and sends some rank nothing.
        cuts = [np.roll([0, sizes[0] + sizes[1], *sizes[2:]], rank) for rank in range(trial.degree)]
        counts = [cut.tolist() if shares else sizes for cut in cuts]
        runs = [np.split(t, np.cumsum(c)[:-1]) for t, c in zip(terms, counts, strict=True)]
        out = comm.all_to_all(x, counts[trial.rank] if shares else None)
        expected = np.concatenate([run[trial.rank] for run in runs])
    elif trial.subject == "send":  # round a ring, which the first rank starts
        after, before = (trial.rank + 1) % trial.degree, (trial.rank - 1) % trial.degree
        if trial.rank == 0:
            comm.send(x, after)
        out, expected = comm.receive(x.shape, x.dtype, before), terms[before]
        if trial.rank:
            comm.send(x, after)
    elif trial.subject == "reduce_scatter":
        started = variant == "started"
        out = comm.start_reduce_scatter(x)() if started else comm.reduce_scatter(x, shares)
        expected = trial.share(_reduced("sum", terms), 0)
    elif variant == "started":
        out, expected = comm.start_all_reduce(x.clone())(), _reduced("sum", terms)
    else:
        op = variant if variant in ("max", "min") else "sum"
        out, expected = comm.all_reduce(x, op), _reduced(op, terms)
    replicated = trial.subject in ("all_reduce", "all_gather", "broadcast")
    trial.compare("result", out, expected, replicated=replicated)
    trial.compare("input, which must stay as it is,", x, mine)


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
