"""`forward` for fleet's own linear layers.

The classes stay Paddle's, since libraries subclass them and test `isinstance` against them. So do
their constructors, which refuse uneven shards.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.integrations._common import require_even_sequence
from vendor_layers.mpu import functional, mappings
from vendor_layers.mpu.team import Team

Forward = Callable[[Any, Tensor], Tensor]


def _eager(ours: Callable[[Any, Team, Tensor], Tensor]) -> Callable[[Forward], Forward]:
    """A wrapper that runs `ours`, and leaves static graphs and degree 1 their own forms."""

    def wrapper(original: Forward) -> Forward:
        @functools.wraps(original)
        def forward(self: Any, x: Tensor) -> Tensor:
            if not paddle.in_dynamic_mode():
                return original(self, x)
            team = Team(self.model_parallel_group)
            if not self.is_mp:
                return functional.local_linear(team.selection, x, self.weight, self.bias)
            return ours(self, team, x)

        return forward

    return wrapper


def _column(layer: Any, team: Team, x: Tensor, lengths: tuple[int, ...] = ()) -> Tensor:
    return functional.column_linear(
        team,
        x,
        layer.weight,
        layer.bias,
        lengths=lengths,
        fuse_bias=layer.fuse_matmul_bias,
        accumulate=layer.mp_fused_linear_param_grad_add,
        regather=bool(lengths) and layer.recompute_allgather,
    )


@_eager
def column_wrapper(layer: Any, team: Team, x: Tensor) -> Tensor:
    out = _column(layer, team, x)
    if layer.gather_output:
        return mappings.gather_from_tensor_model_parallel_region(out, team.group)
    return out


@_eager
def row_wrapper(layer: Any, team: Team, x: Tensor) -> Tensor:
    if not layer.input_is_parallel:
        x = mappings.scatter_to_tensor_model_parallel_region(x, team.group)
    return functional.row_linear(
        team, x, layer.weight, layer.bias, fuse_bias=layer.fuse_matmul_bias
    )


@_eager
def column_sequence_wrapper(layer: Any, team: Team, x: Tensor) -> Tensor:
    return _column(layer, team, x, team.shares("sequence", functional.sequence_length_of(x)))


@_eager
def row_sequence_wrapper(layer: Any, team: Team, x: Tensor) -> Tensor:
    require_even_sequence(x, team.degree)
    return functional.row_linear(
        team,
        x,
        layer.weight,
        layer.bias,
        sequence_parallel=True,
        fuse_bias=layer.mp_scale is not None,
    )
