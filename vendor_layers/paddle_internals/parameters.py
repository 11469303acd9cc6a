"""How Paddle makes parameters and keeps them in layers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.base import initializer
from paddle.base.framework import EagerParamBase
from paddle.distributed.communication.group import Group, _GroupManager

from vendor_layers.errors import UsageError

Parameter = EagerParamBase
_OPTIMIZER_SETTINGS = "trainable", "optimize_attr", "regularizer", "do_model_average", "need_clip"


def own_attributes(attr: Any) -> Any:
    """A `ParamAttr` that may be changed, from whatever `weight_attr` takes; False for none."""
    return copy.copy(paddle.ParamAttr._to_attr(attr))


def default_weight_initializer(fan_in: int | None = None, fan_out: int | None = None) -> Any:
    return initializer._global_weight_initializer() or nn.initializer.XavierUniform(fan_in, fan_out)


def initialize_from(parameter: Tensor, values: Tensor) -> None:
    """Give a parameter that has no memory yet that of `values`."""
    values._share_underline_tensor_to(parameter)


def after_gradient(parameter: Tensor, hook: Callable[[], None]) -> None:
    """Call `hook` after each addition to its `grad`, even if it is frozen now."""
    is_frozen, parameter.stop_gradient = parameter.stop_gradient, False
    parameter._register_backward_hook(hook)
    parameter.stop_gradient = is_frozen


def parameter_table(layer: nn.Layer) -> dict[str, Tensor | None]:
    """The layer's own table of parameters, in which any tensor may be put."""
    return layer._parameters


def set_parameter_table(layer: nn.Layer, table: dict[str, Tensor | None]) -> None:
    vars(layer)["_parameters"] = table


def share_parameter_table(layer: nn.Layer, source: nn.Layer) -> None:
    layer._parameters = source._parameters


def reduced(parameter: Tensor) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    """A function and its arguments, which can be pickled and which make the parameter again."""
    if 0 not in parameter.shape and not parameter._is_initialized():
        raise UsageError(f"{parameter.name} has no values to pickle yet. Load the model first.")
    settings = {name: getattr(parameter, name) for name in _OPTIMIZER_SETTINGS}
    place = str(parameter.place).removeprefix("Place(").removesuffix(")")
    return _rebuilt, (parameter.numpy(), place, settings)


def _rebuilt(values: np.ndarray, place: str, settings: dict[str, Any]) -> Tensor:
    """It takes a new name, since an optimizer keeps its state by name."""
    tensor = paddle.to_tensor(values, place=place)
    parameter = Parameter(tensor.shape, tensor.dtype, **settings)
    parameter._set_impl(tensor)
    parameter.stop_gradient = not settings["trainable"]
    return parameter


def pickled_group(group: Group | None) -> Any:
    """What unpickles as `group` in a process that has it, and as None in any other."""
    return None if group is None else _GroupReference(group)


class _GroupReference:
    def __init__(self, group: Group) -> None:
        self._identity = group.id, list(group.ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        return _running_group, self._identity


def _running_group(number: int, ranks: list[int]) -> Group | None:
    group = _GroupManager.group_map_by_id.get(number)
    return group if group is not None and list(group.ranks) == ranks else None
