"""A checkpointed function leaves behind what the function itself would."""

import paddle
import pytest
from paddle import nn
from support import close, draw, tensor

import vendor_layers as vl
from vendor_layers import mpu


def directly(function, x):
    return function(x)


def nested(function, x):
    return mpu.checkpoint(lambda y: mpu.checkpoint(function, y), x)


class Counter(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", paddle.zeros([]))

    def forward(self, x):
        self.calls = self.calls + 1
        return x * self.calls


@pytest.mark.parametrize("call", [mpu.checkpoint, nested])
def test_running_statistics_are_updated_once(call):
    def run(call):
        paddle.seed(0)
        spectral = nn.utils.spectral_norm(nn.Linear(4, 4))
        model = nn.Sequential(spectral, nn.BatchNorm1D(4), Counter())
        inputs = [tensor(draw(5, 4, seed=seed)) for seed in range(2)]
        sum((call(lambda x: model(x), x) * x).sum() for x in inputs).backward()
        return [*model.state_dict().values(), *(x.grad for x in inputs)]

    for found, expected in zip(run(call), run(directly), strict=True):
        close(found, expected.numpy())


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("call", [mpu.checkpoint, nested])
def test_paddle_grad_gives_what_is_asked_for_and_adds_to_nothing(call, has_gradient):
    def run(call):
        paddle.seed(0)
        layer, x, scale = vl.Linear(4, 4), tensor(draw(3, 4)), tensor(draw(4))
        if has_gradient:
            layer(x.detach()).sum().backward()

        def loss():
            return call(lambda y: layer(y).tanh() * scale, x).sum() + layer.bias.sum()

        found = [*paddle.grad(loss(), x), *paddle.grad(loss(), [layer.weight, layer.bias, scale])]
        assert x.grad is None and scale.grad is None
        assert (layer.weight.grad is not None) == has_gradient
        with pytest.raises(ValueError, match="appear in the backward graph"):
            paddle.grad(loss(), [x, tensor(draw(1))])
        loss().backward()
        return [*found, layer.weight.grad, layer.bias.grad]

    for found, expected in zip(run(call), run(directly), strict=True):
        close(found, expected.numpy())
