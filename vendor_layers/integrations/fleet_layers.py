"""`forward` for fleet's own linear layers.

The classes stay Paddle's, since libraries subclass them and test `isinstance` against them. So do
their constructors, which refuse uneven shards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from vendor_layers.integrations.common import (
    Function,
    Wrapper,
    in_dynamic_mode,
    require_even_sequence,
)
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.parallel.tensor import functional, regions


def _when_split(ours: Callable[[Any, ParallelGroup, Tensor], Tensor]) -> Wrapper:
    """A wrapper that runs `ours`, or at degree 1 the plain product."""

    @in_dynamic_mode
    def forward(original: Function, self: Any, x: Tensor) -> Tensor:
        peers = ParallelGroup(self.model_parallel_group)
        if not self.is_mp:
            return functional.local_linear(peers.dispatcher, x, self.weight, self.bias)
        return ours(self, peers, x)

    return forward


def _column(layer: Any, peers: ParallelGroup, x: Tensor, lengths: tuple[int, ...] = ()) -> Tensor:
    return functional.column_linear(
        peers,
        x,
        layer.weight,
        layer.bias,
        lengths=lengths,
        fuse_bias=layer.fuse_matmul_bias,
        accumulate=layer.mp_fused_linear_param_grad_add,
        regather=bool(lengths) and layer.recompute_allgather,
    )


@_when_split
def column_wrapper(layer: Any, peers: ParallelGroup, x: Tensor) -> Tensor:
    out = _column(layer, peers, x)
    if layer.gather_output:
        return regions.gather_from_tensor_model_parallel_region(out, peers.group)
    return out


@_when_split
def row_wrapper(layer: Any, peers: ParallelGroup, x: Tensor) -> Tensor:
    if not layer.input_is_parallel:
        x = regions.scatter_to_tensor_model_parallel_region(x, peers.group)
    return functional.row_linear(
        peers, x, layer.weight, layer.bias, fuse_bias=layer.fuse_matmul_bias
    )


@_when_split
def column_sequence_wrapper(layer: Any, peers: ParallelGroup, x: Tensor) -> Tensor:
    return _column(layer, peers, x, peers.shares("sequence", functional.sequence_length_of(x)))


@_when_split
def row_sequence_wrapper(layer: Any, peers: ParallelGroup, x: Tensor) -> Tensor:
    require_even_sequence(x, peers.degree)
    return functional.row_linear(
        peers,
        x,
        layer.weight,
        layer.bias,
        sequence_parallel=True,
        fuse_bias=layer.mp_scale is not None,
    )
