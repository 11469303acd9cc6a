"""The norms of `ops` as layers. Users reach them as `ops.RMSNorm` and `ops.LayerNorm`."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.core.layout import whole_number
from vendor_layers.mesh.records import mark_partial
from vendor_layers.ops import layer_norm, rms_norm
from vendor_layers.resolver import resolve


class RMSNorm(nn.Layer):
    """`rms_norm` with a weight that starts at 1.

    Args:
        sequence_parallel: Give the weight Paddle's mark of that name, as its hooks need. Our own
            steps find out for themselves that a norm sees only this rank's tokens or heads.
    """

    def __init__(
        self,
        hidden_size: int,
        epsilon: float = 1e-6,
        weight_attr: Any = None,
        *,
        sequence_parallel: bool = False,
    ) -> None:
        resolve()  # first, since it may move Paddle to another device
        super().__init__()
        self.epsilon = epsilon
        self.weight = self.create_parameter(
            [whole_number("hidden_size", hidden_size)],
            weight_attr,
            paddle.get_default_dtype(),
            default_initializer=nn.initializer.Constant(1.0),
        )
        if sequence_parallel:
            mark_partial(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.epsilon)

    def extra_repr(self) -> str:
        return f"hidden_size={math.prod(self.weight.shape)}, epsilon={self.epsilon}"


class LayerNorm(nn.Layer):
    """`layer_norm` with a weight that starts at 1 and a bias at 0. An attr of False leaves it out.

    Args:
        sequence_parallel: As for `RMSNorm`.
    """

    def __init__(
        self,
        hidden_size: int,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        *,
        sequence_parallel: bool = False,
    ) -> None:
        resolve()  # first, since it may move Paddle to another device
        super().__init__()
        self.hidden_size, self.epsilon = whole_number("hidden_size", hidden_size), epsilon
        shape, dtype = [self.hidden_size], paddle.get_default_dtype()
        ones = nn.initializer.Constant(1.0)
        self.weight = self.create_parameter(shape, weight_attr, dtype, default_initializer=ones)
        self.bias = self.create_parameter(shape, bias_attr, dtype, is_bias=True)
        for parameter in self.parameters() if sequence_parallel else ():
            mark_partial(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.epsilon)

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, epsilon={self.epsilon}"
