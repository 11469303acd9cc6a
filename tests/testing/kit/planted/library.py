"""How a fault is declared."""

from typing import NamedTuple

import numpy as np
import paddle

from vendor_layers.backend import Backend
from vendor_layers.tensors import Function
from vendor_layers.testing.kit.arrays import rounded


class Fault(NamedTuple):
    backend: type
    cases: str  # where the kit finds it. Only these run, to save time


FAULTS = {}


def plant(name, cases, **methods):
    assert name not in FAULTS
    FAULTS[name] = Fault(type(name, (Backend,), methods), cases)


def fault(method, cases):
    """The function is the backend's `method`. It gets a dict to keep state in for `self`."""

    def declare(function):
        def call(self, *arguments):
            return function(vars(self).setdefault("state", {}), *arguments)

        plant(function.__name__, f"^{method}-{cases}", **{method: call})
        return function

    return declare


def as_dense(x):
    """What a kernel reads if it takes the address and ignores the strides."""
    if x is None or x.is_contiguous() or min(x.get_strides()) <= 0:
        return x
    strides = [int(np.prod(x.shape[axis + 1 :])) for axis in range(x.ndim)]
    return x.as_strided(x.shape, strides, x.offset)


def bfloat16(x):
    return paddle.to_tensor(rounded(x.numpy(), "bfloat16").astype("float32"))


def overwrite(x, values):
    with paddle.no_grad():
        x.copy_(values, True)


class _Backward(Function):
    def __init__(self, change):
        self.change = change

    def forward(self, x):
        return x.clone(), ()

    def backward(self, saved, grad):
        return [self.change(grad)]


def in_backward(x, change):
    """`x`, with `change` applied to its gradient."""
    return _Backward(change)(x)
