"""Adapters on a pipeline, where each stage sees only its own layers and may share some."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.comm import mailboxes
from vendor_layers.errors import UnsupportedError, UsageError, VendorLayersError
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


def is_shared(layer: nn.Layer) -> bool:
    """Whether other stages may hold a copy of it."""
    own = layer.parameters(include_sublayers=False)
    return any(records.record_of(p).tie or stage_copies.uses_of(p) for p in own)


def agree_to_merge(check: Callable[[], Mapping[str, Tensor]]) -> bool:
    """Whether any stage has an adapter. `check` gives this stage's adapted weights, by layer.

    Copies of a tied weight must all get the same change, or they would no longer be one weight.
    """

    def describe() -> list[Any]:
        ties = {layer: records.record_of(weight).tie for layer, weight in check().items()}
        return [tie and [layer, tie.name, tie.group.nranks] for layer, tie in ties.items()]

    adapted = [entry for entries in on_every_stage("lora.merge", describe) for entry in entries]
    for layer, name, holders in filter(None, adapted):
        if adapted.count([layer, name, holders]) < holders:
            raise UnsupportedError(
                f"The weight of {layer} is tied to another stage's {name}, which has no such "
                "adapter and would change too. Keep the adapter unmerged."
            )
    return bool(adapted)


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
