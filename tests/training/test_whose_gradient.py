"""Which ranks a parameter's gradient is shared with."""

import numpy as np
import paddle
import pytest
from meshes import FOUR, ME, TWO, use, values, weights
from paddle import nn
from paddle.distributed import fleet
from support import close, draw, fill, from_all, tensor

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.errors import UnsupportedError

pytestmark = FOUR


@pytest.mark.parametrize(
    "degrees", [{"sharding": 4}, {"sharding": 2}, {"sharding": 2, "mp": 2}], ids=str
)
def test_sharding_ranks_are_data_ranks(degrees):
    use(**degrees)
    tensor_degree, group = degrees.get("mp", 1), mpu.get_data_parallel_group()
    assert mpu.get_data_parallel_world_size() == group.nranks == 4 // tensor_degree
    assert mpu.get_data_parallel_rank() == group.rank == ME // tensor_degree


@pytest.mark.parametrize("way", ["step", "step of fleet's", "finish, then fleet's"])
def test_segments_are_summed_once_and_data_is_averaged(way):
    use(sep=2)
    model, backward = weights(0.0)
    optimizer, reducer = paddle.optimizer.SGD(1.0, model.parameters()), mpu.GradientReducer(model)
    optimizer = optimizer if way == "step" else fleet.distributed_optimizer(optimizer)
    backward(ME + 1)
    if way.startswith("step"):
        reducer.step(optimizer, max_norm=100)
        assert reducer.grad_norm == pytest.approx(5)
    else:
        reducer.finish()
        optimizer.step()
    assert values(model) == [-(1 + 2 + 3 + 4) / 2]


@pytest.mark.parametrize("is_built", [False, True])
def test_an_axis_that_we_do_not_know_is_refused(is_built):
    """Under its default order, fleet itself ignores the experts' degree."""
    mpu.destroy_model_parallel()
    strategy = fleet.DistributedStrategy()
    configs = {"dp_degree": 1, "sharding_degree": 4, "ep_degree": 2, "moe_sharding_degree": 2}
    order = ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]
    strategy.hybrid_configs = configs | ({"order": order} if is_built else {})
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    for call in (lambda: mpu.GradientReducer(nn.Linear(1, 1)), mpu.get_data_parallel_world_size):
        with pytest.raises(UnsupportedError, match="ep_degree=2"):
            call()


def test_experts_stay_their_own_and_each_counts_in_the_norm():
    use(mp=2)
    replica = mpu.get_data_parallel_rank()
    model, backward = weights(*[float(replica)] * (2 + replica))  # one or two experts
    for expert in model[1:]:
        expert.weight.no_sync = True
    reducer = mpu.GradientReducer(model, bucket_size=4)
    backward(*[[1, 3], [3, 4, 14][:3]][replica])
    reducer.step(paddle.optimizer.SGD(1.0, model.parameters()))
    assert reducer.grad_norm == pytest.approx(np.linalg.norm([2, 3, 4, 14]))
    assert values(model) == [[-2, -3], [-2, 1 - 4, 1 - 14]][replica]


def test_a_gradient_rule_of_fleets_own_is_refused():
    use()
    model = nn.Linear(1, 1)
    model.weight.color = {"color": "experts", "group": mpu.get_data_parallel_group()}
    with pytest.raises(UnsupportedError, match="weight has a color"):
        mpu.GradientReducer(model)


def own_group(rank_lists):
    groups = [paddle.distributed.new_group(ranks) for ranks in rank_lists]
    return next(group for group in groups if ME in group.ranks)


@pytest.mark.parametrize(
    ("tensor_degree", "rank_lists"),
    [(1, [[0, 1], [2, 3]]), (1, [[0, 2], [1, 3]]), (1, [[0, 1, 2, 3]]), (4, [[0, 1], [2, 3]])],
    ids=str,
)
def test_layers_with_a_group_of_their_own(tensor_degree, rank_lists):
    use(mp=tensor_degree)
    group = own_group(rank_lists)
    norm = ops.RMSNorm(4, sequence_parallel=True)
    column = vl.ColumnSequenceParallelLinear(4, 7, mp_group=group)
    model, weight = nn.Sequential(norm, column), draw(4, 7)
    fill(column.weight, weight)
    reducer = mpu.GradientReducer(model, group=group)
    batches = [draw(8, 4, seed=n * (tensor_degree == 1)) for n in range(len(rank_lists))]
    x = tensor(batches[rank_lists.index(group.ranks)])
    model(mpu.scatter_to_sequence_parallel_region(x, group)).sum().backward()
    units = np.mean(
        [(b / np.sqrt((b * b).mean(1, keepdims=True) + 1e-6)).sum(0) for b in batches], 0
    )
    dweight, dnorm = np.outer(units, np.ones(7)), units * weight.sum(1)
    close(reducer.clip_grad_norm(1e9), np.sqrt((dweight**2).sum() + (dnorm**2).sum()))
    close(column.weight, np.array_split(weight, group.nranks, 1)[group.rank])
    close(column.weight.grad, np.array_split(dweight, group.nranks, 1)[group.rank])
    close(norm.weight.grad, dnorm)


def test_partial_gradients_beside_an_own_group_are_summed_over_it():
    use()
    group, norm, x = mpu.get_data_parallel_group(), ops.RMSNorm(4), draw(8, 4)
    column = vl.ColumnSequenceParallelLinear(4, 4, nn.initializer.Constant(1.0), mp_group=group)
    reducer = mpu.GradientReducer(model := nn.Sequential(norm, column))
    model(mpu.scatter_to_sequence_parallel_region(tensor(x), group)).sum().backward()
    reducer.finish()
    close(norm.weight.grad, 4 * (x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6)).sum(0))


@TWO
def test_paddles_own_layer_tells_its_group():
    use()
    layer = fleet.meta_parallel.ColumnParallelLinear(2, 2, has_bias=False)
    layer.model_parallel_group = mpu.get_data_parallel_group()
    layer.weight.is_distributed = True
    layer.weight.set_value(np.full((2, 2), ME, "float32"))
    mpu.GradientReducer(layer)
    close(layer.weight, np.full((2, 2), ME))


def test_other_draws_differ_between_data_ranks_on_request_and_weights_do_not():
    use(mp=2)

    def start(**options):
        mpu.model_parallel_manual_seed(3, **options)
        weight = vl.ColumnParallelLinear(4, 4).weight.numpy().tobytes()
        shared = paddle.rand([64]).numpy().tobytes()
        with mpu.get_rng_tracker().fork():
            forked = paddle.rand([64]).numpy().tobytes()
        return [from_all(x, paddle.distributed.get_group()) for x in (weight, shared, forked)]

    default, varied = start(), start(per_data_rank=True)
    assert [len(set(x)) for x in default] == [2, 1, 2]
    assert [len(set(x)) for x in varied] == [2, 2, 4]
    assert varied[0] == default[0] and varied[1][:2] == default[1][:2]
