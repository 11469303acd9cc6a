"""Megatron's functions for saying how a tensor of your own is split."""

from __future__ import annotations

from paddle import Tensor, nn

from vendor_layers.core.layout import Layout, Shard, whole_number
from vendor_layers.errors import UsageError
from vendor_layers.mesh import records
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.training import optimizer_patches


def set_tensor_model_parallel_attributes(
    tensor: Tensor, is_parallel: bool, dim: int, stride: int, *, full_size: int | None = None
) -> None:
    """Declare that `tensor` is this rank's shard along `dim`, of `stride` equal fused parts.

    Shards are taken as equal unless `full_size` gives the whole length along `dim`.
    """
    stride, peers, shape = whole_number("stride", stride), ParallelGroup(), list(tensor.shape)
    if not is_parallel:
        shard = Shard(Layout(tuple(shape)))
    elif full_size is None:
        shard = records.even_shard(tensor, dim, stride, peers)
    else:
        shape[dim] = full_size
        layout = Layout(tuple(shape), dim % len(shape), (full_size // stride,) * stride)
        shard = Shard(layout, peers.degree, peers.rank)
        if shard.shape != tuple(tensor.shape):
            raise UsageError(
                f"Rank {peers.rank}'s shard of {shape} has shape {list(shard.shape)}, not "
                f"{list(tensor.shape)}. Earlier ranks take the remainder of an uneven split."
            )
    optimizer_patches.install()
    records.declare_shard(tensor, shard, peers.group, (dim, stride))


def set_defaults_if_not_set_tensor_model_parallel_attributes(tensor: Tensor) -> None:
    """Give `tensor` Megatron's three attributes: from Paddle's if it is split, else replicated."""
    records.fill_in_megatron_marks(tensor)


def copy_tensor_model_parallel_attributes(
    destination_tensor: Tensor, source_tensor: Tensor
) -> None:
    """Say that one tensor is split as another is, such as a cast of a parameter."""
    records.copy_marks(destination_tensor, source_tensor)


def mark_partial_gradient(*parameters: Tensor | nn.Layer) -> None:
    """Say that each rank uses these replicated parameters on a different part of the data.

    Their gradients are then summed over the tensor group. The first step finds most such
    parameters by itself, and names any that need this call. It sets Paddle's `sequence_parallel`
    mark. A layer stands for all its parameters.
    """
    for item in parameters:
        for parameter in item.parameters() if isinstance(item, nn.Layer) else [item]:
            records.mark_partial(parameter)
