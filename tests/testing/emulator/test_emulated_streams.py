"""A missing wait always gives an error or a wrong value. An order that would hang is named."""

import time
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from emulated_support import assert_close, new_world_group, tensor

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.paddle_internals.groups import Library
from vendor_layers.testing import emulator

pytestmark = pytest.mark.ranks(2, emulate="npu", devices=[2, 3])
RANK = dist.get_rank()


def is_missing(what=""):
    return pytest.raises(RuntimeError, match=f"a wait is missing: .*{what}")


STARTS = {
    "all_reduce": lambda out, x: dist.all_reduce(out, sync_op=False),
    "all_gather": lambda out, x: dist.stream.all_gather(out, x[:1], sync_op=False),
    "reduce_scatter": lambda out, x: dist.stream.reduce_scatter(out, x.tile([2]), sync_op=False),
    "a copy|receive": lambda out, x: dist.alltoall_single(out, x, sync_op=False),
}


@pytest.mark.parametrize("name", STARTS)
def test_a_result_cannot_be_used_before_its_wait_however_late(name):
    out = paddle.ones([2])
    task = STARTS[name](out, paddle.ones([2]))
    time.sleep(0.05)
    dist.stream.all_reduce(paddle.ones([1]), use_calc_stream=True)
    assert not task.is_completed()
    for use in (out.numpy, lambda: out * 2, out.sum, out.clone, lambda: out.fill_(0)):
        with is_missing(name):
            use()
    task.wait()
    assert task.is_completed()
    assert out.tolist() == [2, 2] if "reduce" in name else out.tolist() == [1, 1]


def test_an_input_may_be_read_but_not_written_meanwhile():
    x, out = paddle.full([1], RANK, "float32"), paddle.empty([2])
    task = dist.stream.all_gather(out, x, sync_op=False)
    assert (x + 1).item() == RANK + 1
    with is_missing("may still be reading"):
        x.scale_(1)
    task.wait()
    assert out.tolist() == [0, 1]


def test_polling_and_a_wait_for_the_device_are_waits_too():
    x = paddle.ones([2])
    task, deadline = dist.all_reduce(x, sync_op=False), time.monotonic() + 60
    while not task.is_completed():
        assert time.monotonic() < deadline
    dist.all_reduce(x, sync_op=False)
    paddle.device.synchronize()
    assert x.tolist() == [4, 4]


def test_a_start_does_not_wait_for_the_peer_and_groups_may_start_in_any_order():
    groups, xs = [new_world_group(), new_world_group()], [paddle.ones([1]), paddle.ones([3])]
    order = (1, 0) if RANK else (0, 1)
    for task in [dist.all_reduce(xs[n], group=groups[n], sync_op=False) for n in order]:
        task.wait()
    assert paddle.concat(xs).tolist() == [2] * 4


def test_a_stream_of_the_users_must_wait_and_be_waited_for():
    main, side = paddle.device.current_stream(), paddle.device.Stream()
    x = paddle.ones([2]) * 3
    with paddle.device.stream_guard(side), is_missing("scale"):
        x + x
    side.wait_stream(main)
    with paddle.device.stream_guard(side):
        y = x + x
    with is_missing("add"):
        y * 2
    main.wait_event(side.record_event())
    assert (y * 2).tolist() == [12, 12]


def test_a_stream_sees_its_own_late_copy_to_the_host():
    on_host = paddle.ones([64]).to("cpu", blocking=False)
    assert on_host.to(paddle.get_device(), blocking=False).tolist() == [1] * 64


def test_a_copy_to_the_host_arrives_when_the_host_waits():
    on_host = paddle.ones([64]).to("cpu", blocking=False)
    assert np.isnan(on_host.numpy()).all()
    waits = emulator.host_waits()
    paddle.device.synchronize()
    assert on_host.tolist() == [1] * 64
    assert emulator.host_waits() == waits + 1


@pytest.mark.parametrize("first", ["send", "receive"])
def test_a_batch_in_which_both_do_the_same_first_is_reported(first):
    group, calls = new_world_group(), [dist.isend, dist.irecv][:: 1 if first == "send" else -1]
    batch = [dist.P2POp(call, paddle.ones([2]), 1 - RANK, group) for call in calls]
    with pytest.raises(RuntimeError, match=f"both {first} first, which would hang on the card"):
        for task in dist.batch_isend_irecv(batch):
            task.wait()
    with pytest.raises(RuntimeError, match="cannot be used again"):
        paddle.device.synchronize()
        dist.barrier(group)


@pytest.mark.ranks(3, emulate="npu")
def test_a_ring_in_which_all_send_first_is_reported_and_a_late_peer_is_not():
    group, x = new_world_group(), paddle.full([2], RANK, "float32")
    if RANK == 2:
        time.sleep(0.5)
    else:
        dist.send(x, RANK + 1, group)
    if RANK:
        dist.recv(x, RANK - 1, group)
    assert x.tolist() == [max(RANK - 1, 0)] * 2
    with pytest.raises(RuntimeError, match=r"3 ranks in a ring|exited or failed") as failure:
        dist.send(x, (RANK + 1) % 3, group)
    told = []
    dist.all_gather_object(told, "in a ring" in str(failure.value))
    assert any(told)
    out = paddle.empty([3])
    dist.alltoall_single(out, tensor(np.arange(3) + 3 * RANK))
    assert_close(out, 3 * np.arange(3) + RANK)


def backward_of(layer_class):
    layer = layer_class(4, 4, gather_output=False)
    x = tensor(np.ones((2, 4)), grad=True)
    layer(mpu.scatter_to_sequence_parallel_region(x) if "Seq" in str(layer_class) else x).backward()
    return x.grad.numpy()


def reducers_step():
    layer = vl.ops.RMSNorm(4, sequence_parallel=True)
    reducer = mpu.GradientReducer(layer)
    layer(paddle.ones([2, 4])).sum().backward()
    reducer.finish()


@pytest.mark.parametrize(
    ("call", "use"),
    [
        ("all_reduce", lambda: backward_of(vl.ColumnParallelLinear)),
        ("reduce_scatter_tensor", lambda: backward_of(vl.ColumnSequenceParallelLinear)),
        ("all_reduce", reducers_step),
        ("broadcast", lambda: ParallelGroup().comm.broadcast(paddle.ones([2]), 0).fill_(0)),
    ],
)
def test_each_of_our_own_waits_is_needed(call, use):
    use()
    library: Library = ParallelGroup().comm._paddles
    native = mock.Mock(wraps=library._native)
    start = getattr(library._native, call)
    setattr(native, call, lambda *arguments: (start(*arguments), mock.Mock())[1])
    with mock.patch.object(library, "_native", native), pytest.raises(Exception) as failure:
        use()
    assert "a wait is missing" in str(failure.value)
    paddle.device.synchronize()
