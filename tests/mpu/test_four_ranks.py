"""The groups of four ranks, initialised and destroyed at several sizes."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from support import close, draw, fill, reference, share, tensor, whole

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.errors import FallbackWarning, UsageError

pytestmark = pytest.mark.ranks(4, initialize=False)

ME = paddle.distributed.get_rank()


def sum_of_ranks(group):
    total = mpu.reduce_from_tensor_model_parallel_region(paddle.to_tensor([ME]), group)
    return total.item()


def restart(*sizes):
    mpu.destroy_model_parallel()
    assert mpu.is_unitialized()
    mpu.initialize_model_parallel(*sizes)
    assert mpu.model_parallel_is_initialized()


def test_groups_at_two_stages_of_two_ranks():
    restart(2, 2)
    stage, position = divmod(ME, 2)
    expected = {
        mpu.get_tensor_model_parallel_group: [2 * stage, 2 * stage + 1],
        mpu.get_pipeline_model_parallel_group: [position, position + 2],
        mpu.get_embedding_group: [position, position + 2],
        mpu.get_model_parallel_group: [0, 1, 2, 3],
        mpu.get_data_parallel_group: [ME],
    }
    for getter, members in expected.items():
        assert getter().ranks == members
        assert sum_of_ranks(getter()) == sum(members)
    assert mpu.get_tensor_model_parallel_rank() == position
    assert mpu.get_tensor_model_parallel_src_rank() == 2 * stage
    assert mpu.get_pipeline_model_parallel_rank() == stage
    assert mpu.get_pipeline_model_parallel_world_size() == 2
    assert mpu.get_pipeline_model_parallel_first_rank() == position
    assert mpu.get_pipeline_model_parallel_last_rank() == position + 2
    assert mpu.get_pipeline_model_parallel_next_rank() == ME ^ 2
    assert mpu.get_pipeline_model_parallel_prev_rank() == ME ^ 2
    assert (mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage()) == (stage == 0, stage == 1)


def test_a_tied_embedding_gets_both_stages_gradients():
    restart(2, 2)
    table, ids, target = draw(11, 4), np.array([0, 10, 3, 3]), np.array([10, 1, 2, 6])
    hidden, to_table = reference.take_rows(table, ids)
    logits, to_inputs = reference.linear(hidden, table.T, None)
    dhidden, dhead, _ = to_inputs(reference.cross_entropy(logits, target, 0)[1](np.ones(4))[0])
    expected = to_table(dhidden)[0] + dhead.T

    embedding = mpu.VocabParallelEmbedding(11, 4)
    fill(embedding.weight, table * mpu.is_pipeline_first_stage())
    reducer = mpu.GradientReducer(embedding, tied=[embedding.weight])
    close(embedding.weight, share(table, 0), 0)
    for steps in (1, 2):
        if mpu.is_pipeline_first_stage():
            embedding(paddle.to_tensor(ids)).backward(tensor(dhidden))
        else:
            shard = mpu.parallel_matmul(tensor(hidden), embedding.weight)
            mpu.vocab_parallel_cross_entropy(shard, paddle.to_tensor(target)).sum().backward()
        reducer.finish()
        close(whole(embedding.weight, embedding.weight.grad), steps * expected)
    close(reducer.clip_grad_norm(1.0), np.linalg.norm(2 * expected))


def test_four_stages_with_virtual_ones():
    restart(1, 4, 2)
    assert mpu.get_pipeline_model_parallel_next_rank() == (ME + 1) % 4
    assert mpu.get_pipeline_model_parallel_prev_rank() == (ME - 1) % 4
    if ME in (0, 3):
        assert sum_of_ranks(mpu.get_embedding_group()) == 3
    else:
        with pytest.raises(UsageError, match="first and last"):
            mpu.get_embedding_group()
    for virtual in (0, 1):
        mpu.set_virtual_pipeline_model_parallel_rank(virtual)
        assert mpu.get_virtual_pipeline_model_parallel_rank() == virtual
        assert mpu.is_pipeline_first_stage() == ((ME, virtual) == (0, 0))
        assert mpu.is_pipeline_last_stage() == ((ME, virtual) == (3, 1))
        assert mpu.is_pipeline_last_stage(ignore_virtual=True) == (ME == 3)


def test_the_users_own_fleet_is_adopted():
    mpu.destroy_model_parallel()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 2, "mp_degree": 2}
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
    mpu.initialize_model_parallel()
    hybrid = fleet.get_hybrid_communicate_group()
    assert mpu.get_tensor_model_parallel_group() is hybrid.get_model_parallel_group()
    assert (mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()) == (ME // 2, 2)
    assert sum_of_ranks(mpu.get_data_parallel_group()) == 2 * (ME % 2) + 2
    with pytest.raises(UsageError, match="destroy_model_parallel"):
        mpu.initialize_model_parallel(4)


def test_a_layer_built_before_the_groups_says_that_it_stays_whole():
    mpu.destroy_model_parallel()
    paddle.seed(0)
    column, loss = vl.ColumnParallelLinear(4, 4), vl.ParallelCrossEntropy()
    mpu.initialize_model_parallel(2)
    with pytest.warns(FallbackWarning, match="built before the tensor group"):
        logits = column(tensor(draw(1, 4)))
    close(
        loss(logits, paddle.to_tensor([0])),
        -paddle.nn.functional.log_softmax(logits)[:, :1].numpy(),
    )


def test_sizes_that_do_not_fit_are_refused():
    mpu.destroy_model_parallel()
    with pytest.raises(UsageError, match="does not divide the 4"):
        mpu.initialize_model_parallel(3)
    with pytest.raises(UsageError, match="whole number"):
        mpu.initialize_model_parallel(0)
    restart(4)
    assert sum_of_ranks(mpu.get_tensor_model_parallel_group()) == 6
