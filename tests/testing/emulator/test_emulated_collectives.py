"""Checks of the plug-in's collectives, and of Paddle's parallel layers on top of them."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from emulated_support import (
    FLOATS,
    assert_close,
    assert_parallel_linear,
    shard,
    tensor,
    tensor_group,
    values,
)
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

pytestmark = pytest.mark.ranks(2, emulate="npu", devices=[2, 3])

TYPES = (*FLOATS, "float64", "int8", "uint8", "int32", "int64", "bool")
RANK, SIZE = dist.get_rank(), dist.get_world_size()


def cases():
    """Each rank's data, for every type, both blocking and not."""
    for dtype in TYPES:
        data = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 20, (SIZE, SIZE, 3))
        for sync in (True, False):
            yield data, dtype, sync


def finish(task, sync):
    if not sync:
        task.wait()


def test_groups_are_paddles_custom_ones():
    assert isinstance(tensor_group().process_group, paddle.base.core.ProcessGroupCustom)
    assert paddle.ones([1]).place.custom_device_id() == dist.ParallelEnv().device_id
    dist.barrier()


def test_reductions():
    ops = {dist.ReduceOp.SUM: np.sum, dist.ReduceOp.MAX: np.max, dist.ReduceOp.MIN: np.min}
    for data, dtype, sync in cases():
        for op, reference in ops.items():
            expected = reference(data, 0).clip(max=1 if dtype == "bool" else 255)
            everywhere, at_root = tensor(data[RANK], dtype), tensor(data[RANK], dtype)
            part = paddle.empty([3], dtype)
            finish(dist.reduce_scatter(part, list(everywhere), op, sync_op=sync), sync)
            finish(dist.all_reduce(everywhere, op, sync_op=sync), sync)
            finish(dist.reduce(at_root, 1, op, sync_op=sync), sync)
            assert_close(part, expected[RANK], dtype)
            assert_close(everywhere, expected, dtype)
            assert_close(at_root, expected if RANK == 1 else data[RANK], dtype)


def test_data_movement():
    for data, dtype, sync in cases():
        mine = tensor(data[RANK], dtype)
        gathered, swapped = paddle.empty([SIZE * SIZE, 3], dtype), paddle.empty_like(mine)
        finish(dist.stream.all_gather(gathered, mine, sync_op=sync), sync)
        finish(dist.alltoall_single(swapped, mine, sync_op=sync), sync)
        finish(dist.broadcast(mine, 1, sync_op=sync), sync)
        assert_close(gathered, data.reshape(-1, 3), dtype)
        assert_close(swapped, data[:, RANK], dtype)
        assert_close(mine, data[1], dtype)


def test_list_forms():
    data = values(SIZE, SIZE, 3)
    gathered, swapped = [], []
    dist.all_gather(gathered, tensor(data[RANK]))
    dist.alltoall(swapped, [tensor(row) for row in data[RANK]])
    part = paddle.empty([3])
    dist.scatter(part, [tensor(row) for row in data[RANK]], src=1)
    assert_close(part, data[1, RANK])
    assert_close(paddle.stack(gathered), data)
    assert_close(paddle.stack(swapped), data[:, RANK])


def test_send_and_receive():
    for data, dtype, sync in cases():
        mine = tensor(data[RANK], dtype)
        if RANK == 0:
            finish(dist.send(mine, 1, sync_op=sync), sync)
        elif RANK == 1:
            finish(dist.recv(mine, 0, sync_op=sync), sync)
            assert_close(mine, data[0], dtype)


def test_messages_larger_than_a_socket_buffer():
    data = values(SIZE, 500_000)
    mine, received = tensor(data[RANK]), paddle.empty([500_000])
    ring = [
        dist.P2POp(dist.isend, mine, (RANK + 1) % SIZE),
        dist.P2POp(dist.irecv, received, (RANK - 1) % SIZE),
    ]
    for task in dist.batch_isend_irecv(ring if RANK else ring[::-1]):
        task.wait()
    dist.all_reduce(mine)
    assert_close(received, data[RANK - 1])
    assert_close(mine, data.sum(0))


def test_paddles_parallel_linears():
    for dtype in FLOATS:
        column = meta_parallel.ColumnParallelLinear(8, 12, has_bias=True)
        assert_parallel_linear(column, 1, None, None, dtype)
        row = meta_parallel.RowParallelLinear(8, 12, input_is_parallel=True)
        assert_parallel_linear(row, 0, 2, None, dtype)
        column = sequence.ColumnSequenceParallelLinear(8, 12, has_bias=True, gather_output=False)
        assert_parallel_linear(column, 1, 0, 2, dtype)
        row = sequence.RowSequenceParallelLinear(8, 12, input_is_parallel=True)
        assert_parallel_linear(row, 0, 2, 0, dtype)


def test_paddles_parallel_embedding():
    table, ids = values(12, 4), np.array([[0, 11, 5, 5]])
    layer = meta_parallel.VocabParallelEmbedding(12, 4)
    layer.weight.set_value(tensor(shard(table, 0)))
    output = layer(tensor(ids, "int64"))
    output.sum().backward()
    assert_close(output, table[ids])
    assert_close(layer.weight.grad, shard(np.outer(np.bincount(ids[0]), np.ones(4)), 0))


def test_paddles_parallel_cross_entropy():
    logits, labels = values(4, 12), np.array([0, 11, 5, 7])
    mine = tensor(shard(logits, 1), grad=True)
    loss = meta_parallel.ParallelCrossEntropy()(mine, tensor(labels[:, None], "int64"))
    loss.sum().backward()
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert_close(loss, -np.log(chances[range(4), labels])[:, None])
    assert_close(mine.grad, shard(chances - np.eye(12)[labels], 1))
