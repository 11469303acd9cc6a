"""Finds the parameters whose gradients Paddle already reduces, so that we do not do it again.

Paddle keeps no record of its hooks or wrappers, so this asks the garbage collector.
"""

from __future__ import annotations

import gc
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import paddle
from paddle import Tensor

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
