"""`mpu.checkpoint` when the second run is not the first."""

import random

import numpy as np
import paddle
import psutil
import pytest
from paddle import nn
from support import close, draw, tensor

import vendor_layers as vl
from vendor_layers import mpu


class Block(nn.Layer):
    """Its adapters start at zero, so the choice between them shows in no output."""

    def __init__(self):
        super().__init__()
        zero = nn.initializer.Constant(0.0)
        self.base, self.dropout = vl.Linear(4, 4), nn.Dropout(0.5)
        self.adapters = nn.LayerList(vl.Linear(4, 4, zero) for _ in range(2))
        self.active, self.gain, self.activation = 0, 1.0, paddle.tanh

    def forward(self, x):
        return self.activation(
            self.dropout(self.base(x)) * self.gain + self.adapters[self.active](x)
        )


CHANGES = {
    "other parameters": lambda block: setattr(block, "active", 1),
    "other values": lambda block: setattr(block, "gain", 1.001),
    "other operations": lambda block: setattr(block, "activation", paddle.sin),
    "other (values|operations)": lambda block: block.eval(),
    "gave other": lambda block: block.base.bias.set_value(np.ones(4, "float32")),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("message", CHANGES)
def test_a_change_since_forward_is_refused_before_any_gradient(message, nested):
    block = Block()
    function = (lambda x: mpu.checkpoint(block, x) * 2) if nested else block
    loss = mpu.checkpoint(function, tensor(draw(8, 4))).sum()
    CHANGES[message](block)
    with pytest.raises(OSError, match=message):
        loss.backward()
    assert all(parameter.grad is None for parameter in block.parameters())


@pytest.mark.parametrize(
    ("bias", "dtype"), [(-np.inf, "float32"), (-1e9, "float32"), (0, "bfloat16")]
)
def test_a_change_shows_beside_masked_outputs_and_in_16_bits(bias, dtype):
    gain, mask = [1.0], tensor(np.array([0, 0, 0, bias]), False)
    out = mpu.checkpoint(lambda x: (x * gain[0] + mask).astype(dtype), tensor(draw(3, 4)))
    gain[0] = 1.02
    with pytest.raises(OSError, match="other values"):
        out.astype("float32")[:, 0].sum().backward()


def test_draws_from_pythons_and_numpys_streams_are_repeated():
    def function(x):
        return x * random.random() * np.random.random()

    x = tensor(np.ones(3))
    out = mpu.checkpoint(function, x)
    state = random.getstate()
    out.sum().backward()
    close(x.grad, out.numpy())
    assert random.getstate() == state


def test_a_generator_of_its_own_is_refused():
    own = np.random.default_rng(0)
    with pytest.raises(OSError, match="other values"):
        mpu.checkpoint(lambda x: x * own.random(), tensor(np.ones(3))).sum().backward()


def test_temporaries_and_nested_calls_are_no_change():
    layer, kept = vl.Linear(4, 4), []

    def function(x):
        kept.append(tensor(np.ones(4)))  # a new leaf, at a new address, in each run
        return mpu.checkpoint(layer, x * kept[-1])

    mpu.checkpoint(function, tensor(draw(3, 4))).sum().backward()
    close(layer.weight.grad, np.outer(draw(3, 4).sum(0), np.ones(4)))


@pytest.mark.parametrize("inner", [paddle.tanh, vl.Linear(4, 4)])
def test_a_tensor_that_leaves_by_the_side_is_refused(inner):
    kept = []
    out = mpu.checkpoint(lambda x: kept.append(inner(x)) or x * 2, tensor(draw(3, 4)))
    with pytest.raises(OSError, match="another way than its result"):
        (out.sum() + kept[0].sum()).backward()


class KeepsItsOutput(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        context.y = paddle.tanh(x)
        context.save_for_backward(context.y)
        return context.y

    @staticmethod
    def backward(context, grad):
        return grad * (1 - context.y**2)


@pytest.mark.parametrize("step", [paddle.tanh, KeepsItsOutput.apply])
def test_forward_keeps_no_activation(step):
    def function(x):
        for _ in range(20):
            x = step(x)
        return x

    process, x = (
        psutil.Process(),
        tensor(np.ones((2**12, 2**11))),
    )  # 32 MB, which is given back at once
    before = process.memory_info().rss
    out = mpu.checkpoint(function, x)
    assert not out.stop_gradient and process.memory_info().rss - before < 4 * 2**25
