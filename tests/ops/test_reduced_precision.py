"""The operations under `matmul_precision("bfloat16")`, with a stand-in for oneDNN's matmul.

Attention multiplies with the processor's instruction where it has one, and else portably.
"""

import random

import numpy as np
import paddle
import pytest
from onednn_stand_in import StandInOneDnn
from support import draw, tensor, variables

import vendor_layers as vl
from vendor_layers import ops
from vendor_layers.backends.cpu import functions, libraries
from vendor_layers.resolver import resolve
from vendor_layers.testing.kit import cases, worker
from vendor_layers.testing.kit.arrays import drawing, rounded


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(libraries, "load_onednn", StandInOneDnn)
    with variables():
        yield


def test_the_kit_passes_each_operation():
    subjects = [name for name, declared in ops.declarations().items() if declared.may_round]
    for subject in (*subjects, "transformer_block"):
        result = worker.run_case(cases.Case(subject, cases.ROUNDED, "float32"), cases.USUAL)
        assert not result["problems"] and subject in result["ran"], result["call"]


@pytest.mark.parametrize("name", ["attention", "packed_attention", "rotary_attention"])
def test_attention_at_any_size(name):
    operation, chance, errors = ops.declarations()[name], random.Random(0), []
    for seed in range(12):
        most = {"batch": 2, "documents": 3, "key_heads": 2, "group": 2, "pairs": 20}
        sizes = {axis: chance.randint(1, most.get(axis, 140)) for axis in operation.family.axes}
        choose = lambda *options: chance.choice(options)  # noqa: E731
        sample = operation.family.sample(drawing([seed], "bfloat16"), choose, **sizes)
        given = dict(sample.arguments)
        for key, value in given.items():
            if isinstance(value, np.ndarray):
                is_float = value.dtype.kind == "f"
                is_trained = key not in (*sample.constant, "mask")
                given[key] = tensor(value, is_trained) if is_float else paddle.to_tensor(value)
        with vl.matmul_precision("bfloat16"):
            out = operation.function(**given)
        expected, gradients = operation.reference(**sample.arguments)
        out.backward(tensor(grad := draw(*expected.shape)))
        trained = [x for x in given.values() if not getattr(x, "stop_gradient", True)]
        found = out, *(x.grad for x in trained)
        for actual, wanted in zip(found, (expected, *gradients(grad)), strict=False):
            errors.append(np.abs(actual.numpy() - wanted).max() / max(np.abs(wanted).max(), 1))
    assert 1e-4 < max(errors) < operation.tolerances["bfloat16"] and resolve().calls[name]


def test_backward_keeps_only_bfloat16_and_forward_is_not_rounded():
    x, weight, heads = tensor(draw(40, 24)), tensor(draw(24)), tensor(draw(1, 40, 3, 8))
    table, kept = tensor(draw(1, 40, 1, 8), False), []

    def exact():
        return ops.swiglu(x), ops.rms_norm(x, weight), ops.add_rms_norm(x, x, weight)[0]

    def keep(saved):
        kept.append(saved)
        return saved

    expected = exact()
    with vl.matmul_precision("bfloat16"), paddle.autograd.saved_tensors_hooks(keep, lambda x: x):
        found = exact()
        ops.attention(heads, heads, heads)
        ops.rotary_attention(heads, table, table, 1)
    assert all(map(np.array_equal, found, expected))
    large = [saved.dtype for saved in kept if saved.size > 240 and saved.shape != table.shape]
    assert large == [paddle.bfloat16] * 8


@pytest.mark.parametrize("operation", ["swiglu", "rms_norm"])
def test_a_linear_layer_makes_its_input_again_from_the_rounding(operation):
    values, grad = draw(256, 1024), draw(256, 6, seed=1)
    others = [tensor(draw(1024))] * (operation == "rms_norm")
    layer = vl.Linear(1024 if others else 512, 6, bias_attr=False)
    with vl.matmul_precision("bfloat16"):
        outs = [layer(hidden := getattr(ops, operation)(tensor(values), *others)) for _ in "12"]
    outs[0].backward(tensor(grad))
    expected = hidden.numpy().T @ rounded(grad, "bfloat16")
    np.testing.assert_allclose(layer.weight.grad.numpy(), expected, atol=abs(expected).max() / 100)
    with pytest.raises(Exception, match="no second-order gradient under matmul_precision"):
        paddle.grad(outs[1], layer.weight, create_graph=True)


def test_the_checksum_sees_any_change():
    values, kernels = draw(70_013).astype("float32"), libraries.load_kernels()
    changes = [values, -values, values[::-1], np.roll(values, 32768), values * 0]
    for places in ([0], [70_012], [5, 69], [7, 7 + 128], [9, 9 + 32768]):
        changes.append(values * np.where(np.isin(np.arange(len(values)), places), -1, 1))
    digests = [functions.checksum(kernels, tensor(x.copy())) for x in changes]
    assert len(set(digests)) == len(changes)
    assert functions.checksum(kernels, tensor(values)) == digests[0]
