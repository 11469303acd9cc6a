"""A layer decides how to multiply once, and again when something that it depends on changes."""

import copy
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

import vendor_layers as vl
from vendor_layers import backends
from vendor_layers.errors import UsageError

OURS = tuple(str(Path(package.__file__).parent) for package in (vl, backends))


def our_calls(function):
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(OURS):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


# The variable gives it processes of its own, without the patches of other tests' features.
@pytest.mark.ranks(2, env={"VENDOR_LAYERS_STRICT": "0"})
@pytest.mark.parametrize("shape", [[8, 64], [3, 40, 64]])
def test_a_column_layer_makes_few_python_calls(shape):
    layer = vl.ColumnParallelLinear(64, 32, has_bias=True, gather_output=False)
    x = paddle.randn(shape)
    x.stop_gradient = False
    layer(x).sum().backward()
    calls = our_calls(lambda: layer(x).sum().backward())
    assert "run_all_reduce" in calls
    assert "bind_column" not in calls
    assert len(calls) <= 45, calls


def assert_right(layer, x, weight, tolerance=1e-5):
    expected = x.astype("float64").numpy() @ weight
    np.testing.assert_allclose(layer(x).astype("float64").numpy(), expected, atol=tolerance)


@pytest.mark.ranks(2)
def test_a_layer_follows_each_change():
    model = paddle.nn.Sequential(vl.ColumnParallelLinear(64, 32))
    layer, x = model[0], paddle.randn([6, 64])
    weight = layer(paddle.eye(64)).numpy().astype("float64")
    assert_right(layer, x, weight)
    assert_right(layer, x.reshape([2, 3, 64]), weight)
    assert layer(x[:0]).shape == [0, 32]
    assert_right(copy.deepcopy(layer), x, weight)
    with pytest.raises(UsageError, match="The input is float64 but the weight is float32"):
        layer(x.astype("float64"))
    layer.to(dtype="bfloat16")
    assert layer(x.astype("bfloat16")).dtype == paddle.bfloat16
    assert_right(layer, x.astype("bfloat16"), weight, 0.05)
    layer.to(dtype="float32")
    assert_right(layer, x, weight, 0.05)
    vl.quantize(model, "int8")
    assert_right(layer, x, weight, 0.1)
