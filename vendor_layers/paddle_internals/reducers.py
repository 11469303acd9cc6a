"""Finds the parameters whose gradients Paddle already reduces, so that we do not do it again.

Paddle keeps no record of its hooks or wrappers, so this asks the garbage collector.
"""

from __future__ import annotations

import gc
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.comm import Communicator
from vendor_layers.errors import UsageError

_SAMPLE = 1024
_HOOK_FACTORIES = (
    "create_non_fused_allreduce_gradient_hook.",
    "create_fused_allreduce_gradient_hook.",
)


@dataclass
class OtherReducers:
    """By `id` of the parameter.

    Attributes:
        summed: Those with one of Paddle's sequence-parallel hooks.
        averaged: Those inside a `DataParallel`, with the ranks that it averages over.
    """

    summed: set[int] = field(default_factory=set)
    averaged: dict[int, list[int]] = field(default_factory=dict)

    def check_data_parallel(self, parameters: Sequence[Tensor], tensor: Communicator) -> None:
        """Refuse the two ways in which `DataParallel` silently spoils a split model."""
        wrapped = [parameter for parameter in parameters if id(parameter) in self.averaged]
        if any(len(set(self.averaged[id(p)]) & set(tensor.group.ranks)) > 1 for p in wrapped):
            raise UsageError(
                "DataParallel is averaging different shards of the model. "
                "Give it group=mpu.get_data_parallel_group()."
            )
        for parameter in wrapped:
            shard = getattr(parameter, "vendor_shard", None)
            if shard is not None and shard.is_split and not shard.has_replicas:
                sample = parameter.detach().flatten()[:_SAMPLE].numpy()
                digests = tensor.gather_integers(zlib.crc32(sample.tobytes()))
                if len(set(digests)) == 1 and len(set(sample.tolist())) > 1:
                    raise UsageError(
                        f"Every rank holds the same shard of {parameter.name}: DataParallel's "
                        "constructor copies rank 0's to all. Leave DataParallel out, since "
                        "GradientReducer averages too, or load the weights after wrapping."
                    )


def find_other_reducers() -> OtherReducers:
    found = OtherReducers()
    for item in gc.get_objects():
        kind = type(item)
        if kind is FunctionType:
            hook = getattr(item, "__wrapped__", item)
            if item.__qualname__.startswith(_HOOK_FACTORIES):
                found.summed.update(map(id, _captured_tensors(hook)))
        elif issubclass(kind, paddle.DataParallel) and "_reducer" in vars(item):
            found.averaged.update({id(p): item.group.ranks for p in item.parameters()})
    return found


def _captured_tensors(function: Any) -> list[Tensor]:
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    values += [entry for value in values if isinstance(value, list) for entry in value]
    return [value for value in values if isinstance(value, Tensor)]
