"""How Paddle makes parameters and keeps them in layers."""

from __future__ import annotations

import copy
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.base import initializer
from paddle.base.framework import EagerParamBase

Parameter = EagerParamBase


def own_attributes(attr: Any) -> Any:
    """A `ParamAttr` that may be changed, from whatever `weight_attr` takes; False for none."""
    return copy.copy(paddle.ParamAttr._to_attr(attr))


def default_weight_initializer(fan_in: int | None = None, fan_out: int | None = None) -> Any:
    return initializer._global_weight_initializer() or nn.initializer.XavierUniform(fan_in, fan_out)


def initialize_from(parameter: Tensor, values: Tensor) -> None:
    """Give a parameter that has no memory yet that of `values`."""
    values._share_underline_tensor_to(parameter)


def parameter_table(layer: nn.Layer) -> dict[str, Tensor | None]:
    """The layer's own table of parameters, in which any tensor may be put."""
    return layer._parameters


def share_parameter_table(layer: nn.Layer, source: nn.Layer) -> None:
    layer._parameters = source._parameters
