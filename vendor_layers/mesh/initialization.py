"""A shard starts as a slice of one whole, so that one seed serves every degree."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.layout import Shard
from vendor_layers.mesh.collectives import take_shard
from vendor_layers.mesh.random import weight_stream
from vendor_layers.mesh.records import declare_shard
from vendor_layers.paddle_internals import parameters
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.operators import kernel_dtypes
from vendor_layers.resolver import resolve


class _SliceOfWhole(nn.initializer.Initializer):
    """Draws the whole tensor and keeps a shard, so that one seed serves every degree."""

    def __init__(self, inner: Any, shard: Shard) -> None:
        super().__init__()
        self._inner = inner
        self._shard = shard

    def forward(self, parameter: Tensor, block: Any = None) -> None:
        layout = self._shard.layout
        with paddle.no_grad():
            whole = parameters.Parameter(list(layout.shape), parameter.dtype)
            self._inner(whole, block)
            if tuple(whole.shape) == layout.shape:
                piece = take_shard(whole.detach(), self._shard, layout.axis or 0)
            elif tuple(whole.shape) == self._shard.shape:
                piece = whole  # values assigned for this rank alone, as Paddle's layers take them
            else:
                raise UsageError(
                    f"The initializer gives shape {list(whole.shape)}. Give the whole weight, "
                    f"{list(layout.shape)}, or this rank's shard, {list(self._shard.shape)}."
                )
        parameters.initialize_from(parameter, piece)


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


def create_sharded_parameter(
    layer: nn.Layer, shard: Shard, group: Group | None, attr: Any, is_bias: bool
) -> Tensor:
    attr = parameters.own_attributes(weight_attributes(attr))
    if not attr:
        raise UsageError("A parallel layer needs its weight: weight_attr cannot be False.")
    if shard.is_split and not isinstance(attr.initializer, nn.initializer.Constant):
        if not paddle.in_dynamic_mode():
            raise UnsupportedError("Build tensor-parallel layers in dynamic mode.")
        default = parameters.default_weight_initializer()
        attr.initializer = _SliceOfWhole(attr.initializer or default, shard)
    with weight_stream():
        parameter = layer.create_parameter(
            list(shard.shape), attr, paddle.get_default_dtype(), is_bias
        )
    declare_shard(parameter, shard, group)
    return parameter
