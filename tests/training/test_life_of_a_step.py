"""Loops that `test_any_loop` does not draw."""

import copy

import meshes
import numpy as np
import paddle
import pytest
from meshes import ME, NPU, TWO, use, values, weights
from paddle import nn
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.optimizer import SGD

from vendor_layers import mpu
from vendor_layers.errors import UsageError

pytestmark = [TWO, NPU]


def optimizers_of(model, **options):
    return [SGD(1.0, part.parameters(), **options) for part in model]


@pytest.mark.parametrize("change", ["zero", "negate", "scale"])
def test_a_gradient_changed_on_one_rank_before_finish_counts_as_changed(change):
    use()
    model, backward = weights(0.0)
    reducer = mpu.GradientReducer(model)
    backward(4)
    if ME and change == "scale":
        model[0].weight.grad.detach().scale_(0.5)
    elif ME:
        model[0].weight.grad.set_value(np.full((1, 1), -4.0 * (change == "negate"), "float32"))
    reducer.finish()
    assert model[0].weight.grad.item() == {"zero": 2, "negate": 0, "scale": 3}[change]


def test_each_optimizer_may_have_its_own_limit_on_the_whole_norm():
    use()
    model, backward = weights(0.0, 0.0, 0.0)
    reducer = mpu.GradientReducer(model)
    backward(3, 4, 12)
    for optimizer, limit in zip(optimizers_of(model), (1.3, 6.5, None), strict=True):
        reducer.step(optimizer, max_norm=limit)
    assert values(model) == [-0.3, -2, -1.2]  # without a limit, as the first step left it


def test_a_parameter_in_two_optimizers_is_unscaled_and_clipped_once():
    use()
    model, backward = weights(0.0, 0.0)
    reducer, scaler = mpu.GradientReducer(model), meshes.scaler(incr_every_n_steps=1)
    backward(3, 4, scale=1024)
    for optimizer in [SGD(1.0, model.parameters()), SGD(1.0, model[1].parameters())]:
        reducer.step(optimizer, max_norm=1, scaler=scaler)
    assert values(model) == [-0.6, -1.6]
    assert scaler.scale(paddle.ones([1])).item() == 2048


def test_an_optimizers_own_clip_covers_its_own_parameters():
    use()
    model, backward = weights(0.0, 0.0)
    reducer = mpu.GradientReducer(model)
    backward(3, 4)
    for optimizer in optimizers_of(model, grad_clip=nn.ClipGradByGlobalNorm(3.5)):
        reducer.step(optimizer)
    assert values(model) == [-3, -3.5]


def test_a_plain_step_may_follow_the_reducers():
    use()
    model, backward = weights(0.0, 0.0)
    reducer, (first, second) = mpu.GradientReducer(model), optimizers_of(model)
    backward(3, 4, scale=1024)
    reducer.step(first, max_norm=1, scaler=meshes.scaler())
    reducer.finish()
    second.step()
    assert values(model) == [-0.6, -0.8]


def test_an_optimizer_that_steps_less_often_accumulates_across_loss_scales():
    use()
    model, backward = weights(0.0, 0.0)
    reducer, (often, seldom) = mpu.GradientReducer(model), optimizers_of(model)
    scaler = meshes.scaler(incr_every_n_steps=1)
    for turn in range(3):
        if ME or turn != 1:
            backward(2, 4, scale=scaler.scale(paddle.ones([1])).item())
        reducer.step(often, scaler=scaler)
        often.clear_grad()
    reducer.step(seldom, scaler=scaler)
    assert values(model) == [-5, -10]


@pytest.mark.parametrize("overflows", [False, True])
def test_two_reducers_share_a_scaler(overflows):
    use()
    model, backward = weights(0.0, 0.0)
    reducers, scaler = list(map(mpu.GradientReducer, model)), meshes.scaler(incr_every_n_steps=1)
    backward(np.inf if overflows and ME else 3, 4, scale=1024)
    for reducer, optimizer in zip(reducers, optimizers_of(model), strict=True):
        reducer.step(optimizer, scaler=scaler)
    assert values(model) == [0 if overflows else -3, -4]
    assert scaler.scale(paddle.ones([1])).item() == (512 if overflows else 2048)


def test_one_optimizer_spans_two_reducers_and_a_loose_parameter():
    use()
    model, backward = weights(0.0, 0.0, 0.0)
    reducer, _other = mpu.GradientReducer(model[0]), mpu.GradientReducer(model[1])
    backward(2, 8 * ME, 5, scale=1024)
    reducer.step(SGD(1.0, model.parameters()), max_norm=1, scaler=meshes.scaler())
    assert values(model) == [-1, -4, -5]


def test_weights_may_be_rolled_back_or_perturbed_between_two_backward_passes():
    use()
    model, backward = weights(0.0)
    reducer, optimizer = mpu.GradientReducer(model), SGD(1.0, model.parameters())
    saved = copy.deepcopy(model.state_dict())
    for _ in range(3):
        backward(100)
        model[0].weight.set_value(np.full((1, 1), 7, "float32"))
        backward(100)
        optimizer.clear_grad()
        model.set_state_dict(saved)
        backward(2 * ME)
        reducer.step(optimizer)
        optimizer.clear_grad()
    assert values(model) == [-1]


@pytest.mark.parametrize("has_reducer", [False, True])
@pytest.mark.parametrize("is_reduced", [False, True])
def test_updates_by_hand_are_caught_if_the_replicas_go_apart(has_reducer, is_reduced):
    use()
    model, backward = weights(0.0)
    weight, caught = model[0].weight, []
    if has_reducer:
        mpu.GradientReducer(model, overlap=False)
    for _ in range(14):
        try:
            backward(1 + ME / 7)
        except UsageError as error:
            caught.append(str(error))
        grad = weight.grad.detach()
        paddle.distributed.all_reduce(grad if is_reduced else paddle.ones([1]))
        weight.set_value(weight - grad)
        model.clear_gradients()
    assert len(caught) == (not is_reduced) and all("reducer.finish()" in text for text in caught)


def test_a_layer_added_after_the_reducer_is_refused():
    use()
    model, backward = weights(0.0)
    reducer = mpu.GradientReducer(model)
    model.append(nn.Linear(1, 1, bias_attr=False))
    backward(1, 1)
    with pytest.raises(UsageError, match=r"1\.weight was added after"):
        reducer.finish()
    with pytest.raises(UsageError, match=r"1\.weight was added after"):
        reducer.step(SGD(1.0, model.parameters()))


def test_paddles_hooks_rest_while_a_reducer_works():
    use(mp=2)
    model, backward = weights(0.0)
    mpu.mark_partial_gradient(model)
    sequence_parallel_utils.register_sequence_parallel_allreduce_hooks(model, 1, False)
    mpu.GradientReducer(model)
    reducer = mpu.GradientReducer(model)
    backward(ME + 1)
    backward(ME + 1)  # Paddle's would sum the first sum again
    reducer.finish()
    assert model[0].weight.grad.item() == 6
    reducer.close()
    model.clear_gradients()
    backward(ME + 1)
    assert model[0].weight.grad.item() == 3


@pytest.mark.parametrize("listing", [lambda p: p, lambda p: iter([p])], ids=["bare", "iterator"])
def test_a_groups_parameters_may_be_listed_in_any_way(listing):
    use()
    model, backward = weights(0.0, 0.0)
    reducer = mpu.GradientReducer(model)
    groups = [{"params": model[0].weight}, {"params": listing(model[1].weight)}]
    backward(30, 40)
    reducer.step(SGD(1.0, groups, grad_clip=nn.ClipGradByGlobalNorm(1.0)))
    assert values(model) == [-1, -1]  # a norm for each group, as in Paddle


@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("tensor_degree", [1, 2])
def test_gradients_may_be_assigned_by_hand(tensor_degree, clears):
    use(mp=tensor_degree)
    model, _ = weights(0.0, 0.0)
    mpu.mark_partial_gradient(model)
    reducer, optimizers = mpu.GradientReducer(model), optimizers_of(model)
    for part, optimizer in [*zip(model, optimizers, strict=True)] * 3:
        part.weight.grad = paddle.grad(part.weight.sum() * (ME + 1), [part.weight])[0]
        reducer.step(optimizer)
        if clears:
            optimizer.clear_grad()
    assert values(model) == [-4.5 * tensor_degree] * 2


@pytest.mark.parametrize("plain", [False, True])
def test_assigning_to_a_finished_gradient_is_an_edit(plain):
    use(mp=2)
    model, backward = weights(0.0, 0.0)
    mpu.mark_partial_gradient(model)
    reducer, optimizer = mpu.GradientReducer(model), SGD(1.0, model.parameters())
    for _ in range(2):
        backward(ME + 1, 0)
        reducer.finish()
        for parameter in model.parameters():
            parameter.grad = parameter.grad / 3
        optimizer.step() if plain else reducer.step(optimizer)
        optimizer.clear_grad()
    assert values(model) == [-2, 0]


def test_a_late_mark_is_followed_or_refused():
    use()
    model, backward = weights(0.0, 0.0)
    reducer = mpu.GradientReducer(model)
    model[1].weight.need_clip = False
    backward(30, 40)
    reducer.step(SGD(1.0, model.parameters()), max_norm=1)
    assert values(model) == [-1, -40]
    model[1].weight.no_sync = True
    with pytest.raises(UsageError, match=r"1\.weight was marked after"):
        reducer.finish()


def test_clipping_between_two_steps_sees_unscaled_gradients():
    use()
    model, backward = weights(0.0, 0.0)
    reducer, (first, second) = mpu.GradientReducer(model), optimizers_of(model)
    scaler = meshes.scaler()
    backward(3, 4, scale=1024)
    reducer.step(first, scaler=scaler)
    assert reducer.clip_grad_norm(2.5) == pytest.approx(5)
    reducer.step(second, scaler=scaler)
    assert values(model) == [-3, -2]


@pytest.mark.parametrize("finishes", [False, True])
def test_a_reducer_that_steps_less_often_follows_the_shared_scale(finishes):
    use()
    model, backward = weights(0.0, 0.0)
    reducers, optimizers = list(map(mpu.GradientReducer, model)), optimizers_of(model)
    scaler = meshes.scaler(incr_every_n_steps=1)
    for turn in range(7):
        backward(1, 1, scale=scaler.scale(paddle.ones([1])).item())
        for which in [0] if turn % 3 else [0, 1]:
            if finishes:
                reducers[which].finish()
            reducers[which].step(optimizers[which], scaler=scaler)
            optimizers[which].clear_grad()
    assert values(model) == [-7, -7]


def test_an_overflow_in_a_gradient_that_nothing_clears_skips_one_step():
    use()
    model, backward = weights(0.0, 0.0, 0.0)
    reducer, (often, _, seldom) = mpu.GradientReducer(model), optimizers_of(model)
    scaler, taken = meshes.scaler(), []
    for turn in range(3):
        backward(1, 1 if turn else np.inf, 1, scale=scaler.scale(paddle.ones([1])).item())
        taken.append(reducer.step(often, scaler=scaler))
        often.clear_grad()
    reducer.step(seldom, scaler=scaler)
    assert taken == [False, True, True] and values(model) == [-2, 0, -3]


def test_one_optimizer_spans_another_reducers_uneven_experts():
    use()
    (shared, to_shared), (experts, to_experts) = weights(0.0), weights(*[0.0] * (1 + ME))
    for parameter in experts.parameters():
        parameter.no_sync = True
    reducer, _other = mpu.GradientReducer(shared), mpu.GradientReducer(experts)
    to_shared(2 * ME)
    to_experts(*[3 + ME] * (1 + ME))
    reducer.step(SGD(1.0, shared.parameters() + experts.parameters()))
    assert values(shared) == [-1] and values(experts) == [-3 - ME] * (1 + ME)
