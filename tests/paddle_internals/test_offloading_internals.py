"""What offloading relies on in Paddle's saved tensors and tensors' memory."""

import numpy as np
import paddle
import pytest

from vendor_layers.paddle_internals import offloading, storage


def test_offloading_hooks_give_an_operator_only_the_block_of_what_they_return():
    x = paddle.to_tensor([1.0, 2.0, 3.0, 4.0], stop_gradient=False)
    views = []  # Paddle 3.2.2 saves a contiguous copy

    def note(saved):
        views.append((saved.offset // 4, *saved.strides))

    offloading.set_saving_hooks(note, lambda _: paddle.arange(10.0, 14.0))
    try:
        y = x[1::2].square()
    finally:
        offloading.clear_saving_hooks()
    y.sum().backward()
    assert x.grad.tolist() == {(1, 2): [0, 22, 0, 26], (0, 1): [0, 20, 0, 22]}[views[0]]


def test_offloading_stand_ins_keep_their_layout_and_their_graph():
    leaf = paddle.arange(6.0)
    leaf.stop_gradient = False
    view = (leaf * 1).reshape([2, 3]).T[1:]
    stand_in = offloading.alias_in_graph(view)
    storage.give_up_memory(stand_in)
    assert not storage.has_value(stand_in) and view.tolist() == [[1, 4], [2, 5]]
    block = storage.retyped(paddle.arange(10.0, 16.0), paddle.uint8, 24)
    storage.put_over_memory(stand_in, storage.shared_run(block, view.offset, 24))
    assert stand_in.tolist() == [[11, 14], [12, 15]]
    stand_in.sum().backward()
    assert leaf.grad.tolist() == [0, 1, 1, 0, 1, 1]


@pytest.mark.ranks(1, initialize=False, emulate="npu")
def test_offloading_can_assign_to_a_tensor_without_moving_it_to_the_device():
    x = paddle.zeros([2], "bfloat16").cpu()
    storage.assign(x, np.array([0x3F80, 0x4000], "uint16"))
    assert x.place.is_cpu_place() and x.astype("float32").tolist() == [1, 2]
