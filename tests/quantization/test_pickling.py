"""A pickled model is the model: quantised, adapted, tied and marked as it was."""

import pickle

import paddle
import plain_models as plain
import pytest
from paddle import nn
from support import close, draw, fill

import vendor_layers as vl
from vendor_layers import lora, mpu
from vendor_layers.core import quant_formats
from vendor_layers.errors import UsageError
from vendor_layers.mesh.records import record_of

pytestmark = pytest.mark.skipif(
    paddle.Tensor.__reduce_ex__ is object.__reduce_ex__, reason="This Paddle pickles no tensor"
)


def again(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("kind", [None, *quant_formats.KINDS])
@pytest.mark.parametrize("tied", [False, True])
def test_a_quantised_and_adapted_model_trains_and_merges_alike(kind, tied):
    model = plain.split(tied=tied)
    lora.attach(vl.quantize(model, kind) if kind else model, ["q_proj", "down"])
    for parameter in model.parameters():
        if not parameter.stop_gradient:
            fill(parameter, draw(*parameter.shape) / 4)
    expected = plain.backward(model)
    twin = again(again(model))
    close(plain.backward(twin), expected, 0)
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        assert (ours.dtype, ours.stop_gradient) == (theirs.dtype, theirs.stop_gradient)
        if theirs.trainable:
            close(ours.grad, theirs.grad.numpy(), 0)
    close(plain.logits(lora.merge(twin)), expected)


def test_marks_and_the_optimizers_settings_come_back():
    attr = paddle.ParamAttr(learning_rate=0.5, need_clip=False)
    model = nn.Sequential(vl.ColumnParallelLinear(4, 4, attr, True), nn.LayerNorm(4))
    mpu.mark_partial_gradient(model[1].weight)
    model[0].bias.no_sync = True
    twin = again(model)
    assert twin[0].weight.optimize_attr == {"learning_rate": 0.5}
    assert not twin[0].weight.need_clip and twin[0].bias.no_sync
    assert twin[1].weight.sequence_parallel
    assert not {p.name for p in twin.parameters()} & {p.name for p in model.parameters()}


@pytest.mark.ranks(3)
def test_a_shard_keeps_its_layout_and_its_group():
    weights = plain.split().state_dict()
    for name, twin in again(weights).items():
        assert record_of(twin) == record_of(weights[name])
        close(twin, weights[name].numpy(), 0)


def test_a_lazy_model_is_refused():
    with paddle.LazyGuard():
        layer = vl.quantize(vl.Linear(4, 4), "int8")
    with pytest.raises(UsageError, match="no values to pickle"):
        pickle.dumps(layer)
