import numpy as np
import paddle
import pytest
from support import close, draw, reference, tensor

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.errors import UsageError


@pytest.fixture(autouse=True)
def no_groups():
    yield
    mpu.destroy_model_parallel()


@pytest.mark.parametrize("starts", [0, 1, 2])
def test_one_process_is_dense_with_or_without_fleet(starts):
    for _ in range(starts):
        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel()
    assert mpu.model_parallel_is_initialized() == bool(starts)
    x, target = draw(4, 8), np.array([0, 3, 5, 1])
    column, row = vl.ColumnSequenceParallelLinear(8, 5), vl.RowSequenceParallelLinear(5, 6)
    logits = row(column(mpu.scatter_to_sequence_parallel_region(tensor(x))))
    logits = mpu.reduce_scatter_to_sequence_parallel_region(logits)
    loss = vl.ParallelCrossEntropy()(logits, paddle.to_tensor(target))
    expected = reference.cross_entropy(x @ column.weight.numpy() @ row.weight.numpy(), target, 0)
    close(loss, expected[0][:, None])


def test_the_setters_build_another_ranks_shard():
    paddle.seed(3)
    dense = vl.ColumnParallelLinear(4, 7).weight.numpy()
    mpu.set_tensor_model_parallel_world_size(3)
    mpu.set_tensor_model_parallel_rank(1)
    mpu.set_pipeline_model_parallel_world_size(2)
    mpu.set_pipeline_model_parallel_rank(1)
    paddle.seed(3)
    layer = vl.ColumnParallelLinear(4, 7)
    close(layer.weight, dense[:, 3:5], 0)
    assert mpu.is_pipeline_last_stage()
    assert not mpu.is_pipeline_first_stage()
    with pytest.raises(UsageError, match="no such group is running"):
        layer(paddle.ones([1, 4]))


def test_a_group_before_initialising_names_the_remedy():
    with pytest.raises(UsageError, match="initialize_model_parallel"):
        mpu.get_tensor_model_parallel_group()
