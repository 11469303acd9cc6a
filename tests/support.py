"""What the checks that run on ranks share."""

import contextlib
import functools
import os
import pickle
import types

import numpy as np
import paddle

from vendor_layers import mpu, ops, resolver
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import shard_of
from vendor_layers.testing.kit import reference as layer_references

# Every dense float64 reference, by the name of its layer or operation.
reference = types.SimpleNamespace(
    **vars(layer_references), **{name: op.reference for name, op in ops.declarations().items()}
)


def degree():
    return mpu.get_tensor_model_parallel_world_size()


def rank():
    return mpu.get_tensor_model_parallel_rank()


def draw(*shape, seed=0):
    """Float64 values that float32 holds exactly, alike on every rank."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return values.astype("float32").astype("float64")


def tensor(values, trained=True, dtype="float32"):
    return paddle.to_tensor(np.asarray(values).astype(dtype), stop_gradient=not trained)


def share(values, axis):
    return np.array_split(values, degree(), axis)[rank()]


def close(actual, expected, tolerance=1e-5):
    actual = actual.astype("float64").numpy() if isinstance(actual, paddle.Tensor) else actual
    assert np.shape(actual) == np.shape(expected)
    scale = np.abs(expected).max(initial=0) or 1
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def from_all(values, group=None):
    """Every rank's value, through Paddle's collectives and not ours."""
    group = group or ParallelGroup().group
    if group is None or group.nranks == 1:
        return [values]

    def gather(array):  # all_gather_object stacks uint8, for which Ascend has no kernel
        parts = []
        paddle.distributed.all_gather(parts, paddle.to_tensor(array, "int32"), group)
        return [part.numpy() for part in parts]

    mine = np.frombuffer(pickle.dumps(values), "uint8")
    padded = np.pad(mine, (0, np.max(gather([len(mine)])) - len(mine)))
    return [pickle.loads(part.astype("uint8").tobytes()) for part in gather(padded)]


def whole(parameter, values=None):
    """The whole of a parameter, or of `values` that are split as it is."""
    values = (parameter if values is None else values).numpy()
    shard = shard_of(parameter)
    return shard.layout.merge(from_all(values)) if shard.is_split else values


def fill(parameter, values):
    """Give a parameter its shard of `values`."""
    shard = shard_of(parameter)
    mine = shard.layout.take(values, shard.degree, shard.rank)
    if mine.size:
        with paddle.no_grad():
            parameter.copy_(paddle.to_tensor(mine).astype(parameter.dtype), False)


@contextlib.contextmanager
def variables(**values):
    """Choose the backend afresh under these environment variables."""
    previous = dict(os.environ)
    os.environ.update(values)
    resolver.reset()
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(previous)
        resolver.reset()


def on_both_cpu_backends(check):
    @functools.wraps(check)
    def both(*args, **kwargs):
        for name in ("cpu", "native"):
            with variables(VENDOR_LAYERS_BACKEND=name):
                assert resolver.resolve().backend.name == name
                try:
                    check(*args, **kwargs)
                except Exception as error:
                    raise AssertionError(f"with the {name} backend") from error

    return both
