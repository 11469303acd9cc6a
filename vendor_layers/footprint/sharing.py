"""What each data rank holds of a stage's parameters, gradients and state, at a sharding level."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from vendor_layers.core.sharding_levels import GRADIENTS, PARAMETERS, SEGMENT_SIZE, STATE
from vendor_layers.finetuning.recipe import Execution
from vendor_layers.footprint.weights import Parameter

_HOST_BUCKETS = 32  # the default of `offload.optimizer_state`


def holders(execution: Execution, parameter: Parameter) -> int:
    """How many data ranks have a copy of it, without sharding."""
    return execution.data // (execution.expert_parallel if parameter.is_expert else 1)


def is_cut(execution: Execution, parameter: Parameter) -> bool:
    """Into equal runs, which are gathered for its use."""
    if execution.sharding != PARAMETERS or parameter.is_quantized:
        return False
    return parameter.values > SEGMENT_SIZE and holders(execution, parameter) > 1


def owners_of(execution: Execution, parameters: Sequence[Parameter]) -> list[int | None]:
    """Each in turn goes to the first of its holders that has the fewest values so far."""
    owners: list[int | None] = [None] * len(parameters)
    loads: dict[int, list[tuple[int, int]]] = {}
    for place, p in enumerate(parameters) if execution.sharding in (STATE, GRADIENTS) else ():
        if p.is_trained and (ranks := holders(execution, p)) > 1:
            if ranks not in loads:
                loads[ranks] = [(0, rank) for rank in range(ranks)]
            values, rank = loads[ranks][0]
            owners[place] = rank
            heapq.heapreplace(loads[ranks], (values + p.values, rank))
    return owners


class Holding(NamedTuple):
    """In bytes. `moving` is the most state that is on the device, if it lives on the host."""

    weights: int
    gradients: int
    state: int
    moving: int


class Holdings:
    """`parameters` are in the model's order, by which their owners are chosen."""

    def __init__(self, execution: Execution, parameters: Sequence[Parameter]) -> None:
        self._execution = execution
        held = [
            p._replace(values=-(-p.values // holders(execution, p))) if is_cut(execution, p) else p
            for p in parameters
        ]
        self._weights = sum(p.bytes for p in held)
        self._whole_gradients = sum(p.gradient_bytes for p in held)
        self.owners = owners_of(execution, parameters)
        self._common: list[Parameter] = []
        self._owned: dict[int, dict[int, list[Parameter]]] = {}  # by the holders, and the owner
        for p, owner in zip(held, self.owners, strict=True):
            if owner is not None:
                self._owned.setdefault(holders(execution, p), {}).setdefault(owner, []).append(p)
            elif p.is_trained:
                self._common.append(p)

    def of(self, data_rank: int) -> Holding:
        execution, updated = self._execution, list(self._common)
        for ranks, by_owner in self._owned.items():
            updated += by_owner.get(data_rank * ranks // execution.data, [])
        gradients = self._whole_gradients
        if execution.sharding == GRADIENTS:
            gradients = sum(p.bytes for p in updated)
        moving = _moving(updated) if execution.offload_optimizer else 0
        return Holding(self._weights, gradients, sum(p.state_bytes for p in updated), moving)


def _moving(parameters: Sequence[Parameter]) -> int:
    """While one bucket is updated, the next arrives and the one before leaves."""
    limit, buckets = sum(p.state_bytes for p in parameters) / _HOST_BUCKETS, [0]
    for size in (p.state_bytes for p in parameters):
        if buckets[-1] and buckets[-1] + size > limit:
            buckets.append(0)
        buckets[-1] += size
    return max(sum(buckets[start : start + 3]) for start in range(len(buckets)))
