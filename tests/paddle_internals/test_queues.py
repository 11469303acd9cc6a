"""What a rescue relies on in Paddle. tests/checkpoint/test_rescue.py has a queue that is stuck."""

import paddle
from meshes import NPU

from vendor_layers.paddle_internals import optimizers, queues, storage
from vendor_layers.patching.interception import intercepted
from vendor_layers.testing import emulator


@NPU
def test_queues_drain_waits_for_the_device_and_item_can_be_intercepted():
    x, before = paddle.ones([1]) * 2, emulator.host_waits()
    queues.drain()
    assert emulator.host_waits() > before
    assert queues._is_moving()
    with intercepted(*queues.ITEM, lambda read, tensor: read(tensor + 1)):
        assert x.item() == 3


def test_optimizers_change_nothing_before_the_first_change():
    layer, seen = paddle.nn.Linear(1, 1), []
    clip = paddle.nn.ClipGradByGlobalNorm(0.5)
    optimizer = paddle.optimizer.AdamW(0.1, parameters=[layer.bias], grad_clip=clip)

    def look(update, optimizer, pairs, **options):
        seen.extend([layer.bias.item(), round(pairs[0][1].item(), 4), optimizer.state_dict()])
        return update(optimizer, pairs, **options)

    layer.bias.sum().backward()
    with intercepted(*optimizers.FIRST_CHANGE, look):
        optimizer.step()
    assert seen == [0, 0.5, {}]
    assert layer.bias.item() < 0


def test_storage_names_the_writes_that_leave_the_version():
    x, one = paddle.zeros([1]), paddle.ones([1])
    for name in storage.UNVERSIONED_WRITES:
        getattr(x, name)(*(one, True)[: 1 + (name == "copy_")])
    assert (x.item(), x.inplace_version) == (1, 0)
    assert paddle.assign(one, x).inplace_version == 1
