"""Which experts each token goes to, and how evenly the experts are used."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from vendor_layers.mesh import collectives
from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, TENSOR, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.propagation import declared
from vendor_layers.paddle_internals.operators import sent_to_device
from vendor_layers.tensors import substitutes
from vendor_layers.tensors.dtypes import cast
from vendor_layers.tensors.placement import FEATURES, WHOLE


class Routes(NamedTuple):
    """Of T tokens, each of which chooses K of E experts.

    Attributes:
        experts: `[T, K]`. A choice that was dropped, or is padding's, has E, and so sorts last.
        weights: `[T, K]`, of each choice in its token's output.
        taken, chosen: `[E]`: how many tokens each expert gets, and how many chose it.
        probability: `[E]`, summed over the tokens that are not padding.
    """

    experts: Tensor
    weights: Tensor
    taken: Tensor
    chosen: Tensor
    probability: Tensor


def route(
    logits: Tensor, top_k: int, normalize: bool, capacity_factor: float | None, real: Tensor | None
) -> Routes:
    """An expert that is full drops the later tokens. `real` is `[T, 1]`: 0 for padding, else 1."""
    tokens, count = logits.shape
    probabilities = functional.softmax(logits)
    experts = paddle.topk(logits.detach(), top_k)[1].detach()  # Ascend has no gradient for it
    weights = substitutes.take_columns(probabilities, experts)
    if normalize:
        weights = weights / weights.sum(axis=1, keepdim=True)
    none = paddle.full_like(experts, count)
    if real is not None:
        experts = paddle.where((real > 0).expand(experts.shape), experts, none)
    choices = functional.one_hot(experts.flatten(), count + 1).astype("int64")
    taken = chosen = choices.sum(axis=0)[:count]
    if capacity_factor is not None:
        capacity = _capacity(np.arange(tokens + 1) * top_k * capacity_factor / count, real)
        turns = (choices.cumsum(axis=0) * choices).sum(axis=1).reshape([tokens, top_k])
        experts = paddle.where(turns <= capacity, experts, none)
        taken = paddle.where(chosen <= capacity, chosen, capacity.expand(chosen.shape))
    # Also without padding, since backward must have the same steps as on a rank that has some.
    counted = paddle.ones([tokens, 1], logits.dtype) if real is None else cast(real, logits.dtype)
    return Routes(experts, weights, taken, chosen, (probabilities * counted).sum(axis=0))


def _capacity(shares: np.ndarray, real: Tensor | None) -> Tensor:
    """`shares[n]` is an expert's of n tokens. The host would have to wait to learn which n."""
    capacities = np.ceil(shares).clip(max=len(shares))
    if real is None:
        return paddle.full([1], int(capacities[-1]), "int64")
    tokens = real.sum().reshape([1]).astype("int64")
    return paddle.gather(sent_to_device(capacities, "int32"), tokens).astype("int64")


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
