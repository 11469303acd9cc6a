"""The stand-in's own differentiable collectives, which no patch of Paddle's layers reaches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist

from vendor_layers.paddle_internals.groups import Group

_Step = Callable[[paddle.Tensor, Group, int], paddle.Tensor]
_SEQUENCE, _FEATURES = 0, -1


def _keep(x: paddle.Tensor, group: Group, axis: int) -> paddle.Tensor:
    return x.clone()


def _sum(x: paddle.Tensor, group: Group, axis: int) -> paddle.Tensor:
    total = x.contiguous().clone()
    dist.all_reduce(total, group=group)
    return total


def _gather(x: paddle.Tensor, group: Group, axis: int) -> paddle.Tensor:
    parts: list[paddle.Tensor] = []
    dist.all_gather(parts, x.contiguous(), group=group)
    return paddle.concat(parts, axis)


def _split(x: paddle.Tensor, group: Group, axis: int) -> paddle.Tensor:
    if x.shape[axis] % group.nranks:
        raise ValueError(f"Axis {axis} of {list(x.shape)} must divide among {group.nranks} ranks.")
    return paddle.split(x, group.nranks, axis)[group.rank].contiguous()


def _sum_and_split(x: paddle.Tensor, group: Group, axis: int) -> paddle.Tensor:
    return _split(_sum(x, group, axis), group, axis)


def _mapping(
    forward: _Step, backward: _Step, axis: int
) -> Callable[[paddle.Tensor, Group | None], paddle.Tensor]:
    class Mapping(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx: Any, x: paddle.Tensor, group: Group) -> paddle.Tensor:
            ctx.group = group
            return forward(x, group, axis)

        @staticmethod
        def backward(ctx: Any, grad: paddle.Tensor) -> paddle.Tensor:
            return backward(grad, ctx.group, axis)

    def apply(x: paddle.Tensor, group: Group | None) -> paddle.Tensor:
        return x if group is None or group.nranks == 1 else Mapping.apply(x, group)

    return apply


copy = _mapping(_keep, _sum, _FEATURES)
reduce = _mapping(_sum, _keep, _FEATURES)
gather_features = _mapping(_gather, _split, _FEATURES)
split_features = _mapping(_split, _gather, _FEATURES)
gather_sequence = _mapping(_gather, _sum_and_split, _SEQUENCE)
reduce_scatter_sequence = _mapping(_sum_and_split, _gather, _SEQUENCE)
