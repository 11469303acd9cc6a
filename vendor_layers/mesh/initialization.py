"""A shard starts as a slice of one whole, so that one seed serves every degree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.collectives import take_shards
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.random import weight_stream
from vendor_layers.mesh.records import Split, declare_shard, declare_splits, local_shape
from vendor_layers.mesh.sharded_init import drawn_in_runs
from vendor_layers.paddle_internals import parameters
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.lazy import lazily
from vendor_layers.paddle_internals.operators import kernel_dtypes
from vendor_layers.resolver import resolve


class _SliceOfWhole(nn.initializer.Initializer):
    """Draws the whole tensor and keeps a shard, so that one seed serves every degree."""

    def __init__(self, inner: Any, shards: Sequence[Shard]) -> None:
        super().__init__()
        self._inner = inner
        self._shards = shards

    def forward(self, parameter: Tensor, block: Any = None) -> None:
        layout, own_shape = self._shards[0].layout, local_shape(self._shards)
        with paddle.no_grad(), lazily(False):
            if (piece := drawn_in_runs(self._inner, self._shards, parameter.dtype)) is not None:
                parameters.initialize_from(parameter, piece)
                return
            whole = parameters.Parameter(list(layout.shape), parameter.dtype)
            self._inner(whole, block)
            if tuple(whole.shape) == layout.shape:
                piece = take_shards(whole.detach(), self._shards)
            elif tuple(whole.shape) == own_shape:
                piece = whole  # values assigned for this rank alone, as Paddle's layers take them
            else:
                raise UsageError(
                    f"The initializer gives shape {list(whole.shape)}. Give the whole weight, "
                    f"{list(layout.shape)}, or this rank's shard, {list(own_shape)}."
                )
        parameters.initialize_from(parameter, piece)


def slice_of_whole(initializer: Any, shard: Shard) -> Any:
    is_constant = isinstance(initializer, nn.initializer.Constant)
    return initializer if is_constant else _SliceOfWhole(initializer, [shard])


class _DrawnInFloat32(nn.initializer.Initializer):
    def __init__(self, inner: Any) -> None:
        super().__init__()
        self._inner = inner

    def forward(self, parameter: Tensor, block: Any = None) -> None:
        with paddle.no_grad():
            wide = parameters.Parameter(list(parameter.shape), paddle.float32)
            self._inner(wide, block)
            parameters.initialize_from(parameter, wide.astype(parameter.dtype))


def weight_attributes(attr: Any) -> Any:
    """`attr`, with Paddle's default initializer drawn in float32 where the device needs that.

    Ascend draws no uniform bfloat16. Paddle would use the CPU's generator, outside our streams.
    """
    device = resolve().device
    if device == "cpu" or paddle.get_default_dtype() != "bfloat16" or not paddle.in_dynamic_mode():
        return attr
    own = parameters.own_attributes(attr)
    if own and own.initializer is None and "bfloat16" not in kernel_dtypes("uniform", device):
        own.initializer = _DrawnInFloat32(parameters.default_weight_initializer())
    return own


def _create(
    layer: nn.Layer, shards: Sequence[Shard], attr: Any, is_bias: bool, dtype: Any = None
) -> Tensor:
    attr = parameters.own_attributes(weight_attributes(attr))
    if not attr:
        raise UsageError("A parallel layer needs its weight: weight_attr cannot be False.")
    is_split = any(shard.is_split for shard in shards)
    if is_split and not isinstance(attr.initializer, nn.initializer.Constant):
        if not paddle.in_dynamic_mode():
            raise UnsupportedError("Build tensor-parallel layers in dynamic mode.")
        default = parameters.default_weight_initializer()
        attr.initializer = _SliceOfWhole(attr.initializer or default, shards)
    with weight_stream():
        shape = list(local_shape(shards))
        return layer.create_parameter(shape, attr, dtype or paddle.get_default_dtype(), is_bias)


def create_sharded_parameter(
    layer: nn.Layer, shard: Shard, group: Group | None, attr: Any, is_bias: bool, dtype: Any = None
) -> Tensor:
    """One that is split along the tensor axis alone."""
    parameter = _create(layer, [shard], attr, is_bias, dtype)
    declare_shard(parameter, shard, group)
    return parameter


def split_over(axis: str, layout: Layout) -> Split:
    peers = ParallelGroup(axis=axis)
    return Split(axis, Shard(layout, peers.degree, peers.rank), peers.group)


def create_split_parameter(
    layer: nn.Layer,
    splits: Sequence[Split],
    attr: Any,
    summed: Sequence[str] = (),
    dtype: Any = None,
) -> Tensor:
    parameter = _create(layer, [split.shard for split in splits], attr, False, dtype)
    declare_splits(parameter, splits, summed)
    return parameter
