"""What every split layer has in common.

Each of our layers subclasses its Paddle counterpart, because PaddleNLP's LoRA, quantization and
initialisation test `isinstance`. None calls that class's constructor, which needs `fleet.init`.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from paddle import nn
from paddle.distributed import fleet

from vendor_layers.backend import Refusal
from vendor_layers.errors import UnsupportedError
from vendor_layers.mesh.records import shard_of
from vendor_layers.mesh.team import Team
from vendor_layers.mpu.groups import (
    get_tensor_model_parallel_world_size,
    model_parallel_is_initialized,
)

if TYPE_CHECKING:
    from paddle.distributed.communication.group import Group

_BUILT_EARLY = Refusal(
    "it was built before the tensor group, so it runs at degree 1 and takes its input as whole",
    "Build it after mpu.initialize_model_parallel or fleet.init.",
)


def mp_config(flag: str) -> bool:
    """A flag of fleet's `hybrid_configs["mp_configs"]`."""
    strategy = getattr(fleet.fleet, "_user_defined_strategy", None)
    if strategy is None or not model_parallel_is_initialized():
        return False
    return bool(getattr(strategy.hybrid_configs["mp_configs"], flag, False))


class ParallelLayer(nn.Layer):
    def _join(self, mp_group: Group | None, name: str | None) -> None:
        nn.Layer.__init__(self)
        self._team = Team(mp_group)
        self.model_parallel_group = self._team.group
        self.world_size = self._team.degree
        self.rank = self._team.rank
        self.is_mp = self.world_size > 1
        self._name = name
        self._dtype = self._helper.get_default_dtype()

    def _check_alone(self) -> None:
        """At degree 1: put on record a layer that missed the tensor group by being built early."""
        if (
            self._team.group is None
            and model_parallel_is_initialized()
            and get_tensor_model_parallel_world_size() > 1
        ):
            self._team.selection.fallbacks.record(type(self).__name__, _BUILT_EARLY)

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelLayer:
        memo[id(self.model_parallel_group)] = self.model_parallel_group  # a copy stays in it
        twin: Any = object.__new__(type(self))
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """Paddle's description of each shard, for `paddle.distributed.save_state_dict`."""
        from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight

        described = {}
        for name, tensor in self.state_dict().items():
            shard = shard_of(tensor, self.model_parallel_group)
            key = structured_name_prefix + name
            offset = [0] * tensor.ndim
            if shard.is_split:
                if len(shard.ranges) > 1:
                    raise UnsupportedError(
                        f"{key} is a fused weight, and Paddle's ShardedWeight can describe only "
                        "one block of a tensor. Save with vendor_layers.checkpoint.save."
                    )
                offset[shard.layout.axis or 0] = shard.ranges[0][0]
            described[key] = ShardedWeight(
                key, tensor, shard.shape, shard.layout.shape, tuple(offset)
            )
        return described
