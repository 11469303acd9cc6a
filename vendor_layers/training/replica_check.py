"""Checks that ranks which should hold the same parameter do."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.mesh.checksums import checksum, differ_beyond_rounding, differing
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.training.portions import held_values
from vendor_layers.training.reduction_plan import ReductionPlan, ReductionPlanner

INTERVAL = 100
OWN_ON_PURPOSE = (
    "If it is a shard, declare that with mpu.set_tensor_model_parallel_attributes. If each rank "
    "is to have its own, set its no_sync to True."
)


def is_due(step: int) -> bool:
    """In steps 1, 2, 4 and so on, and then at each `INTERVAL`. All checks of values use it."""
    return step % INTERVAL == 0 or (step < INTERVAL and step & (step - 1) == 0)


def _has_drifted(parameter: Tensor, peers: ParallelGroup) -> bool:
    """Given that its checksums differ. What an accelerator's rounding explains is mended."""
    if parameter.place.is_cpu_place() or differ_beyond_rounding(parameter, peers):
        return True
    parameter.copy_(peers.comm.broadcast(parameter.detach()), False)
    return False


@paddle.no_grad()
def check_replicas(
    members: Sequence[tuple[Tensor, ReductionPlan]],
    planner: ReductionPlanner,
    ties: dict[ParallelGroup, list[Tensor]],
    name_of: Callable[[Tensor], str],
    is_first: bool,
) -> None:
    """Raise, on every rank of the stage, for the first parameter whose copies differ."""
    # Paddle holds a batch norm's running statistics as frozen vectors.
    shared = [
        (p, d)
        for p, d in members
        if d.record.is_synchronised and not (p.stop_gradient and p.ndim <= 1)
    ]
    by_peers: dict[ParallelGroup, list[Tensor]] = {}
    for parameter, plan in shared:
        for peers in plan.copies:
            by_peers.setdefault(peers, []).append(parameter)
    held = {id(parameter): held_values(parameter) for parameter, _ in shared}
    sums = {key: checksum(values if has_value(values) else None) for key, values in held.items()}
    drifted: dict[int, list[int]] = {}
    for peers, parameters in ties.items():
        by_peers[peers] = [parameter for parameter in parameters if id(parameter) in sums]
    for peers, parameters in by_peers.items():
        flags = differing([sums[id(parameter)] for parameter in parameters], peers)
        for parameter, differs in zip(parameters, flags, strict=True):
            if differs and _has_drifted(held[id(parameter)], peers):
                drifted.setdefault(id(parameter), peers.ranks)
    flags = planner.each_on_the_stage([id(parameter) in drifted for parameter, _ in shared])
    if True in flags:
        parameter = shared[flags.index(True)][0]
        ranks = f"ranks {drifted[id(parameter)]}" if id(parameter) in drifted else "other ranks"
        cause = (
            "They started differently: seed all ranks alike before you build the model, or build "
            "an mpu.GradientReducer, which copies the first rank's values."
            if is_first
            else "It has drifted in training: look for a change that only some ranks make to it, "
            "to its gradient, or to the optimizer or its learning rate."
        )
        raise UsageError(
            f"{name_of(parameter)} differs between {ranks}, which should hold the same values. "
            f"{cause} {OWN_ON_PURPOSE}"
        )
