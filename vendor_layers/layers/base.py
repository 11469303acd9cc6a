"""What every split layer has in common.

Each of our layers subclasses its Paddle counterpart, because PaddleNLP's LoRA, quantization and
initialisation test `isinstance`. None calls that class's constructor, which needs `fleet.init`.
"""

from __future__ import annotations

import copy
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.backend import Refusal
from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import TENSOR, current_mesh
from vendor_layers.mesh.initialization import create_sharded_parameter
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import shard_of
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.layers import describe_shard
from vendor_layers.paddle_internals.tracing import building_graph
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.training import optimizer_patches

_BUILT_EARLY = Refusal(
    "it was built before the tensor group, so every rank holds and computes all of it",
    "Build it after mpu.initialize_model_parallel or fleet.init.",
)


def missed_tensor_group(peers: ParallelGroup) -> bool:
    """Whether `peers` was taken before the groups were made, and these have a tensor axis."""
    return peers.group is None and current_mesh().is_running(TENSOR)


def built_too_early(layer: nn.Layer) -> UsageError:
    return UsageError(
        f"This {type(layer).__name__} was built before the tensor group, so it holds whole "
        "weights, and the layers around it would take its input or output for a shard. Call "
        "mpu.initialize_model_parallel or fleet.init before you build the model."
    )


def takes_paddles_operator(layer: nn.Layer) -> bool:
    """Whether `to_static` is recording a layer that it can. It hides a weight's attributes."""
    if not building_graph():
        return False
    if (is_quantized := getattr(layer, "is_quantized", False)) and not paddle.in_dynamic_mode():
        raise UnsupportedError("A quantised layer cannot be in a static graph. Do not quantize it.")
    return not is_quantized


class ParallelLayer(nn.Layer):
    def _join(self, mp_group: Group | None, name: str | None) -> None:
        nn.Layer.__init__(self)
        self._peers = ParallelGroup(mp_group)
        self.model_parallel_group = self._peers.group
        self.world_size = self._peers.degree
        self.rank = self._peers.rank
        self.is_mp = self.world_size > 1
        self._name = name
        self._dtype = paddle.get_default_dtype()
        if mp_group is not None and self.is_mp:
            current_mesh().own_groups[self] = mp_group
        optimizer_patches.install()

    def _new_parameter(self, layout: Layout, attr: Any, is_bias: bool = False) -> Tensor:
        shard = Shard(layout, self.world_size, self.rank)
        return create_sharded_parameter(self, shard, self._peers.group, attr, is_bias)

    def _check_alone(self, expects_shards: bool = False) -> None:
        """At degree 1. If built early, it is right only from whole input to whole output."""
        if missed_tensor_group(self._peers):
            if expects_shards:
                raise built_too_early(self)
            self._peers.dispatcher.fallbacks.record(type(self).__name__, _BUILT_EARLY)

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelLayer:
        memo[id(self.model_parallel_group)] = self.model_parallel_group  # a copy stays in it
        twin: Any = object.__new__(type(self))
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """Paddle's description of each shard, for `paddle.distributed.save_state_dict`."""
        described = {}
        for name, tensor in self.state_dict().items():
            shard = shard_of(tensor, self.model_parallel_group)
            key = structured_name_prefix + name
            if encoding_of(tensor) is not None:
                raise UnsupportedError(
                    f"{key} is quantised. Save with vendor_layers.checkpoint.save."
                )
            offset = [0] * tensor.ndim
            if shard.is_split:
                if len(shard.ranges) > 1:
                    raise UnsupportedError(
                        f"{key} is a fused weight, and Paddle's ShardedWeight can describe only "
                        "one block of a tensor. Save with vendor_layers.checkpoint.save."
                    )
                offset[shard.layout.axis or 0] = shard.ranges[0][0]
            described[key] = describe_shard(key, tensor, shard.layout.shape, tuple(offset))
        return described
