"""The stand-in for paddle_xpu."""

import numpy as np
import pytest
import ranks
from emulated_support import (
    assert_close,
    assert_differentiates,
    assert_parallel_linear,
    shard,
    tensor,
    values,
)

paddle_xpu = ranks.stand_in("paddle_xpu")
nn = ranks.stand_in("paddle_xpu.layers.nn")
paddle_xpu_nn = ranks.stand_in("paddle_xpu_nn")
pytestmark = pytest.mark.ranks(2, emulate="xpu", devices=[2, 3])


def test_layers_match_the_dense_one():
    assert_parallel_linear(nn.Linear(8, 12), None, None, None)
    for whole, axis in ((True, None), (False, 2)):
        column = nn.ColumnParallelLinear(8, 12, has_bias=True, gather_output=whole)
        assert_parallel_linear(column, 1, None, axis)
        row = nn.RowParallelLinear(8, 12, input_is_parallel=not whole)
        assert_parallel_linear(row, 0, axis, None)
    assert (paddle_xpu.calls["Linear"], paddle_xpu.calls["RowParallelLinear"]) == (1, 2)


def test_sequence_layers_match_the_dense_one():
    layers = nn.sequence_parallel
    assert not hasattr(layers, "ColumnSequenceParallelLinear")
    column = layers.XPUColumnSequenceParallelLinear(8, 12, has_bias=True, gather_output=False)
    assert_parallel_linear(column, 1, 0, 2)
    row = layers.XPURowSequenceParallelLinear(8, 12, input_is_parallel=True)
    assert_parallel_linear(row, 0, 2, 0)


def test_constructors_keep_paddles_limits():
    with pytest.raises(AssertionError, match="divisible"):
        nn.ColumnParallelLinear(8, 13)
    with pytest.raises(TypeError, match="granularity"):
        nn.RowParallelLinear(8, 12, granularity=2)


def test_parallel_matmul():
    x, table, grad = values(3, 8), values(12, 8), values(3, 12)
    given, weight = tensor(x, grad=True), tensor(shard(table, 0), grad=True)
    weight.is_distributed = True
    logits = nn.parallel_matmul()(given, weight, transpose_y=True, tensor_parallel_output=False)
    logits.backward(tensor(grad))
    assert_close(logits, x @ table.T)
    assert_close(given.grad, grad @ table)
    assert_close(weight.grad, shard(grad.T @ x, 0))


def test_xpu_rms_norm():
    assert_differentiates(
        lambda x, weight: paddle_xpu_nn.xpu_rms_norm(x, weight, 1e-6)[0],
        lambda x, weight: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight,
        [values(3, 8), values(8)],
        "float32",
    )
    assert paddle_xpu.calls["xpu_rms_norm"] == 1
