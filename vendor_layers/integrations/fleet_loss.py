"""Fleet's vocabulary-parallel loss."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.integrations.common import Function, fall_back, in_dynamic_mode
from vendor_layers.integrations.fleet_collectives import or_world
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.parallel.tensor.loss import cross_entropy
from vendor_layers.tensors.dtypes import widened

_SEVERAL_LABELS = Refusal(
    "a token has several labels, so Paddle's own kernel runs, and the CPU has none",
    "Pass one label for each token.",
)


@in_dynamic_mode
def cross_entropy_wrapper(
    original: Function,
    logits: Tensor,
    label: Tensor,
    group: Any = None,
    return_softmax: bool = False,
    ignore_index: int = -100,
) -> Any:
    if group is not None and not group.is_member():
        return None
    if label.ndim == logits.ndim and label.shape[-1] > 1:
        fall_back("ParallelCrossEntropy", _SEVERAL_LABELS)
        return original(logits, label, group, return_softmax, ignore_index)
    peers = ParallelGroup(or_world(group))
    loss = cross_entropy(peers, logits, label, 0.0, ignore_index).unsqueeze(-1)
    if not return_softmax:
        return loss
    wide = widened(logits.detach())  # as in Paddle, the softmax carries no gradient
    peak = wide.max(axis=-1, keepdim=True)
    powers = (wide - (peak if peers.degree == 1 else peers.comm.all_reduce(peak, "max"))).exp()
    total = powers.sum(axis=-1, keepdim=True)
    total = total if peers.degree == 1 else peers.comm.all_reduce(total)
    return loss, (powers / total).astype(logits.dtype)
