"""Records what passes in and out of each layer in one forward and backward."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from vendor_layers.paddle_internals.autograd import before_gradient
from vendor_layers.tensors.dtypes import widened


class Point(NamedTuple):
    """One tensor at a layer's "input" or "output". The model itself has the name ""."""

    layer: str
    side: str
    call: int
    position: int

    def __str__(self) -> str:
        return f"the {self.side} of " + (f"layer {self.layer}" if self.layer else "the model")

    def is_inside(self, layer: str) -> bool:
        return self.layer != layer and (not layer or self.layer.startswith(f"{layer}."))


def floating(values: Any) -> list[Tensor]:
    leaves = paddle.utils.flatten(values)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def to_array(x: Tensor) -> np.ndarray:
    return widened(x.detach().cpu()).numpy()


class Trace:
    """`values` are in the order of forward. `gradients` are in that of backward, and hold None
    under a parameter's name to mark its turn."""

    def __init__(self, model: nn.Layer) -> None:
        self.values: dict[Point, np.ndarray] = {}
        self.gradients: dict[Point | str, np.ndarray | None] = {}
        self._calls: Counter[tuple[str, str]] = Counter()
        for name, layer in model.named_sublayers(include_self=True):
            layer.register_forward_pre_hook(functools.partial(self._record, name, "input"))
            layer.register_forward_post_hook(functools.partial(self._record, name, "output"))
        for name, parameter in model.named_parameters():
            if not parameter.stop_gradient:
                before_gradient(parameter, functools.partial(self._note_turn, name))

    def _record(self, name: str, side: str, layer: nn.Layer, *passed: Any) -> None:
        self._calls[name, side] += 1
        for position, x in enumerate(floating(passed[-1])):
            point = Point(name, side, self._calls[name, side], position)
            self.values[point] = to_array(x)
            if not x.stop_gradient and side == "output":
                before_gradient(x, functools.partial(self._record_gradient, point))

    def _record_gradient(self, point: Point, grad: Tensor) -> None:
        self.gradients[point] = to_array(grad)

    def _note_turn(self, name: str, grad: Tensor) -> None:
        self.gradients[name] = None
