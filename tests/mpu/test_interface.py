"""mpu's helpers, randomness and loss, and the sizes that do not divide."""

import copy
import dataclasses

import numpy as np
import paddle
import pytest
import ranks
from paddle import nn
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from support import close, degree, draw, fill, from_all, rank, reference, share, tensor, whole

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.errors import UsageError
from vendor_layers.mesh.records import shard_of
from vendor_layers.training import recompute

pytestmark = ranks.MESHES


def all_equal(values):
    return all(np.array_equal(values, other) for other in from_all(values))


def _check_attention_heads(heads, kv_heads, width, expected_heads):
    sizes = heads * width, kv_heads * width, kv_heads * width
    split = {"granularity": width, "kv_heads": kv_heads}
    weight, out_weight = draw(8, sum(sizes)) / 4, draw(sizes[0], 8)
    x, grad = draw(1, 5, 8), draw(1, 5, 8, seed=1)
    parts = np.split(x @ weight, np.cumsum(sizes[:2]), -1)
    mixed, through = reference.attention(
        *(p.reshape(1, 5, -1, width) for p in parts), True, None, None
    )
    dfused = np.concatenate(
        [d.reshape(5, -1) for d in through((grad @ out_weight.T).reshape(mixed.shape))], 1
    )
    for with_reducer in (False, True):
        qkv = vl.ColumnParallelLinear(
            8, sum(sizes), gather_output=False, output_sizes=sizes, **split
        )
        out = vl.RowParallelLinear(sizes[0], 8, None, False, True, **split)
        fill(qkv.weight, weight)
        fill(out.weight, out_weight)
        reducer = mpu.GradientReducer(nn.LayerList([qkv, out])) if with_reducer else None
        mine = [size // width for size in qkv.output_sizes_per_partition]
        assert mine == expected_heads[degree()][rank()]
        given = tensor(x)
        pieces = paddle.split(qkv(given).reshape([1, 5, -1, width]), mine, 2)
        y = out(ops.attention(*pieces, causal=True).flatten(2))
        y.backward(tensor(grad))
        if reducer:
            reducer.finish()
            norm = np.sqrt(
                ((x[0].T @ dfused) ** 2).sum() + ((mixed.reshape(5, -1).T @ grad[0]) ** 2).sum()
            )
            close(reducer.clip_grad_norm(1e9), norm)
        close(y, mixed.reshape(1, 5, -1) @ out_weight)
        close(given.grad, (dfused @ weight.T)[None])
        close(qkv.weight.grad, shard_of(qkv.weight).layout.take(x[0].T @ dfused, degree(), rank()))
        np.testing.assert_array_equal(whole(qkv.weight), weight)


def test_six_heads_are_never_cut():
    counts = {2: [3, 3], 3: [2, 2, 2], 4: [2, 2, 1, 1]}
    _check_attention_heads(6, 6, 4, {d: [[n] * 3 for n in row] for d, row in counts.items()})


def test_two_key_value_heads_are_replicated():
    queries = {2: [2, 2], 3: [1, 1, 2], 4: [1, 1, 1, 1]}
    _check_attention_heads(4, 2, 2, {d: [[n, 1, 1] for n in row] for d, row in queries.items()})


def test_a_vocabulary_of_eleven_is_not_padded():
    table = np.arange(11.0)[:, None].repeat(4, 1)
    embedding = mpu.VocabParallelEmbedding(11, 4)
    fill(embedding.weight, table)
    close(embedding(paddle.to_tensor([10, 0, 5])), table[[10, 0, 5]], 0)
    np.testing.assert_array_equal(whole(embedding.weight), table)


def test_a_vocabulary_smaller_than_the_degree():
    table, x = draw(1, 4), draw(3, 4)
    embedding = mpu.VocabParallelEmbedding(1, 4)
    fill(embedding.weight, table)
    ids = paddle.zeros([3], "int64")
    logits = mpu.parallel_matmul(embedding(ids) + tensor(x), embedding.weight)
    loss = mpu.vocab_parallel_cross_entropy(logits, ids)
    loss.sum().backward()
    close(loss, np.zeros(3))


def test_a_head_weight_computed_from_a_parameter_must_say_how_it_is_split():
    embedding, table, x = vl.VocabParallelEmbedding(11, 4), draw(11, 4), tensor(draw(3, 4))
    fill(embedding.weight, table)
    weight = embedding.weight.detach()
    with pytest.raises(UsageError, match="copy_tensor_model_parallel_attributes"):
        mpu.parallel_matmul(x, weight, True)
    mpu.copy_tensor_model_parallel_attributes(weight, embedding.weight)
    mpu.parallel_matmul(x, weight).sum().backward()
    close(x.grad, np.ones((3, 11)) @ table)


def test_sequence_lengths_that_do_not_divide():
    up, down = draw(8, 16), draw(16, 8)
    column = vl.ColumnSequenceParallelLinear(8, 16, gather_output=False)
    row = vl.RowSequenceParallelLinear(16, 8, input_is_parallel=True)
    fill(column.weight, up)
    fill(row.weight, down)
    for length in (12, 24, 7, 1, 12):
        x, grad = draw(length, 2, 8), draw(length, 2, 8, seed=1)
        given = tensor(share(x, 0))
        out = row(column(given))
        out.backward(tensor(share(grad, 0)))
        close(out, share(x @ up @ down, 0))
        close(given.grad, share(grad @ down.T @ up.T, 0))
        close(whole(row.weight, row.weight.grad), (x @ up).reshape(-1, 16).T @ grad.reshape(-1, 8))
        row.clear_gradients()


def test_a_rank_with_no_tokens_never_swaps_two_branches_gradients():
    x = tensor(draw(1, 2, 8))
    first, second = (vl.RowSequenceParallelLinear(8, 8)(x) for _ in range(2))
    if 0 not in first.shape:  # as an operation does that has a short cut for empty tensors
        first = first * 2 * 2 * 2
    with pytest.raises(Exception, match="in another order"):
        (first + second * 2).sum().backward()


def test_label_smoothing_and_ignored_targets():
    logits, target = draw(4, 8) * 3, np.array([7, -100, 0, 3])
    expected, gradients = reference.cross_entropy(logits, target, 0.1)
    given = tensor(share(logits, 1))
    loss = mpu.vocab_parallel_cross_entropy(given, paddle.to_tensor(target), 0.1)
    loss.sum().backward()
    close(loss, expected)
    close(given.grad, share(gradients(np.ones(4))[0], 1))


@paddle.no_grad()  # with gradients, an accelerator's error comes at the update
def test_whole_logits_and_wild_targets_are_refused():
    with pytest.raises(UsageError, match="whole, not shards"):
        mpu.vocab_parallel_cross_entropy(tensor(draw(4, 8)), paddle.to_tensor([7, 1, 0, 3]))
    with pytest.raises(UsageError, match=r"target 8 is out of range.* 0 to 7"):
        mpu.vocab_parallel_cross_entropy(tensor(share(draw(2, 8), 1)), paddle.to_tensor([0, 8]))


def test_dropout_masks_differ_only_when_forked():
    mpu.model_parallel_cuda_manual_seed(5)
    assert mpu.get_cuda_rng_tracker() is get_rng_state_tracker()
    ones = paddle.ones([64, 2, 32])
    assert all_equal(nn.functional.dropout(ones, 0.5).numpy())
    with mpu.get_cuda_rng_tracker().fork():
        masks = from_all(nn.functional.dropout(ones, 0.5).numpy().tobytes())
    assert len(set(masks)) == degree()
    assert all_equal(nn.functional.dropout(ones, 0.5).numpy())


def test_recompute_replays_both_random_streams():
    def block(x):
        with mpu.get_rng_tracker().fork():
            x = nn.functional.dropout(x, 0.5)
        return nn.functional.dropout(x * x, 0.5)

    def run(call):
        mpu.model_parallel_manual_seed(3)
        x = tensor(draw(64, 2, 32))
        call(x).sum().backward()
        with mpu.get_rng_tracker().fork():
            forked = paddle.rand([4])
        return x.grad.numpy(), forked.numpy(), paddle.rand([4]).numpy()

    for plain, replayed in zip(run(block), run(lambda x: mpu.checkpoint(block, x)), strict=True):
        np.testing.assert_array_equal(plain, replayed)


def test_saved_activations_are_split_across_the_group():
    layer, x = vl.ColumnParallelLinear(5, 7), draw(5, 5)
    chunk = len(share(np.arange(25), 0))
    mpu.init_checkpointed_activations_memory_buffer(chunk)
    try:
        for _ in range(2):
            out = mpu.checkpoint(layer, tensor(x))
            close(recompute._buffers[0].memory, share(x.ravel(), 0))
            out.sum().backward()
            mpu.reset_checkpointed_activations_memory_buffer()
        close(whole(layer.weight, layer.weight.grad), 2 * x.T @ np.ones((5, 7)))
        mpu.checkpoint(layer, tensor(x))
        with pytest.raises(UsageError, match="reset_checkpointed"):
            mpu.checkpoint(layer, tensor(x))
    finally:
        recompute._buffers.clear()


def test_checkpoint_trains_parameters_behind_a_frozen_input():
    layer, x = vl.ColumnParallelLinear(5, 7), draw(3, 5)
    mpu.checkpoint(layer, tensor(x, trained=False)).sum().backward()
    close(whole(layer.weight, layer.weight.grad), x.T @ np.ones((3, 7)))


def test_checkpoint_refuses_outputs_that_it_cannot_reach():
    output = dataclasses.make_dataclass("Output", ["hidden"])
    with pytest.raises(UsageError, match="dataclass"):
        mpu.checkpoint(lambda x: (x * 2, output(x * 3)), tensor(draw(2)))


def test_flat_chunks():
    x = draw(5, 5)
    chunk = mpu.split_tensor_into_1d_equal_chunks(tensor(x))
    close(chunk, share(x.ravel(), 0), 0)
    close(mpu.gather_split_1d_tensor(chunk), x.ravel(), 0)
    for piece, wanted in zip(mpu.split_tensor_along_last_dim(tensor(x), 5), x.T, strict=True):
        close(piece, wanted[:, None], 0)
    assert mpu.divide(12, 4) == 3
    with pytest.raises(UsageError, match="not divisible"):
        mpu.divide(5, 2)


def test_broadcast_data():
    arrays = {"ids": np.arange(6).reshape(2, 3), "one": np.array(7), "none": np.zeros((0, 2), int)}
    data = {key: paddle.to_tensor(a) for key, a in arrays.items()} if rank() == 0 else None
    for key, value in mpu.broadcast_data(list(arrays), data, paddle.int64).items():
        close(value, arrays[key], 0)
    with pytest.raises(UsageError, match="no tensor under the key 'labels'"):
        mpu.broadcast_data(["labels"], data, paddle.int64)
    with pytest.raises(UsageError, match="is not float32"):
        mpu.broadcast_data(["ids"], data, paddle.float32)


def test_parameter_attributes():
    weight, other, plain = (paddle.create_parameter([3, 4], "float32") for _ in range(3))
    mpu.set_tensor_model_parallel_attributes(weight, True, 1, 2)
    mpu.copy_tensor_model_parallel_attributes(other, weight)
    for split in (weight, other, copy.deepcopy(weight)):
        assert (split.tensor_model_parallel, split.partition_dim, split.partition_stride) == (
            True,
            1,
            2,
        )
        assert (split.is_distributed, split.split_axis) == (True, 1)
        assert shard_of(split).layout.parts == (2 * degree(),) * 2
    mpu.set_defaults_if_not_set_tensor_model_parallel_attributes(plain)
    assert (plain.tensor_model_parallel, plain.partition_dim, plain.partition_stride) == (
        False,
        -1,
        1,
    )
