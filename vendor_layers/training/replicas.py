"""Checks that ranks which should hold the same parameter do."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor

from vendor_layers.comm import rendezvous
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import current_mesh
from vendor_layers.mesh.checksums import checksum, differ_beyond_rounding, differing
from vendor_layers.mesh.records import record_of
from vendor_layers.mesh.team import Team
from vendor_layers.paddle_internals.owners import Owners
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.training.duties import Duties, Duty

INTERVAL = 100
_CHECKSUM = "vendor_checksum"
_OWN_ON_PURPOSE = (
    "If it is a shard, declare that with mpu.set_tensor_model_parallel_attributes. If each rank "
    "is to have its own, set its no_sync to True."
)


def is_due(step: int) -> bool:
    """In steps 1, 2, 4 and so on, and then at each `INTERVAL`."""
    return step % INTERVAL == 0 or (step < INTERVAL and step & (step - 1) == 0)


def _has_drifted(parameter: Tensor, team: Team) -> bool:
    """Given that its checksums differ. What an accelerator's rounding explains is mended."""
    if parameter.place.is_cpu_place() or differ_beyond_rounding(parameter, team):
        return True
    parameter.copy_(team.comm.broadcast(parameter.detach()), False)
    return False


@paddle.no_grad()
def check_replicas(
    members: Sequence[tuple[Tensor, Duty]],
    duties: Duties,
    ties: dict[Team, list[Tensor]],
    name_of: Callable[[Tensor], str],
    is_first: bool,
) -> None:
    """Raise, on every rank of the stage, for the first parameter whose copies differ."""
    shared = [(p, duty) for p, duty in members if duty.record.is_synchronised]
    by_team: dict[Team, list[Tensor]] = {}
    for parameter, duty in shared:
        for team in duty.copies:
            by_team.setdefault(team, []).append(parameter)
    sums = {id(p): checksum(p if has_value(p) else None) for p, _ in shared}
    drifted: dict[int, list[int]] = {}
    for team, parameters in ties.items():
        by_team[team] = [parameter for parameter in parameters if id(parameter) in sums]
    for team, parameters in by_team.items():
        flags = differing([sums[id(parameter)] for parameter in parameters], team)
        for parameter, differs in zip(parameters, flags, strict=True):
            if differs and _has_drifted(parameter, team):
                drifted.setdefault(id(parameter), team.ranks)
    flags = duties.each_on_the_stage([id(parameter) in drifted for parameter, _ in shared])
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
            f"{cause} {_OWN_ON_PURPOSE}"
        )


@paddle.no_grad()
def check_hand_updates(parameters: Sequence[Tensor], team: Team) -> None:
    """After a backward that all of `team` took part in, for a loop with no optimizer of Paddle's.

    Nothing completes its gradients, so raise if its updates make whole parameters drift.
    """
    passes = current_mesh().unattended_passes
    passes[team.group] += 1
    if not is_due(passes[team.group]):
        return
    whole = [p for p in parameters if (r := record_of(p)).is_synchronised and not r.real_splits]
    sums = paddle.stack(list(map(checksum, whole))).tolist() if whole else []
    mine = [[p.shape, str(now)] for p, now in zip(whole, sums, strict=True)]
    heard = rendezvous.exchange(team.group, "a comparison of the ranks' parameters", mine)
    if any([row[0] for row in theirs] != [row[0] for row in mine] for theirs in heard):
        return
    ranks = tuple(team.ranks)
    for index, parameter in enumerate(whole):
        before, now = getattr(parameter, _CHECKSUM, {}), [theirs[index][1] for theirs in heard]
        setattr(parameter, _CHECKSUM, before | {ranks: now})
        is_updated = before.get(ranks, now) != now
        if is_updated and len(set(now)) > 1 and _has_drifted(parameter, team):
            raise UsageError(
                f"{Owners().name_of(parameter)} has drifted apart on ranks {team.ranks}. Each has "
                "only a part of its gradient, and this loop updates it by hand. Use one of "
                "Paddle's optimizers, or call the finish() of an mpu.GradientReducer before each "
                f"update. {_OWN_ON_PURPOSE}"
            )
