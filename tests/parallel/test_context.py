"""Ulysses attention against NumPy in float64, and a rank's share of the batch and the loss."""

import numpy as np
import paddle
import pytest
from axes import assert_close, calls, cut, draw, leaf
from hypothesis import given
from hypothesis import strategies as st
from meshes import FOUR_NPUS, ME, THREE, WORLD, use_mesh
from packing import visibility
from support import reference

from vendor_layers import mpu, ops
from vendor_layers.errors import CollectiveError, UsageError
from vendor_layers.ops.attention.ulysses import share_out_heads


def own(values, axis=1):
    return cut(values, axis, WORLD, ME)


def compare(queries, heads, key_heads, keys=None, causal=True, mask=None, value_width=4):
    keys = keys or queries
    shapes = (queries, heads, 4), (keys, key_heads, 4), (keys, key_heads, value_width)
    wholes = [draw(2, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    wanted, gradients = ops.declarations()["attention"].reference(*wholes, causal, mask, None)
    grad, inputs = draw(*wanted.shape, seed=5), [leaf(own(whole)) for whole in wholes]
    given_mask = (
        None if mask is None else paddle.to_tensor(mask) if mask.dtype == bool else leaf(mask)
    )
    group = mpu.get_context_parallel_group()
    out = ops.attention(*inputs, causal=causal, mask=given_mask, group=group, method="ulysses")
    out.backward(paddle.to_tensor(own(grad), "float32"))
    assert_close(out, own(wanted))
    for x, whole in zip(inputs, gradients(grad), strict=False):
        if x.size:
            assert_close(x.grad, own(whole), whole=whole)
    if mask is not None and mask.dtype != bool:
        total = mpu.reduce_from_tensor_model_parallel_region(given_mask.grad, group)
        assert_close(total, gradients(grad)[3])


@THREE
@FOUR_NPUS
def test_any_lengths_and_numbers_of_heads():
    use_mesh(context=WORLD)
    before = calls("attention")
    for heads, key_heads in (12, 12), (5, 5), (10, 5), (6, 2), (7, 1), (2, 1), (2, 2):
        compare(12, heads, key_heads)
        compare(7, heads, key_heads, keys=9, value_width=6)
    compare(2, 4, 2)  # some ranks have no token
    compare(1, 4, 2, keys=6)
    assert paddle.get_device() != "cpu" or calls("attention") >= before + 10


@THREE
@FOUR_NPUS
@pytest.mark.parametrize("shape", [(7, 7), (2, 1, 1, 7), (1, 2, 7, 7)])
def test_masks(shape):
    use_mesh(context=WORLD)
    compare(7, 2, 1, mask=draw(*shape) > -0.5)
    compare(7, 2, 1, causal=False, mask=draw(*shape))


@THREE
@FOUR_NPUS
def test_documents_and_windows_cross_the_ranks():
    use_mesh(context=WORLD)
    group = mpu.get_context_parallel_group()
    ids = np.array([[0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0], [4, 5, 5, 5, 5, 5, 5, 5, 5, 5, 4]])
    positions = np.array([[0, 1, 2, 3, 4, 0, 1, 0, 1, 2, 3], [0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 0]])
    for tokens, causal, window in (11, True, None), (11, False, None), (11, True, 3), (2, True, 1):
        wholes = [draw(2, tokens, n, 4, seed=seed) for seed, n in enumerate((2, 1, 1))]
        mine = paddle.to_tensor(own(ids[:, :tokens]))
        visible = visibility(tokens, tokens, causal, ids[:, :tokens], window)
        wanted, gradients = reference.attention(*wholes, False, visible, None)
        grad, inputs = draw(*wanted.shape, seed=5), [leaf(own(whole)) for whole in wholes]
        hidden = {"causal": causal, "segment_ids": mine, "window": window}
        out = ops.attention(*inputs, **hidden, group=group, method="ulysses")
        out.backward(paddle.to_tensor(own(grad), "float32"))
        assert_close(out, own(wanted))
        if window != 1 and out.size:
            for x, whole in zip(inputs, gradients(grad), strict=True):
                assert_close(x.grad, own(whole), whole=whole)
        found = ops.segment_positions(mine, group=group)
        assert found.numpy().tolist() == own(positions[:, :tokens]).tolist()
    long = np.arange(2 * 140_001).reshape(2, -1)  # too many for one message
    found = ops.segment_positions(paddle.to_tensor(own(long // 977)), group=group)
    np.testing.assert_array_equal(found.numpy(), own(np.minimum(long % 977, long % 140_001)))
    with pytest.raises(CollectiveError, match="rank 1: packed attention"):
        x, mine = paddle.ones([1, 2, 4, 4]), paddle.ones([1, 2], "int64")
        ops.attention(x, x, x, segment_ids=mine if ME == 1 else None, group=group)


@THREE
def test_the_log_sum_exp_comes_back_with_its_tokens():
    use_mesh(context=3)
    wholes, grad = [draw(2, 7, n, 4, seed=seed) for seed, n in enumerate((4, 2, 2))], draw(2, 4, 7)
    dense, inputs = [leaf(x, "float64") for x in wholes], [leaf(own(x)) for x in wholes]
    keys = dense[1].repeat_interleave(2, axis=2).transpose([0, 2, 3, 1])
    wanted = paddle.logsumexp(dense[0].transpose([0, 2, 1, 3]) @ keys / 2, -1)
    wanted.backward(paddle.to_tensor(grad))
    group = mpu.get_context_parallel_group()
    _, lse = ops.attention(*inputs, return_lse=True, group=group, method="ulysses")
    lse.backward(paddle.to_tensor(own(grad, 2), "float32"))
    assert_close(lse, own(wanted.numpy(), 2))
    assert_close(inputs[1].grad, own(dense[1].grad.numpy()))


@THREE
def test_mistakes_are_named_on_every_rank():
    use_mesh(context=3)
    x, group = paddle.ones([1, 2, 6, 4]), mpu.get_context_parallel_group()
    with pytest.raises(UsageError, match="whole sequence"):
        ops.attention(x, x, x, mask=paddle.ones([2, 2], "bool"), group=group)
    x = x.reshape([2, 2, 3, 4]) if ME == 1 else x  # as many values
    with pytest.raises(CollectiveError, match="rank 1: attention, batch 2, heads 3/3"):
        ops.attention(x, x, x, group=group)


@THREE
@FOUR_NPUS
def test_the_loss_weighs_each_rank_by_its_counted_tokens():
    use_mesh(context=WORLD)
    losses, counted = draw(2, 7), np.arange(14).reshape(2, 7) % 7 > 3  # none on the first rank
    batch = mpu.get_batch_on_this_cp_rank({"counted": paddle.to_tensor(counted), "step": 3})
    assert batch["step"] == 3 and batch["counted"].tolist() == own(counted).tolist()
    mine = leaf(mpu.get_batch_on_this_cp_rank(losses))
    (loss := mpu.context_parallel_loss(mine, batch["counted"])).backward()
    assert loss.item() == pytest.approx(losses[counted].mean())
    assert_close(mine.grad, own(counted / counted.sum()))
    assert mpu.context_parallel_loss(mine).item() == pytest.approx(losses.mean())
    assert mpu.context_parallel_loss(mine, paddle.zeros_like(mine)).item() == 0
    with pytest.raises(UsageError, match="get_batch_on_this_cp_rank"):
        mpu.context_parallel_loss(mine, paddle.to_tensor(counted))


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 20))
def test_each_query_head_is_on_one_rank_with_its_key_head(key_heads, group, degree):
    queries, keys = share_out_heads(key_heads * group, key_heads, degree)
    assert [head for span in queries for head in range(*span)] == list(range(key_heads * group))
    for mine, read in zip(queries, keys, strict=True):
        each = len(range(*mine)) // max(len(range(*read)), 1)
        assert [head // group for head in range(*mine)] == np.repeat(range(*read), each).tolist()
