"""What `paddle_internals.interception` and the pool's tensors rely on."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import paddle

from vendor_layers.paddle_internals import interception, storage
from vendor_layers.patching.interception import intercepted


def test_interception_sees_every_backward_and_adamws_arguments():
    layer, seen = paddle.nn.Linear(2, 3, bias_attr=False), []
    watcher = mock.Mock(side_effect=lambda run, *arguments: run(*arguments))
    with intercepted(*interception.BACKWARD, watcher):
        layer(paddle.ones([1, 2])).sum().backward()
        paddle.autograd.backward(layer(paddle.ones([1, 2])))
    assert watcher.call_count == 2
    optimizer = paddle.optimizer.AdamW(0.5, 0.25, 0.75, 0.125, layer.parameters(), 2.0)
    before = layer.weight.numpy()
    assert interception.can_reroute_adamw(optimizer)
    with interception.rerouted_adamw(optimizer, lambda call: seen.append(call) or True):
        optimizer.step()
    (call,) = seen
    assert call.parameter is layer.weight and call.grad.data_ptr() == layer.weight.grad.data_ptr()
    assert [x.item() for x in (call.rate, call.beta1_power, call.beta2_power)] == [0.5, 0.25, 0.75]
    assert call[10:] == (0.25, 0.75, 0.125, 1.0, 2.0, True, False, 1000, False, False, False)
    assert "moment1" in call.moment1.name and "moment2" in call.moment2.name and call.skip is None
    np.testing.assert_array_equal(layer.weight.numpy(), before)


def test_stand_ins_serve_their_own_thread_and_may_end_in_any_order():
    def adding(term):
        return intercepted(paddle.Tensor, "__add__", lambda add, a, b: add(a, b + term))

    def total():
        return (paddle.zeros([]) + 0).item()

    first, second, third = adding(1), adding(10), adding(100)
    with ThreadPoolExecutor(1) as other:
        first.__enter__(), second.__enter__(), other.submit(third.__enter__).result()
        patched = paddle.Tensor.__add__
        assert (total(), other.submit(total).result()) == (11, 100)
        first.__exit__(None, None, None)
        assert (total(), other.submit(total).result()) == (10, 100)
        third.__exit__(None, None, None), second.__exit__(None, None, None)
        assert (total(), other.submit(total).result()) == (0, 0)
    assert paddle.Tensor.__add__ is patched and not hasattr(patched.__wrapped__, "__wrapped__")


def test_storage_notes_a_change_in_the_version():
    storage.note_change(x := paddle.ones([1]))
    assert x.inplace_version == 1
