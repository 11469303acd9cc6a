"""Finds what else reduces a parameter's gradient, so that it is not done twice.

Paddle lets no one list a tensor's hooks, or go from a layer to its wrapper, and either may date
from before this package was imported. So this asks the garbage collector. It proves that way on a
hook of its own each time, and refuses a Paddle that keeps its hooks otherwise.
"""

from __future__ import annotations

import inspect
import math
import sys
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import paddle

from vendor_layers.errors import UnsupportedError
from vendor_layers.paddle_internals.autograd import all_objects
from vendor_layers.paddle_internals.fleet import hybrid_groups
from vendor_layers.paddle_internals.optimizers import nesting

_SEQUENCE_MODULE = "paddle.distributed.fleet.utils.sequence_parallel_utils"
_SHARDING_WRAPPERS = ("DygraphSharding", "_ShardOptimizer")
_CAPTURED = ("param", "accumulation_steps")


class SequenceHook:
    """One of Paddle's, which sums a whole `grad` in place at every nth addition to it."""

    def __init__(self, function: Any) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
        self.parameter_id = id(cells["param"].cell_contents)
        self._period = cells["accumulation_steps"]

    def pause(self) -> None:
        self._steps, self._period.cell_contents = self._period.cell_contents, math.inf

    def resume(self) -> None:
        self._period.cell_contents = self._steps


@dataclass
class OtherReducers:
    """Parameters and optimizers are given by their `id`.

    Attributes:
        averaged: Each parameter inside a `DataParallel`, and that one's ranks.
        sharded: Each optimizer that updates only this rank's share, and its wrapper's class.
    """

    hooks: list[SequenceHook] = field(default_factory=list)
    averaged: dict[int, list[int]] = field(default_factory=dict)
    sharded: dict[int, str] = field(default_factory=dict)


def find_other_reducers() -> OtherReducers:
    witness, found = paddle.zeros([1]), OtherReducers()
    sample = _sample_hook(witness)
    code = getattr(sample and inspect.unwrap(sample), "__code__", None)
    if code is not None and not set(_CAPTURED) <= set(code.co_freevars):
        code = None
    for item in all_objects():
        kind = type(item)
        if kind is FunctionType and item.__code__ is code:
            found.hooks.append(SequenceHook(item))
        elif issubclass(kind, paddle.DataParallel) and "_reducer" in vars(item):
            found.averaged.update({id(p): item.group.ranks for p in item.parameters()})
        elif kind.__name__.startswith(_SHARDING_WRAPPERS):
            found.sharded.update({id(inner): kind.__name__ for inner in nesting(item)})
    if sample is not None and id(witness) not in [hook.parameter_id for hook in found.hooks]:
        raise UnsupportedError(
            f"Cannot tell which gradients the hooks of Paddle {paddle.__version__} already sum, so "
            "some might be summed twice. Use a supported version of Paddle."
        )
    return found


def _sample_hook(witness: paddle.Tensor) -> Any:
    """None where there can be no such hook. The fused kind raises as soon as it runs."""
    module: Any = sys.modules.get(_SEQUENCE_MODULE)
    if module is None or hybrid_groups() is None:
        return None
    return module.create_non_fused_allreduce_gradient_hook(witness, 1)
