"""Right kernels that round as often as a 16-bit accelerator's do, and sum in the worst order."""

import numpy as np
import paddle

from vendor_layers.backend import Backend, Refusal
from vendor_layers.tensors import Function, dtype_name
from vendor_layers.testing.kit.arrays import rounded, stored, to_array


def load(x):
    return to_array(x).astype("float32")


def store(values, like):
    return paddle.to_tensor(stored(values, dtype_name(like.dtype)))


def narrowed(values, like):
    return rounded(values, dtype_name(like.dtype)).astype("float32")


def one_by_one(values, axis):
    return np.cumsum(values, axis, "float32").take([-1], axis)


class Norm(Function):
    def __init__(self, epsilon):
        self.epsilon = np.float32(epsilon)

    def forward(self, x, weight):
        self.rstd = (one_by_one(load(x) ** 2, -1) / x.shape[-1] + self.epsilon) ** -0.5
        return store(narrowed(load(x) * self.rstd, x) * load(weight), x), (x, weight)

    def backward(self, saved, grad):
        x, weight = saved
        unit, dunit = load(x) * self.rstd, narrowed(load(grad) * load(weight), x)
        dx = self.rstd * (dunit - unit * one_by_one(dunit * unit, -1) / x.shape[-1])
        dweight = one_by_one((load(grad) * narrowed(unit, x)).reshape(-1, x.shape[-1]), 0)[0]
        return store(dx, x), store(dweight, weight)


class Flash(Function):
    """The weights are rounded for each product, and backward starts from the rounded output."""

    def __init__(self, bias, scale):
        self.bias, self.scale = bias, np.float32(scale)

    def forward(self, query, key, value):
        self.group = query.shape[2] // key.shape[2]
        self.q = load(query).swapaxes(1, 2)
        self.k, self.v = (load(x).repeat(self.group, 2).swapaxes(1, 2) for x in (key, value))
        scores = self.q @ self.k.swapaxes(2, 3) * self.scale + self.bias
        peak = scores.max(-1, keepdims=True)
        weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        total = np.maximum(one_by_one(weights, -1), 1)
        self.weights, self.out = weights / total, narrowed(weights, query) @ self.v / total
        return store(self.out.swapaxes(1, 2), query), ()

    def backward(self, saved, grad):
        dout = load(grad).swapaxes(1, 2)
        along = (dout * narrowed(self.out, grad)).sum(-1, keepdims=True)
        dscores = narrowed(self.weights * (dout @ self.v.swapaxes(2, 3) - along), grad)
        dkey = dscores.swapaxes(2, 3) @ self.q * self.scale
        dvalue = narrowed(self.weights, grad).swapaxes(2, 3) @ dout
        shared = [x.reshape(len(x), -1, self.group, *x.shape[2:]).sum(2) for x in (dkey, dvalue)]
        return [store(x.swapaxes(1, 2), grad) for x in (dscores @ self.k * self.scale, *shared)]


class Honest(Backend):
    def rms_norm(self, x, weight, epsilon):
        return Norm(epsilon)(x, weight)

    def attention(self, query, key, value, causal, mask, scale):
        if mask is not None and not mask.stop_gradient:
            return Refusal("the mask gets no gradient")
        bias = np.float32(0)
        if mask is not None:
            bias = np.log(load(mask)) if mask.dtype == paddle.bool else load(mask)
        if causal:
            queries, keys = query.shape[1], key.shape[1]
            bias = bias + np.log(np.tri(queries, keys, keys - queries, "float32"))
        return Flash(bias, scale)(query, key, value)
