"""Adapters on a pipeline, where each stage sees only its own layers and may share some."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.comm import mailboxes
from vendor_layers.errors import UsageError, VendorLayersError
from vendor_layers.mesh import records
from vendor_layers.mesh.axes import PIPELINE, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.training import stage_copies


def on_every_stage(doing: str, step: Callable[[], Any]) -> list[Any]:
    """Each stage's result of `step`, as JSON data. If it is refused on one stage, all raise."""
    mesh = current_mesh()
    if not mesh.is_running(PIPELINE):
        return [step()]
    group = mesh.groups[PIPELINE]
    try:
        result = step()
    except VendorLayersError as error:
        mailboxes.exchange(group, "LoRA", {"error": str(error)}, doing)
        raise
    replies = mailboxes.exchange(group, "LoRA", {"result": result}, doing)
    for stage, reply in enumerate(replies):
        if "error" in reply:
            raise UsageError(f"On pipeline stage {stage}: {reply['error']}")
    return [reply["result"] for reply in replies]


def is_shared(weight: Tensor) -> bool:
    """Whether other stages may hold a copy of its layer."""
    return records.record_of(weight).tie is not None or bool(stage_copies.uses_of(weight))


@paddle.no_grad()
def tie(factors: Mapping[str, Tensor]) -> None:
    """Make one parameter of the factors that several stages hold under one name.

    Every rank calls it, with the new factors of its shared layers. The copies then start equal, and
    their gradients are summed, as those of tied weights are.
    """
    mesh, held = current_mesh(), on_every_stage("the tying of adapters", lambda: list(factors))
    for name in sorted({name for names in held for name in names}):
        if len(stages := [stage for stage, names in enumerate(held) if name in names]) == 1:
            continue
        group = mesh.partition([[line[s] for s in stages] for line in mesh.lines(PIPELINE)])
        if (factor := factors.get(name)) is not None:
            records.mark_tied(factor, group.rank == 0, records.Tie(name, group))
            if 0 not in factor.shape:
                factor.copy_(ParallelGroup(group).comm.broadcast(factor.detach()), False)
