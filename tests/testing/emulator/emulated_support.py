"""Helpers for the scripts that run on emulated ranks."""

import numpy as np
import paddle
from paddle.distributed import fleet

TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
FLOATS = ("float32", "float16", "bfloat16")


def values(*shape, seed=0):
    """The same on every rank, and exact in every float type."""
    return np.random.default_rng([seed, *shape]).integers(-32, 33, shape) / 32


def tensor(array, dtype="float32", grad=False):
    result = paddle.to_tensor(np.ascontiguousarray(array)).astype(dtype)
    result.stop_gradient = not grad
    return result


def assert_close(actual, expected, dtype="float32"):
    assert actual.dtype == getattr(paddle, dtype), actual.dtype
    assert tuple(actual.shape) == np.shape(expected), (actual.shape, np.shape(expected))
    error = TOLERANCES.get(dtype, 0) * np.abs(expected).max()
    np.testing.assert_allclose(actual.astype("float64").numpy(), expected, rtol=0, atol=error)


def assert_differentiates(function, reference, arrays, dtype):
    """Compares values, and gradients along random directions, with a float64 NumPy function."""
    inputs = [tensor(array, dtype, grad=True) for array in arrays]
    output, expected = function(*inputs), reference(*arrays)
    assert_close(output, expected, dtype)
    weights = values(*expected.shape, seed=9)
    output.backward(tensor(weights, dtype))
    for index, array in enumerate(arrays):
        step = np.random.default_rng(index).normal(size=array.shape) * 1e-6
        above, below = (
            reference(*arrays[:index], array + sign * step, *arrays[index + 1 :])
            for sign in (1, -1)
        )
        assert inputs[index].grad.place.is_custom_place() == output.place.is_custom_place()
        terms = inputs[index].grad.astype("float64").numpy() * step
        error = abs(terms.sum() - ((above - below) / 2 * weights).sum())
        assert error <= TOLERANCES[dtype] * np.linalg.norm(terms), (index, dtype)


def tensor_group():
    return fleet.get_hybrid_communicate_group().get_model_parallel_group()


def new_world_group():
    """For a test that leaves its group unusable."""
    group = paddle.distributed.new_group(list(range(paddle.distributed.get_world_size())))
    paddle.distributed.barrier(group)
    return group


def shard(array, axis):
    group = tensor_group()
    return array if axis is None else np.split(array, group.nranks, axis)[group.rank]


def assert_parallel_linear(layer, weight_axis, input_axis, output_axis, dtype="float32"):
    """Compares an 8-to-12 layer with the dense one. The axes say how each tensor is split."""
    x, weight, bias, grad = values(4, 2, 8), values(8, 12), values(12), values(4, 2, 12)
    bias_axis = 0 if weight_axis == 1 else None
    layer.to(dtype=dtype)
    paddle.assign(tensor(shard(weight, weight_axis), dtype), layer.weight)
    paddle.assign(tensor(shard(bias, bias_axis), dtype), layer.bias)
    given = tensor(shard(x, input_axis), dtype, grad=True)
    output = layer(given)
    assert_close(output, shard(x @ weight + bias, output_axis), dtype)
    output.backward(tensor(shard(grad, output_axis), dtype))
    assert_close(given.grad, shard(grad @ weight.T, input_axis), dtype)
    weight_grad = np.einsum("sbi,sbo->io", x, grad)
    assert_close(layer.weight.grad, shard(weight_grad, weight_axis), dtype)
    # A sequence-parallel row layer's bias sees only this rank's tokens.
    seen = shard(grad, 0) if output_axis == 0 else grad
    assert_close(layer.bias.grad, shard(seen.sum((0, 1)), bias_axis), dtype)
