"""Quantised layers, against Paddle's own layers with weights that a plain loop has rounded."""

import copy
import itertools

import numpy as np
import paddle
import plain_models as plain
import pytest
from adapted_models import rounded, rounded_model
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn
from paddle.distributed import fleet
from support import close, draw, from_all, on_both_cpu_backends, rank, tensor, whole

import vendor_layers as vl
from vendor_layers import checkpoint, mpu
from vendor_layers.cli import main
from vendor_layers.core import quant_formats
from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.parallel.tensor.quantized_weight import Encoding

KINDS = pytest.mark.parametrize("kind", quant_formats.KINDS)


@KINDS
@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(("sequence_parallel", "tied"), [(False, True), (True, False)])
@on_both_cpu_backends
def test_outputs_and_gradients_at_any_degree(kind, sequence_parallel, tied):
    dense = rounded_model(kind, tied=tied)
    model = vl.quantize(plain.split(sequence_parallel, tied=tied), kind)
    reducer = mpu.GradientReducer(model)
    close(plain.backward(model), plain.backward(dense))
    reducer.finish()
    if vl.explain().backend == "cpu":
        assert plain.calls("quantized_matmul") == 2 * 9
    theirs = dict(dense.named_parameters())
    trained = {name: p for name, p in model.named_parameters() if not p.stop_gradient}
    assert set(trained) == {name for name, p in theirs.items() if p.ndim == 1}
    for name, parameter in trained.items():
        close(whole(parameter, parameter.grad), theirs[name].grad.numpy())
    close(plain.logits(copy.deepcopy(model)), plain.logits(dense).numpy())


@KINDS
def test_plain_layers_become_ours_and_give_second_order_gradients(kind):
    options = {"tied": False, "padding": 3}
    model = vl.quantize(plain.build(**options), kind)
    close(plain.logits(model), plain.logits(rounded_model(kind, **options)).numpy())
    layer, x = model.blocks[0].down, tensor(draw(3, plain.INNER))
    weight = layer(paddle.eye(plain.INNER)).numpy()
    (slope,) = paddle.grad(layer(x).square().sum(), x, create_graph=True)
    close(paddle.grad(slope.sum(), x)[0], np.ones((3, 1)) * 2 * (weight @ weight.T).sum(0))


@KINDS
@pytest.mark.ranks(3)
def test_fleets_layers_become_ours(kind):
    mpu.model_parallel_manual_seed(0)
    layers = fleet.meta_parallel
    model = nn.Sequential(
        layers.VocabParallelEmbedding(6, 9),
        layers.ColumnParallelLinear(9, 12, has_bias=False, gather_output=False),
        layers.RowParallelLinear(12, 5, has_bias=False, input_is_parallel=True),
    )
    table, first, second = (
        np.concatenate(from_all(layer.weight.numpy()), axis)
        for layer, axis in zip(model, (0, 1, 0), strict=True)
    )
    expected = rounded(table, kind) @ rounded(first.T, kind).T @ rounded(second.T, kind).T
    close(vl.quantize(model, kind)(paddle.arange(6)), expected)


@given(
    st.sampled_from(["int8", "nf4"]),
    st.tuples(st.integers(1, 150), st.sampled_from([1, 7, 32, 64, 77, 128, 200])),
    st.sampled_from([0, 1]),
    st.integers(1, 5),
)
def test_every_shard_holds_a_slice_of_the_whole(kind, shape, axis, degree):
    rows, layout, shards = draw(*shape).astype("float32"), Layout(shape, axis), []
    for place in range(degree):
        encoding = Encoding(kind, shard := Shard(layout, degree, place), paddle.float32, False)
        encoding.scales = np.empty((shard.shape[0], quant_formats.scales_in_a_row(kind, shape[1])))
        held, scales = encoding.encode(lambda start, stop: rows[start:stop])
        encoding.scales = paddle.to_tensor(scales)
        shards.append(encoding.decode(paddle.to_tensor(held)).numpy())
    # A value halfway between two levels may take either, so compare how far each has moved.
    moved = abs(layout.merge(shards) - rows), abs(rounded(rows, kind) - rows)
    np.testing.assert_allclose(*moved, rtol=0, atol=1e-6 * abs(rows).max())


def lazy(kind, is_split=True):
    with paddle.LazyGuard():
        model = plain.Model(tied=False)
    return vl.quantize(vl.parallelize(model, plain.plan()) if is_split else model, kind)


def held(model):
    return [parameter.numpy().tobytes() for parameter in model.parameters()]


@KINDS
@pytest.mark.ranks(3)
def test_a_lazy_model_loads_or_starts_straight_in_that_form(kind):
    expected, loaded, drawn = vl.quantize(plain.split(tied=False), kind), lazy(kind), lazy(kind)
    assert not loaded.embed.weight._is_initialized()
    checkpoint.load(plain.build(tied=False).state_dict(), loaded)
    paddle.seed(0)
    for parameter in drawn.parameters():
        parameter.initialize()
    assert held(loaded) == held(drawn) == held(expected)


@KINDS
@pytest.mark.ranks(3)
def test_a_checkpoint_keeps_every_code_at_every_degree(kind, shared_path):
    model = vl.quantize(plain.split(tied=False), kind)
    checkpoint.save(shared_path / "a", model)
    if rank() == 0:
        assert (
            main(["reshard", *map(str, (shared_path / "a", shared_path / "b")), "--degree=2"]) == 0
        )
    from_all(None)
    alone, floats = vl.quantize(plain.build(tied=False), kind), rounded_model(kind, tied=False)
    for folder, expected in itertools.product("ab", (model, alone)):
        checkpoint.load(shared_path / folder, again := lazy(kind, expected is model))
        assert held(again) == held(expected)
    checkpoint.load(shared_path / "b", decoded := plain.split(tied=False))
    close(plain.logits(decoded), plain.logits(floats).numpy())


@pytest.mark.parametrize(("kind", "share"), [("bfloat16", 0.5), ("int8", 0.252), ("nf4", 0.141)])
def test_nothing_else_stays_resident(kind, share):
    layer = vl.quantize(nn.Linear(512, 256, bias_attr=False), kind)
    size = sum(int(t.size) * t.element_size() for t in layer.state_dict().values())
    assert size <= share * 4 * 512 * 256


@pytest.mark.parametrize("kind", ["int8", "nf4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_does_not_become_finite(kind, value):
    layer = nn.Linear(4, 3, nn.initializer.Assign(np.pad([[value]], ((0, 3), (0, 2)))))
    assert not np.isfinite(vl.quantize(layer, kind)(paddle.ones([1, 4])).numpy()[0, 0])


def test_mistakes_are_named_before_anything_changes():
    class Own(nn.Linear):
        def forward(self, x):
            return x @ self.weight

    model = nn.Sequential(nn.Linear(4, 4), Own(4, 4))
    with pytest.raises(UsageError, match="one of bfloat16, int8, nf4"):
        vl.quantize(model, "int4")
    with pytest.raises(UnsupportedError, match="1 is a Own"):
        vl.quantize(model, "int8")
    with pytest.raises(UsageError, match="'2' in skip matches no layer"):
        vl.quantize(model, "int8", skip="2")
    assert model[0].weight.dtype == paddle.float32
    vl.quantize(model, "int8", skip="1")
    with pytest.raises(UsageError, match="int8 already"):
        vl.quantize(model, "nf4", skip="1")
    model[0].weight.stop_gradient = False
    with pytest.raises(UsageError, match="cannot be trained"):
        model(paddle.ones([1, 4]))
