"""The script of an emulated XPU rank."""

import sys

import numpy as np
import paddle
import paddle_xpu
import pytest
from emulated_support import (
    assert_close,
    assert_differentiates,
    assert_parallel_linear,
    run_checks,
    shard,
    start_fleet,
    tensor,
    values,
)
from paddle_xpu.layers import nn
from paddle_xpu_nn import xpu_rms_norm


def check_layers_match_the_dense_one():
    assert_parallel_linear(nn.Linear(8, 12), None, None, None)
    for whole, axis in ((True, None), (False, 2)):
        column = nn.ColumnParallelLinear(8, 12, has_bias=True, gather_output=whole)
        assert_parallel_linear(column, 1, None, axis)
        row = nn.RowParallelLinear(8, 12, input_is_parallel=not whole)
        assert_parallel_linear(row, 0, axis, None)
    assert (paddle_xpu.calls["Linear"], paddle_xpu.calls["RowParallelLinear"]) == (1, 2)


def check_sequence_layers_match_the_dense_one():
    layers = nn.sequence_parallel
    assert not hasattr(layers, "ColumnSequenceParallelLinear")
    column = layers.XPUColumnSequenceParallelLinear(8, 12, has_bias=True, gather_output=False)
    assert_parallel_linear(column, 1, 0, 2)
    row = layers.XPURowSequenceParallelLinear(8, 12, input_is_parallel=True)
    assert_parallel_linear(row, 0, 2, 0)


def check_constructors_keep_paddles_limits():
    with pytest.raises(AssertionError, match="divisible"):
        nn.ColumnParallelLinear(8, 13)
    with pytest.raises(TypeError, match="granularity"):
        nn.RowParallelLinear(8, 12, granularity=2)


def check_parallel_matmul():
    x, table, grad = values(3, 8), values(12, 8), values(3, 12)
    given, weight = tensor(x, grad=True), tensor(shard(table, 0), grad=True)
    weight.is_distributed = True
    logits = nn.parallel_matmul()(given, weight, transpose_y=True, tensor_parallel_output=False)
    logits.backward(tensor(grad))
    assert_close(logits, x @ table.T)
    assert_close(given.grad, grad @ table)
    assert_close(weight.grad, shard(grad.T @ x, 0))


def check_xpu_rms_norm():
    assert_differentiates(
        lambda x, weight: xpu_rms_norm(x, weight, 1e-6)[0],
        lambda x, weight: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight,
        [values(3, 8), values(8)],
        "float32",
    )
    assert paddle_xpu.calls["xpu_rms_norm"] == 1


if __name__ == "__main__":
    start_fleet(tensor_degree=paddle.distributed.get_world_size())
    run_checks(sys.modules[__name__])
