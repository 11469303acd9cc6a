"""What these tests share. They all run in a few launches, and each builds its own mesh."""

import numpy as np
import paddle
import pytest

import vendor_layers as vl
from vendor_layers import mpu

ME, WORLD = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
THREE, FOUR, EIGHT = (pytest.mark.ranks(count, initialize=False) for count in (3, 4, 8))
NPU = pytest.mark.ranks(4, initialize=False, emulate="npu", env={"FLAGS_NPU_MC2": "1"})


def use(tensor=None, pipeline=1, context=1, expert=1, x=None, y=None, seed=0):
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(
        tensor or (x or 1) * (y or 1),
        pipeline,
        context_parallel_size=context,
        expert_parallel_size=expert,
        tp_x=x,
        tp_y=y,
    )
    mpu.model_parallel_manual_seed(seed)


def named(mesh):
    return "-".join(f"{axis}{size}" for axis, size in mesh.items())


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
