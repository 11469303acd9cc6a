"""What `paddle_internals.interception` and the pool's tensors rely on."""

from unittest import mock

import numpy as np
import paddle

from vendor_layers.paddle_internals import interception, storage


def test_interception_sees_every_backward_and_adamws_arguments():
    layer, seen = paddle.nn.Linear(2, 3, bias_attr=False), []
    with interception.around_backward(watcher := mock.Mock(side_effect=lambda run, *a: run(*a))):
        layer(paddle.ones([1, 2])).sum().backward()
        paddle.autograd.backward(layer(paddle.ones([1, 2])))
    assert watcher.call_count == 2
    optimizer = paddle.optimizer.AdamW(0.5, 0.25, 0.75, 0.125, layer.parameters(), 2.0)
    before = layer.weight.numpy()
    with interception.around_adamw(lambda call: seen.append(call) or True):
        optimizer.step()
    (call,) = seen
    assert call.parameter is layer.weight and call.grad.data_ptr() == layer.weight.grad.data_ptr()
    assert [x.item() for x in (call.rate, call.beta1_power, call.beta2_power)] == [0.5, 0.25, 0.75]
    assert call[10:] == (0.25, 0.75, 0.125, 1.0, 2.0, True, False, 1000, False, False, False)
    assert "moment1" in call.moment1.name and "moment2" in call.moment2.name and call.skip is None
    np.testing.assert_array_equal(layer.weight.numpy(), before)


def test_storage_notes_a_change_in_the_version():
    storage.note_change(x := paddle.ones([1]))
    assert x.inplace_version == 1
