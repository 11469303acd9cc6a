"""GradientReducer. The reference is the same model, whole and in float64, on Paddle's operators."""

from unittest import mock

import numpy as np
import paddle
import pytest
import ranks
from norm_model import WEIGHTS, Model
from paddle import nn
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence
from support import close, degree, draw, fill, from_all, rank, tensor, whole

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import shard_of
from vendor_layers.training.gradients import gradient_of

pytestmark = ranks.MESHES


def batch(seed, data_rank=None):
    data_rank = mpu.get_data_parallel_rank() if data_rank is None else data_rank
    return draw(7, 2, 8, seed=100 * data_rank + seed), draw(
        7, 2, 8, seed=100 * data_rank + seed + 50
    )


def dense(*seeds, weights=WEIGHTS):
    """The gradients, summed over these batches and averaged over the data ranks."""
    w = {name.removesuffix(".weight"): tensor(v, dtype="float64") for name, v in weights.items()}

    def norm(x, weight):
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight

    replicas = mpu.get_data_parallel_world_size()
    for x, grad in (batch(seed, replica) for seed in seeds for replica in range(replicas)):
        x = norm(tensor(x, dtype="float64"), w["first"])
        x = x @ w["up"] + x @ w["up_a"] @ w["up_b"]
        x = norm(x.reshape([0, 0, -1, 4]), w["head_norm"]).flatten(2)
        x = norm(x @ w["down"] + w["down.bias"] + x @ w["down_a"] @ w["down_b"], w["last"])
        x.backward(tensor(grad / replicas, dtype="float64"))
    return {name: value.grad.numpy() for name, value in zip(weights, w.values(), strict=True)}


def backward(model, seed):
    x, grad = batch(seed)
    model(tensor(x)).backward(tensor(grad))


def assert_gradients(model, expected):
    for name, parameter in model.named_parameters():
        if not parameter.stop_gradient:
            shard = shard_of(parameter)
            wanted = (
                shard.layout.take(expected[name], degree(), rank()) if shard else expected[name]
            )
            close(gradient_of(parameter), wanted, 5e-5)


def test_norm_and_adapter_gradients_equal_dense_under_every_bucket_plan():
    plans = [{}, {"bucket_size": 1}, {"bucket_indices": [2, 5]}, {"bucket_percentages": [70, 30]}]
    for sequence_parallel in (True, False):
        for plan in [*plans, {"overlap": False}]:
            model = Model(sequence_parallel)
            reducer = mpu.GradientReducer(model, **plan)
            backward(model, 0)
            reducer.finish()
            assert_gradients(model, dense(0))


def test_replicas_stay_bit_equal_through_adam():
    for sequence_parallel in (True, False):
        model = Model(sequence_parallel)
        reducer, optimizer = (
            mpu.GradientReducer(model),
            paddle.optimizer.Adam(0.01, parameters=model.parameters()),
        )
        for step in range(3):
            backward(model, step)
            assert reducer.step(optimizer, max_norm=1.0)
            optimizer.clear_grad()
        for name, parameter in model.named_parameters():
            assert np.abs(whole(parameter) - WEIGHTS[name]).max() > 1e-3
            groups = [mpu.get_data_parallel_group()]
            groups += [] if parameter.is_distributed else [mpu.get_tensor_model_parallel_group()]
            assert all(len(set(from_all(parameter.numpy().tobytes(), g))) == 1 for g in groups)


def test_accumulation_with_and_without_no_sync_and_main_grad():
    for main_grad in (False, True):
        model = Model()
        if main_grad:
            mix_precision_utils.MixPrecisionLayer(model, "float16")
        reducer = mpu.GradientReducer(model, bucket_size=64)
        with reducer.no_sync():
            backward(model, 0)
        backward(model, 1)
        backward(model, 2)
        reducer.finish()
        assert_gradients(model, dense(0, 1, 2))
        reducer.finish()
        assert_gradients(model, dense(0, 1, 2))
        backward(model, 3)  # on top of complete gradients
        reducer.finish()
        assert_gradients(model, dense(0, 1, 2, 3))


def test_frozen_parameters_and_thawing():
    model = Model()
    frozen = model.first.weight, model.up.weight
    for parameter in frozen:
        parameter.stop_gradient = True
    reducer = mpu.GradientReducer(model, bucket_size=64)
    backward(model, 0)
    reducer.finish()
    assert all(parameter.grad is None for parameter in frozen)
    assert_gradients(model, dense(0))
    model.clear_gradients()
    for parameter in frozen:
        parameter.stop_gradient = False
    backward(model, 1)
    reducer.finish()
    assert_gradients(model, dense(1))


def test_parameters_that_some_or_all_ranks_do_not_use():
    model = nn.LayerList([ops.RMSNorm(4, sequence_parallel=True) for _ in range(3)])
    reducer = mpu.GradientReducer(model, bucket_size=1, overlap=False)
    out = model[0](paddle.ones([4]))
    (
        out + model[1](paddle.ones([4])) if paddle.distributed.get_rank() == 0 else out
    ).sum().backward()
    reducer.finish()
    close(model[0].weight.grad, np.full(4, degree()))
    close(model[1].weight.grad, np.full(4, 1 / mpu.get_data_parallel_world_size()))
    assert model[2].weight.grad is None


def test_paddles_hooks_before_or_after_do_not_reduce_twice():
    for hooks_first in (True, False):
        model = Model()
        if hooks_first:
            sequence.register_sequence_parallel_allreduce_hooks(model, 1, False)
        reducer = mpu.GradientReducer(model)
        if not hooks_first:
            sequence.register_sequence_parallel_allreduce_hooks(model, 1, False)
        backward(model, 0)
        reducer.finish()
        assert_gradients(model, dense(0))


def test_data_parallel_does_not_reduce_twice():
    model = Model()
    if mpu.get_data_parallel_world_size() == 1:
        with pytest.raises(UsageError, match="averaging different shards"):
            mpu.GradientReducer(paddle.DataParallel(nn.Sequential(ops.RMSNorm(4))))
        return
    wrapped = paddle.DataParallel(model, group=mpu.get_data_parallel_group())
    with pytest.raises(UsageError, match="copies rank 0's to all"):
        mpu.GradientReducer(wrapped)
    for name, parameter in model.named_parameters():
        fill(parameter, WEIGHTS[name])
    reducer = mpu.GradientReducer(wrapped)
    assert "averaged" not in str(reducer)
    backward(wrapped, 0)
    reducer.finish()
    assert_gradients(model, dense(0))


@pytest.mark.ranks(2)
@pytest.mark.ranks(4, tensor=2, emulate="npu", env={"FLAGS_NPU_MC2": "1"})
def test_buckets_are_fused_and_begin_during_backward_on_an_accelerator():
    model = Model()
    reducer = mpu.GradientReducer(model, bucket_indices=[4])
    assert str(reducer).startswith("parameters 5-9 (down.weight to last.weight)")
    overlaps = vl.get_env_device() != "cpu" and mpu.get_data_parallel_world_size() > 1
    comm, events = ParallelGroup(current_mesh().background_group() if overlaps else None).comm, []
    start = comm.start_all_reduce
    comm.start_all_reduce = lambda x: (events.extend(["bucket"] * overlaps), start(x))[1]
    model.first.weight.register_hook(lambda grad: events.append("first layer"))
    try:
        backward(model, 0)
    finally:
        del comm.start_all_reduce
    assert events == (["bucket", "first layer", "bucket"] if overlaps else ["first layer"])
    reducer.finish()
    assert_gradients(model, dense(0))


def test_no_bucket_begins_among_the_layers_collectives_when_a_rank_has_no_tokens():
    norm, row = ops.RMSNorm(8, sequence_parallel=True), vl.RowSequenceParallelLinear(8, 8)
    reducer, x = mpu.GradientReducer(nn.LayerList([norm])), tensor(draw(1, 2, 8))
    fill(row.weight, draw(8, 8))
    hidden = norm(row(x))
    with mock.patch("vendor_layers.training.bucket_group.FusedReduction") as bucket:
        hidden.sum().backward()
    bucket.assert_not_called()
    reducer.finish()
    close(norm.weight.grad, from_all(hidden.numpy())[0].sum((0, 1)))


def _three_four_twelve():
    """Shard gradients 3 and 4 on the first two ranks, and a replicated one of 12."""
    model = nn.LayerList([vl.ColumnParallelLinear(1, degree()), vl.Linear(1, 1, bias_attr=False)])
    reducer = mpu.GradientReducer(model)
    shard, replicated = model.parameters()
    ((shard * [3, 4, 0, 0][rank()]).sum() + (replicated * 12).sum()).backward()
    return model, reducer


def test_the_norm_counts_each_element_once():
    model, reducer = _three_four_twelve()
    assert reducer.clip_grad_norm(1.0) == pytest.approx(13)
    close(model[1].weight.grad, [[12 / 13]])


def test_the_optimizers_own_clip_becomes_global():
    model, reducer = _three_four_twelve()
    before = model[1].weight.numpy()
    reducer.step(
        paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1))
    )
    close(model[1].weight, before - 12 / 13)
    assert reducer.grad_norm == pytest.approx(13)


def _scaler():
    # Paddle turns its scaler off on the CPU, although all that it needs works there.
    amp_global_state().amp_dtype = "float16"
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        return paddle.amp.GradScaler(True, 1024, decr_every_n_nan_or_inf=1)


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    for main_grad in (False, True):
        model = Model()
        if main_grad:
            mix_precision_utils.MixPrecisionLayer(model, "float16")
        reducer, optimizer = (
            mpu.GradientReducer(model),
            paddle.optimizer.SGD(1.0, model.parameters()),
        )
        scaler = _scaler()
        x, grad = batch(0)
        scaler.scale((model(tensor(x)) * tensor(grad)).sum()).backward()
        if paddle.distributed.get_rank() == 1:
            gradient_of(model.up.weight).detach().fill_(np.inf)
        assert not reducer.step(optimizer, scaler=scaler)
        assert scaler._scale.item() == 512
        for name, parameter in model.named_parameters():
            np.testing.assert_array_equal(whole(parameter), WEIGHTS[name].astype("float32"))


def test_a_scaled_step_equals_an_unscaled_one():
    model, expected = Model(), dense(0)
    reducer, optimizer = mpu.GradientReducer(model), paddle.optimizer.SGD(1.0, model.parameters())
    scaler, (x, grad) = _scaler(), batch(0)
    scaler.scale((model(tensor(x)) * tensor(grad)).sum()).backward()
    assert scaler.is_enable()
    assert reducer.step(optimizer, scaler=scaler)
    for name, parameter in model.named_parameters():
        close(whole(parameter), WEIGHTS[name] - expected[name], 5e-5)


def test_a_step_refuses_to_unscale_twice():
    model, reducer = _three_four_twelve()
    optimizer, scaler = paddle.optimizer.SGD(1.0, model.parameters()), _scaler()
    scaler.unscale_(optimizer)
    with pytest.raises(UsageError, match="unscale again"):
        reducer.step(optimizer, scaler=scaler)


def test_a_parameter_groups_own_clip_covers_that_group():
    model, reducer = _three_four_twelve()
    shard, replicated = model.parameters()
    before = whole(shard), replicated.numpy()
    groups = [
        {"params": [shard], "grad_clip": nn.ClipGradByGlobalNorm(1)},
        {"params": [replicated]},
    ]
    assert reducer.step(paddle.optimizer.SGD(1.0, groups), max_norm=np.float32(6.5))
    close(whole(shard), before[0] - np.array([[3, 4, 0, 0]])[:, : degree()] / 5)
    close(replicated, before[1] - 6)


def test_an_overflow_without_a_scaler_warns():
    model, reducer = _three_four_twelve()
    if paddle.distributed.get_rank() == 1:
        model[0].weight.grad.detach().scale_(np.nan)
    with pytest.warns(UserWarning, match="skips this step"):
        assert not reducer.step(paddle.optimizer.SGD(1.0, model.parameters()))


def test_a_plain_step_finishes_for_a_loop_that_does_not():
    model = Model()
    mpu.GradientReducer(model)
    backward(model, 0)
    paddle.optimizer.SGD(0.0, model.parameters()).step()
    assert_gradients(model, dense(0))
