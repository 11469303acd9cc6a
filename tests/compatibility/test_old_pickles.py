"""What release 8c93d79 pickled, in one process, still loads and works."""

import importlib
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest

import vendor_layers as vl
from vendor_layers import errors, patching
from vendor_layers.backend import Device, Refusal

PICKLES = pickle.loads(Path(__file__).with_name("pickles-8c93d79.pickle").read_bytes())


def load(name):
    return pickle.loads(PICKLES[name])


@pytest.mark.parametrize("name", [name for name in PICKLES if name.startswith("layer ")])
def test_a_layer_gives_the_output_that_it_gave(name):
    layer, inputs, expected = load(name)
    np.testing.assert_allclose(layer(*inputs).numpy(), expected, atol=1e-6)


def test_every_public_function_and_class_is_todays():
    for path, found in load("names").items():
        module, _, name = path.partition(":")
        assert found is getattr(importlib.import_module(module), name), path


def test_a_cache_goes_on():
    keys, _ = load("cache").append(paddle.zeros([1, 1, 1, 2]), paddle.zeros([1, 1, 1, 2]))
    assert keys[0, :, 0, 0].tolist() == [1, 1, 0]


def test_a_reducer_still_steps_its_model():
    model, reducer = load("reducer")
    model(paddle.ones([1, 4])).sum().backward()
    assert reducer.step(paddle.optimizer.SGD(1.0, list(model.parameters())))
    assert reducer.grad_norm == pytest.approx(20**0.5)


def test_plain_values():
    assert (load("refusal"), load("device")) == (Refusal("why", "remedy"), Device("npu", 1))
    assert load("strategy") == vl.ops.Strategy([], [])
    assert load("shard").layout.parts == (2, 4)
    assert "backend  cpu" in str(load("report"))
    assert isinstance(load("table"), patching.Table)
    assert load("plan").decisions[0].patch.target == "json.dumps"
    assert isinstance(load("errors")[-1], errors.CollectiveError)
