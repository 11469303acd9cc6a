"""With no reducer and no mark, Paddle's own calls give the dense update, or name the parameter."""

import gc
import itertools
import math

import numpy as np
import paddle
import pytest
from meshes import FOUR, ME, NPU, TWO, WORLD, scaler, use, values, weights
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.optimizer import SGD
from support import close, draw, fill, tensor, whole

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.errors import UsageError
from vendor_layers.mesh.axes import at_degree_one
from vendor_layers.mesh.records import shard_of
from vendor_layers.training import bucket_group

pytestmark = [TWO, NPU]
X = draw(6, 4)


class Model(nn.Layer):
    """Whole parameters on shares of the tokens, on shares of the heads, and on everything."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head_norm = nn.Linear(4, 4), nn.LayerNorm(4), ops.RMSNorm(2)
        self.up = vl.ColumnSequenceParallelLinear(4, 8, gather_output=False, granularity=2)
        self.down = vl.RowSequenceParallelLinear(8, 4, input_is_parallel=True, granularity=2)
        self.after, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.call = lambda layer, x: layer(x)
        for seed, parameter in enumerate(self.parameters()):
            fill(parameter, draw(*shard_of(parameter).layout.shape, seed=seed) / 2)

    def forward(self, x):
        x = mpu.scatter_to_sequence_parallel_region(self.first(x))
        heads = self.up(self.call(self.norm, x)).reshape([0, -1, 2])
        x = x + self.call(self.down, self.head_norm(heads).flatten(1))
        x = mpu.gather_from_sequence_parallel_region(self.call(self.after, x), False)
        return self.last(x).square().mean()


def trained(model, loss=None, before_step=None, build=None, steps=3, x=X):
    optimizer = (build or (lambda parameters: SGD(0.1, parameters)))(model.parameters())
    for _ in range(steps):
        (loss or (lambda m, x: m(x)))(model, tensor(x, False)).backward()
        before_step and before_step(model)
        optimizer.step()
        optimizer.clear_grad()
    return model


def assert_as_dense(model, **options):
    with at_degree_one(()):
        dense = trained(Model(), **options)
    for mine, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        close(whole(mine), theirs.numpy(), 1e-4)


def partial(model):
    return [p for layer in (model.norm, model.head_norm, model.after) for p in layer.parameters()]


@pytest.mark.parametrize("x", [X, np.ones((6, 4))], ids=["any", "equal shares"])
@pytest.mark.parametrize("way", ["plain", "marked", "recomputed", "reducer", "marked needlessly"])
def test_whole_parameters_on_split_data_get_the_dense_update(way, x):
    use(mp=2)
    model = Model()
    if way.startswith("marked"):
        mpu.mark_partial_gradient(*partial(model), *[model.first] * (way != "marked"))
    if way == "recomputed":
        model.call = mpu.checkpoint
    if way == "reducer":
        mpu.GradientReducer(model)
    assert_as_dense(trained(model, x=x), x=x)


def sum_by_hand(model):
    for parameter in partial(model):
        paddle.distributed.all_reduce(parameter.grad, group=mpu.get_tensor_model_parallel_group())


@pytest.mark.parametrize("way", ["by hand", "by hand, marked", "own hooks", "Paddle's hooks"])
def test_a_sum_that_the_loop_has_made_is_not_made_again(way):
    use(mp=2)
    model = Model()
    if way in ("by hand, marked", "Paddle's hooks"):
        mpu.mark_partial_gradient(*partial(model))
    if way == "Paddle's hooks":
        sequence_parallel_utils.register_sequence_parallel_allreduce_hooks(model, 1, False)
    for parameter in partial(model) if way == "own hooks" else ():
        parameter.register_hook(mpu.reduce_from_tensor_model_parallel_region)
    assert_as_dense(trained(model, before_step=sum_by_hand if "hand" in way else None))


def test_a_parameter_that_is_thawed_later_is_summed_too():
    def run(model):
        model.norm.weight.stop_gradient, optimizer = True, SGD(0.1, model.parameters())
        for step in range(7):
            model.norm.weight.stop_gradient = step < 5
            model(tensor(X, False)).backward()
            optimizer.step()
            optimizer.clear_grad()
        return model.norm.weight.numpy()

    use(mp=2)
    with at_degree_one(()):
        expected = run(Model())
    close(run(Model()), expected, 1e-4)


def regularised(model, x):
    return model(x) + model.norm.weight.square().sum()


def gated(model, x):
    gate = model.last(x).mean()
    return model.down(model.up(mpu.scatter_to_sequence_parallel_region(x)) * gate).sum()


def on_own_batch(model, x):
    return model(x) + model.last(x * (1 + ME)).sum()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (regularised, r"norm\.weight .* both from work .*copy_to_tensor_model_parallel_region"),
        (gated, r"last\.weight .* If it is this rank's shard"),
        (on_own_batch, r"last\.weight .* differs between ranks .* the same batch"),
    ],
)
def test_a_sum_that_cannot_be_inferred_is_refused_by_name_before_the_update(loss, message):
    use(mp=2)
    model = Model()
    before = [parameter.numpy() for parameter in model.parameters()]
    with pytest.raises(UsageError, match=message):
        trained(model, loss)
    np.testing.assert_equal([parameter.numpy() for parameter in model.parameters()], before)


@pytest.mark.parametrize("mesh", [{}, {"mp": 2}], ids=str)
def test_a_loop_may_scale_unreduced_gradients_but_not_clip_them(mesh):
    def scale(factor):
        return lambda model: [p.grad.detach().scale_(factor(p.grad)) for p in model.parameters()]

    use(**mesh)
    x = draw(6, 4, seed=mpu.get_data_parallel_rank())
    trained(Model(), before_step=scale(lambda grad: 0.5), x=x)
    with pytest.raises(UsageError, match=r"changed the gradient of .* only a part"):
        trained(Model(), before_step=scale(lambda grad: 1 / np.linalg.norm(grad.numpy())), x=x)


def test_a_use_that_begins_in_a_later_step_is_judged_then():
    use(mp=2)
    losses = iter([Model.forward] * 5 + [regularised])
    with pytest.raises(UsageError, match=r"norm\.weight .* both from work"):
        trained(Model(), lambda model, x: next(losses)(model, x), steps=6)


def test_a_parameter_may_see_shares_in_some_steps_and_everything_in_others():
    def run():
        turns = itertools.cycle(
            [
                Model.forward,
                lambda m, x: (
                    m.after(x).square().mean()
                    + 0 * m.up(mpu.scatter_to_sequence_parallel_region(x)).sum()
                ),
            ]
        )
        return trained(
            Model(), lambda model, x: next(turns)(model, x), steps=5
        ).after.weight.numpy()

    use(mp=2)
    with at_degree_one(()):
        expected = run()
    close(run(), expected, 1e-4)


def test_a_whole_activation_among_split_heads_is_refused_even_if_only_shards_come_before_it():
    use(mp=2)
    table, up = vl.VocabParallelEmbedding(4, 4), vl.ColumnParallelLinear(4, 8, gather_output=False)
    down, x = vl.RowParallelLinear(8, 4, input_is_parallel=True), table(paddle.arange(4))
    with pytest.raises(UsageError, match=r"weight .* is wrong.*copy_to_tensor_model_parallel"):
        down(up(x) * x).sum().backward()


def test_a_norm_with_a_weight_for_each_channel_may_be_a_shard():
    use(mp=2)
    up, down = (
        vl.ColumnParallelLinear(4, 8, gather_output=False),
        vl.RowParallelLinear(8, 4, input_is_parallel=True),
    )
    model = nn.Sequential(("up", up), ("norm", nn.BatchNorm1D(4)), ("down", down))
    with pytest.raises(UsageError, match=r"norm\.weight .* If it is this rank's shard"):
        trained(model, lambda model, x: model(x).square().sum())


@TWO
def test_running_statistics_and_plain_tensors_are_each_data_ranks_own():
    use()
    norm, own = nn.BatchNorm1D(4), tensor(np.zeros((6, 4)))
    optimizer = SGD(1.0, [*norm.parameters(), own])
    for _ in range(2):
        (norm(tensor(X + ME, False)).sum() + (own * ME).sum()).backward()
        optimizer.step()
        optimizer.clear_grad()
    close(own, np.full((6, 4), -2.0 * ME))
    close(norm._mean, 0.19 * (X + ME).mean(0))


@TWO
@pytest.mark.parametrize("mesh", [{"mp": 2}, {"sep": 2}], ids=str)
def test_data_parallel_over_ranks_that_are_not_replicas_is_refused(mesh):
    use(**mesh)
    with pytest.raises(UsageError, match="DataParallel is averaging"):
        trained(paddle.DataParallel(Model()))


def test_a_penalty_on_context_ranks_is_shared_among_them_or_refused():
    def loss(layer, x, share):
        losses = layer(mpu.get_batch_on_this_cp_rank(x[:, :1], 0))
        return mpu.context_parallel_loss(losses) + share(layer.weight.sum())

    use(sep=2)
    (layer,), _ = weights(0.0)
    trained(layer, lambda *given: loss(*given, mpu.context_parallel_loss), steps=1)
    assert values(layer) == [-0.1 * (X[:, 0].mean() + 1)]
    with pytest.raises(UsageError, match="would count 2 times"):
        trained(layer, lambda *given: loss(*given, lambda term: term), steps=1)


def test_a_loop_that_updates_by_hand_is_caught():
    use(mp=2)
    model = Model()
    with pytest.raises(UsageError, match=r"has drifted apart .* by hand"):
        for _ in range(16):
            model(tensor(X, False)).backward()
            for parameter in model.parameters():
                parameter.set_value(parameter - 0.001 * parameter.grad)


@pytest.mark.parametrize("has_reducer", [False, True])
@pytest.mark.parametrize("mesh", [{}, {"mp": 2}, {"sep": 2}], ids=str)
def test_a_parameter_that_drifts_is_named(mesh, has_reducer):
    use(**mesh)
    model = Model()
    optimizer, reducer = SGD(0.01, model.parameters()), has_reducer and mpu.GradientReducer(model)
    with pytest.raises(UsageError, match=r"after\.bias.* differs between ranks \[0, 1\].* drifted"):
        for step in range(8):
            model(mpu.get_batch_on_this_cp_rank(tensor(X, False), 0)).backward()
            reducer.step(optimizer) if reducer else optimizer.step()
            optimizer.clear_grad()
            if (step, ME) == (4, 1):
                model.after.bias.set_value(model.after.bias + tensor([0, 1e-3, 0, 0], False))
    assert step == 7


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("mesh", "share"), [({}, 0.5), ({"sep": 2}, 1)], ids=["data", "context"])
def test_replicas_are_reduced_once(mesh, share, by_hand):
    use(**mesh)
    model, backward = weights(0.0, 0.0)
    optimizer = SGD(1.0, model.parameters())
    for _ in range(3):
        backward(1 + ME, 10 * ME)
        for parameter in model.parameters() if by_hand else ():
            paddle.distributed.all_reduce(parameter.grad.detach().scale_(share))
        optimizer.step()
        optimizer.clear_grad()
    assert values(model) == [-9 * share, -30 * share]


@pytest.mark.parametrize("is_cut", [False, True])
def test_equal_gradients_on_context_ranks_are_summed_only_if_the_sequence_was_cut(is_cut):
    use(sep=2)
    (layer,), _ = weights(0.0)
    x = paddle.ones([1, 4, 1])
    layer(mpu.get_batch_on_this_cp_rank(x) if is_cut else x).sum().backward()
    SGD(1.0, layer.parameters()).step()
    assert values(layer) == [-4]


def test_a_model_that_is_one_ranks_own_needs_no_other():
    for mesh in ({}, {"mp": 2}):
        use(**mesh)
        model, backward = weights(float(ME))
        model[0].weight.no_sync = not mesh
        if ME == 0:
            backward(2)
            SGD(1.0, model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0)).step()
        assert values(model) == [ME or -1]


CLIPS = {
    "norm 2": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "norm 1": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1, 1),
    "norm inf": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1, math.inf),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.05),
}


@pytest.mark.parametrize("clip", CLIPS)
def test_paddles_clipping_functions_see_whole_gradients(clip):
    if clip != "norm 2" and vl.get_env_device() != "cpu":
        pytest.skip("the dense reference would need kernels that Ascend lacks")
    use(mp=2)
    assert_as_dense(trained(Model(), before_step=CLIPS[clip]), before_step=CLIPS[clip])


@pytest.mark.parametrize("wrap", [lambda inner: inner, fleet.distributed_optimizer])
def test_each_parameter_group_has_a_norm_of_its_own(wrap):
    def build(parameters):
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2]}]
        return SGD(0.1, groups, grad_clip=nn.ClipGradByGlobalNorm(0.1))

    use(mp=2)
    assert_as_dense(trained(Model(), build=lambda p: wrap(build(p))), build=build)


def test_lbfgs_sees_the_loss_and_the_gradient_of_all_the_data():
    if vl.get_env_device() != "cpu":
        pytest.skip("Paddle's LBFGS is for the CPU and the GPU")
    use()
    (layer,), _ = weights(0.0)
    optimizer = paddle.optimizer.LBFGS(parameters=layer.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimizer.clear_grad()
        (loss := (layer.weight.sum() - 4 * ME) ** 2).backward()
        return loss

    optimizer.step(closure)
    assert layer.weight.item() == pytest.approx(2, 1e-3)


def stages():
    def start(seed):
        return nn.initializer.Assign(draw(4, 4, seed=seed).astype("float32"))

    use(pp=2)
    tied = [SharedLayerDesc("tied", nn.Linear, None, "weight", 4, 4, start(0), False) for _ in "ab"]
    middle = [LayerDesc(nn.Linear, 4, 4, start(seed), False) for seed in (1, 2)]
    model = PipelineLayer([tied[0], *middle, tied[1]], loss_fn=lambda out, _: out.sum())
    return model, mpu.pipeline_schedule(model, 1, 6)


@TWO
@FOUR
@pytest.mark.parametrize("way", ["optimizer", "function", "fleet"])
def test_under_a_pipeline_a_clip_takes_the_whole_models_norm(way):
    model, schedule = stages()
    clip = None if way == "function" else nn.ClipGradByGlobalNorm(1.0)
    optimizer = SGD(0.5, model.parameters(), grad_clip=clip)
    optimizer = fleet.distributed_optimizer(optimizer) if way == "fleet" else optimizer
    t, a, b = (draw(4, 4, seed=seed) for seed in range(3))
    replicas = range(WORLD // 2)
    for _ in range(2):
        x = tensor(draw(6, 4, seed=mpu.get_data_parallel_rank()), False)
        schedule.forward_backward_pipeline([x, x], None)
        if way == "function":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.clear_grad()
        x, ones = np.mean([draw(6, 4, seed=seed) for seed in replicas], 0), np.ones((6, 4))
        dt = x.T @ ones @ (a @ b @ t).T + (x @ t @ a @ b).T @ ones
        grads = dt, (x @ t).T @ ones @ (b @ t).T, (x @ t @ a).T @ ones @ t.T
        factor = 0.5 / np.sqrt(sum((grad**2).sum() for grad in grads))
        t, a, b = (w - factor * grad for w, grad in zip((t, a, b), grads, strict=True))
    close(model.shared_layers["tied"].weight, t)


@TWO
def test_an_overflow_on_one_stage_skips_the_step_on_both():
    model, schedule = stages()
    own_scaler, x = scaler(), tensor(X, False)
    before = [parameter.numpy() for parameter in model.parameters()]
    schedule.forward_backward_pipeline([x, x], own_scaler)
    if ME == 0:
        model.parameters()[-1].grad.detach().scale_(math.inf)
    own_scaler.step(SGD(1.0, model.parameters()))
    np.testing.assert_equal([parameter.numpy() for parameter in model.parameters()], before)


@FOUR
def test_norms_between_2d_layers_and_experts_need_no_reducer():
    def run():
        paddle.seed(0)
        experts = vl.MixtureOfExperts(4, 4, 2, tp_2d=True)
        up, down = vl.ColumnParallelLinear2D(4, 8, granularity=2), vl.RowParallelLinear2D(8, 4)
        model = nn.LayerList([vl.RMSNorm2D(4), ops.RMSNorm(2), experts, up, down])
        x = model[0](mpu.scatter_to_2d_parallel_region(tensor(X, False)))
        out, balance = experts(down(model[1](up(x).reshape([0, -1, 2])).flatten(1)))
        loss = mpu.gather_from_2d_parallel_region(out).square().sum() + balance
        loss.backward()
        SGD(1.0, model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.1)).step()
        return model[1].weight.numpy(), experts.gate.weight.numpy()

    for mesh in ({"tp_x": 2, "tp_y": 2}, {"tp_x": 2, "expert_parallel_size": 2}):
        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel(**mesh)
        found = run()
        with at_degree_one(()):
            for mine, dense in zip(found, run(), strict=True):
                close(mine, dense, 1e-4)


@NPU
@pytest.mark.parametrize("splits_parameters", [False, True])
def test_fleets_sharded_optimizer_sees_each_steps_gradient(splits_parameters):
    use(sharding=2)
    configs = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
    configs.split_param = splits_parameters
    layer = vl.Linear(256, 256, nn.initializer.Constant(0.0))
    optimizer = fleet.distributed_optimizer(SGD(1.0, layer.parameters()))
    for _ in range(3):
        layer(paddle.full([1, 256], 1.0 + ME)).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    close(layer.weight, np.full((256, 256), -4.5))


@NPU
@pytest.mark.parametrize("skipped", ["the batch", "one parameter"])
@pytest.mark.parametrize("meeting", ["all_reduce", "barrier"])
def test_a_rank_may_skip_work_and_meet_the_others_before_the_step(meeting, skipped, monkeypatch):
    monkeypatch.setattr(bucket_group, "_SECONDS_FOR_A_LATE_RANK", 0.3)
    use()
    model, backward = weights(0.0, 0.0)
    optimizer, reducer = SGD(1.0, model.parameters()), mpu.GradientReducer(model, bucket_size=1)
    for step in range(3):
        if (ME, step) != (1, 1):
            backward(1, 2)
        elif skipped == "one parameter":
            model[0].weight.sum().backward()
        if meeting == "barrier":
            paddle.distributed.barrier()
        else:
            paddle.distributed.all_reduce(
                one := paddle.ones([1]), group=mpu.get_data_parallel_group()
            )
            assert one.item() == 2
        reducer.step(optimizer)
        optimizer.clear_grad()
    assert values(model) == [-2.5 if skipped == "the batch" else -3, -5]


def test_what_was_built_before_the_groups_is_right_or_refused():
    mpu.destroy_model_parallel()
    paddle.seed(0)
    loss, gathered, model = vl.ParallelCrossEntropy(), vl.ColumnParallelLinear(4, 4), Model()
    refused = [model.up, vl.ColumnParallelLinear(4, 4, gather_output=False)]
    refused += [vl.MixtureOfExperts(4, 4, 2), vl.RMSNorm2D(4), vl.ColumnParallelLinear2D(4, 4)]
    reducer = mpu.GradientReducer(gathered)
    use(mp=2)
    logits, labels = tensor(X, False), paddle.to_tensor([0, 1, 2, 3, 0, 1])
    expected = np.log(np.exp(X).sum(1)) - X[range(6), labels.numpy()]
    for given in (logits, mpu.scatter_to_tensor_model_parallel_region(logits)):
        close(loss(given, labels).flatten(), expected)
    close(gathered(logits), X @ gathered.weight.numpy())
    for layer in refused:
        with pytest.raises(UsageError, match="built before the tensor group"):
            layer(logits)
    with pytest.raises(UsageError, match="groups were made after this reducer"):
        reducer.finish()


def test_a_reducer_leaves_frozen_objects_frozen_and_others_not():
    use()
    kept = []
    gc.freeze()
    try:
        model, _ = weights(0.0)
        mpu.GradientReducer(model)
        young = set(map(id, gc.get_objects()))
        assert id(model) in young and id(kept) not in young
    finally:
        gc.unfreeze()
