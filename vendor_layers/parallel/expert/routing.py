"""Which experts each token goes to, and how evenly the experts are used."""

from __future__ import annotations

import math
from typing import NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import functional

from vendor_layers.mesh import collectives
from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, TENSOR, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.propagation import declared
from vendor_layers.ops.arguments import zeros_from
from vendor_layers.tensors import substitutes
from vendor_layers.tensors.dtypes import cast
from vendor_layers.tensors.placement import FEATURES, WHOLE


class Routes(NamedTuple):
    """Of T tokens, each of which chooses K of E experts.

    Attributes:
        experts: `[T, K]`. A choice that was dropped has E, and so sorts last.
        weights: `[T, K]`, of each choice in its token's output.
        taken, chosen: `[E]`: how many tokens each expert gets, and how many chose it.
        probability: `[E]`, summed over the tokens.
    """

    experts: Tensor
    weights: Tensor
    taken: Tensor
    chosen: Tensor
    probability: Tensor


def route(logits: Tensor, top_k: int, normalize: bool, capacity_factor: float | None) -> Routes:
    """An expert that is full drops the later tokens."""
    tokens, count = logits.shape
    if tokens == 0:
        none, ids = paddle.zeros([count], "int64"), paddle.zeros([0, top_k], "int64")
        return Routes(ids, zeros_from([0, top_k], logits), none, none, zeros_from([count], logits))
    probabilities = functional.softmax(logits)
    experts = paddle.topk(logits.detach(), top_k)[1]  # Ascend has no gradient for it
    weights = substitutes.take_columns(probabilities, experts)
    if normalize:
        weights = weights / weights.sum(axis=1, keepdim=True)
    choices = functional.one_hot(experts.flatten(), count).astype("int64")
    taken = chosen = choices.sum(axis=0)
    if capacity_factor is not None:
        capacity = math.ceil(tokens * top_k * capacity_factor / count)
        turns = (choices.cumsum(axis=0) * choices).sum(axis=1).reshape([tokens, top_k])
        experts = paddle.where(turns <= capacity, experts, paddle.full_like(experts, count))
        taken = paddle.minimum(chosen, paddle.full_like(chosen, capacity))
    return Routes(experts, weights, taken, chosen, probabilities.sum(axis=0))


def balance_loss(routes: Routes) -> Tensor:
    """E times the sum over experts of their share of the choices times their mean probability.

    Both are taken over the whole micro-batch, whichever ranks hold it. Every rank of the tensor
    group has the same `routes`, and gives them its part of the gradient.
    """
    mesh, (count,), top_k = current_mesh(), routes.chosen.shape, routes.experts.shape[1]
    # Gradients are later averaged over the data ranks, and summed over the others.
    share = mesh.size(*BATCH_AXES) / mesh.size(TENSOR)
    probability = collectives.scale_gradient(routes.probability, share)
    if (peers := ParallelGroup()).degree > 1:
        probability = declared(probability, peers, FEATURES, WHOLE)
    totals = paddle.concat([probability, cast(routes.chosen, probability.dtype)])
    for axis in (CONTEXT, *BATCH_AXES):
        if (peers := ParallelGroup(axis=axis)).degree > 1:
            totals = collectives.reduce_from(totals, peers.comm)
    probability, chosen = totals[:count], totals[count:].detach()
    choices = chosen.sum().clip(min=1)
    return ((chosen / choices) * (probability / choices)).sum() * (count * top_k)
