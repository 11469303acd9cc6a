"""Arrays for the tests of context, expert, pipeline and 2-D parallelism."""

import numpy as np
import paddle

import vendor_layers as vl


def draw(*shape, seed=0):
    """Values that float32 holds exactly, as float64."""
    return np.random.default_rng(seed).normal(size=shape).astype("float32").astype("float64")


def leaf(values, dtype="float32"):
    return paddle.to_tensor(np.ascontiguousarray(values, dtype), stop_gradient=False)


def cut(values, axis, degree, rank):
    return np.array_split(values, degree, axis)[rank]


def assert_close(actual, expected, tolerance=2e-5, whole=None):
    assert list(actual.shape) == list(expected.shape)
    scale = np.abs(expected if whole is None else whole).max(initial=1e-3)
    np.testing.assert_allclose(actual.numpy(), expected, rtol=0, atol=tolerance * scale)


def calls(operation):
    return vl.explain().to_dict()["operations"][operation]["calls"]
