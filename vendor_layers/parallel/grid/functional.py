"""The 2-D product and norm, and the ways into and out of their layout."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from vendor_layers.mesh import collectives
from vendor_layers.mesh.axes import TENSOR_X, TENSOR_Y
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor import functional, regions
from vendor_layers.tensors.function import Mapping
from vendor_layers.tensors.views import view


@untraced
def scatter_to_2d_parallel_region(input_: Tensor) -> Tensor:
    """Replicated in; out, this rank's share of axis 0 along x, and of the last axis along y."""
    x, y = ParallelGroup(axis=TENSOR_X), ParallelGroup(axis=TENSOR_Y)
    if x.degree > 1:
        input_ = regions.scatter_to_sequence_parallel_region(input_, x.group)
    return (
        regions.scatter_to_tensor_model_parallel_region(input_, y.group) if y.degree > 1 else input_
    )


@untraced
def gather_from_2d_parallel_region(input_: Tensor) -> Tensor:
    """The inverse of `scatter_to_2d_parallel_region`, for work that every rank repeats."""
    x, y = ParallelGroup(axis=TENSOR_X), ParallelGroup(axis=TENSOR_Y)
    if y.degree > 1:
        input_ = regions.gather_from_tensor_model_parallel_region(input_, y.group)
    if x.degree > 1:
        return regions.gather_from_sequence_parallel_region(input_, False, x.group)
    return input_


def grid_linear(
    gather: ParallelGroup,
    scatter: ParallelGroup,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    even: bool,
    layer: nn.Layer,
) -> Tensor:
    """Gather the rows over one group, multiply, and scatter the sum over the other.

    `scatter` splits the input's features, and `gather` the output's. The gradients are complete.
    """
    if gather.degree == 1:
        if scatter.degree == 1:
            return functional.local_linear(gather.dispatcher, x, weight, bias, layer=layer)
        return functional.row_linear(
            scatter, x, weight, bias, sequence_parallel=True, even=even, layer=layer
        )
    if bias is not None and scatter.rank:  # it is added once, and its gradient is whole on all
        bias = Mapping(paddle.zeros_like, view)(bias)
    lengths = gather.shares("sequence", functional.sequence_length_of(x))
    out = functional.column_linear(gather, x, weight, bias, lengths=lengths, even=even, layer=layer)
    if scatter.degree == 1:
        return out
    return regions.reduce_scatter_to_sequence_parallel_region(out, scatter.group)


def grid_normalised(
    peers: ParallelGroup, x: Tensor, width: int, epsilon: float, centre: bool
) -> Tensor:
    """Rows of `width` features, which `peers` split, at a root mean square of 1."""

    def mean(values: Tensor) -> Tensor:
        total = collectives.sum_among(values.sum(axis=-1, keepdim=True), peers.comm)
        return total * (1 / width)  # Ascend divides by no number

    if centre:  # first, since the variance would cancel if both came from one sum
        x = x - mean(x)
    return x * paddle.rsqrt(mean(x * x) + epsilon)
