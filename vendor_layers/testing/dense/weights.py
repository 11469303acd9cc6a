"""Between a model's shards, on whichever ranks and stages they are, and its dense twin."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import paddle
from paddle import Tensor, nn

from vendor_layers.mesh.collectives import gather_shards, take_shards
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import splits_of
from vendor_layers.paddle_internals.layers import named_tensors
from vendor_layers.paddle_internals.pipeline import PipelineLayer
from vendor_layers.testing.dense.trace import to_array


def parameters_of(model: nn.Layer) -> dict[str, Tensor]:
    """Under names that do not depend on where stages are cut."""
    if not isinstance(model, PipelineLayer):
        return dict(model.named_parameters())
    own = set(map(id, model.parameters()))
    return {name: tensor for name, tensor in named_tensors(model).items() if id(tensor) in own}


def whole_shape(parameter: Tensor) -> list[int]:
    splits = splits_of(parameter)
    return list(splits[0].shard.layout.shape if splits else parameter.shape)


def own_shard(whole: Tensor, parameter: Tensor) -> Tensor:
    return take_shards(whole, [split.shard for split in splits_of(parameter)])


def _whole(parameter: Tensor) -> Tensor:
    values = parameter.detach()
    for split in (split for split in splits_of(parameter) if split.shard.is_split):
        axis = split.shard.layout.axis or 0
        values = gather_shards(values, ParallelGroup(split.group).comm, split.shard, axis)
    return values


@paddle.no_grad()
def share(
    shards: Mapping[str, Tensor],
    wholes: Mapping[str, Tensor],
    copies: ParallelGroup,
    stages: ParallelGroup,
) -> None:
    """Give both models the parallel one's values, with noise on those that are constant."""
    noise = np.random.default_rng(0)
    for name, dense in wholes.items():
        whole = _whole(shards[name]) if name in shards else dense.detach()
        if copies.degree > 1:  # the first rank's replica wins, as in GradientReducer's broadcast
            whole = copies.comm.broadcast(whole)
        if stages.degree > 1:
            whole = stages.comm.broadcast(whole, stages.tell(name in shards, "weights").index(1))
        values = to_array(whole)
        if dense.is_floating_point() and values.size and (values == values.flat[0]).all():
            values = values + noise.normal(0, 0.1, values.shape).astype(values.dtype)
            whole = paddle.to_tensor(values).astype(dense.dtype)
        dense.copy_(whole, False)
        if name in shards and 0 not in shards[name].shape:
            shards[name].copy_(own_shard(whole, shards[name]), False)
