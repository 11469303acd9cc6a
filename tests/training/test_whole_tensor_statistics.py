"""Optimizers and clips that take a norm, with and without `reducer.step`."""

import numpy as np
import paddle
import pytest
from meshes import FOUR, ME, NPU, scaler, use, values, weights
from paddle import nn
from paddle.distributed import fleet
from paddle.incubate.distributed.models.moe.grad_clip import ClipGradForMOEByGlobalNorm
from support import close, draw, fill, tensor, whole

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.errors import UnsupportedError

pytestmark = [FOUR, NPU]
WEIGHTS, GRADS = (
    [draw(3, 6, seed=seed), draw(3, 1, seed=seed), draw(3, 3, seed=seed)] for seed in (0, 1)
)


def model_with_gradients():
    """A fused weight with a replicated head, one with an empty shard, and a whole one."""
    use(mp=2)
    fused = vl.ColumnParallelLinear(3, 6, output_sizes=(4, 2), granularity=2, kv_heads=1)
    model = nn.LayerList([fused, vl.ColumnParallelLinear(3, 1), vl.Linear(3, 3, bias_attr=False)])
    reducer = mpu.GradientReducer(model)
    for layer, weight in zip(model, WEIGHTS, strict=True):
        fill(layer.weight, weight)
    identity = paddle.eye(3)
    sum(
        (layer(identity) * tensor(g)).sum() for layer, g in zip(model, GRADS, strict=True)
    ).backward()
    return model, reducer


@pytest.mark.parametrize("way", ["reducer", "plain", "group"])
@pytest.mark.parametrize("clip", [nn.ClipGradByNorm, nn.ClipGradByGlobalNorm])
def test_a_clip_sees_whole_tensors(clip, way):
    model, reducer = model_with_gradients()
    if way == "group":
        optimizer = paddle.optimizer.SGD(
            1.0, [{"params": model.parameters(), "grad_clip": clip(0.5)}]
        )
    else:
        optimizer = paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clip(0.5))
    if way == "reducer":
        reducer.step(optimizer)
    else:
        reducer.finish()
        optimizer.step()
    norms = [np.linalg.norm(grad) for grad in GRADS]
    norms = norms if clip is nn.ClipGradByNorm else [np.linalg.norm(norms)] * 3
    for layer, weight, grad, norm in zip(model, WEIGHTS, GRADS, norms, strict=True):
        close(whole(layer.weight), weight - grad * min(1, 0.5 / norm))


TAKERS = {
    "Lamb": lambda p: paddle.optimizer.Lamb(parameters=p),
    "Lamb inside LookAhead": lambda p: paddle.incubate.LookAhead(
        paddle.optimizer.Lamb(parameters=p)
    ),
    "Lamb inside fleet's": lambda p: fleet.distributed_optimizer(
        paddle.optimizer.Lamb(parameters=p)
    ),
    "LarsMomentumOptimizer": lambda p: paddle.incubate.optimizer.LarsMomentumOptimizer(
        0.1, 0.9, parameter_list=p
    ),
    "ClipGradForMOEByGlobalNorm": lambda p: paddle.optimizer.SGD(
        1.0, p, grad_clip=ClipGradForMOEByGlobalNorm(1.0)
    ),
    "LBFGS": lambda p: paddle.optimizer.LBFGS(parameters=p),
}


@pytest.mark.parametrize("name", TAKERS)
def test_what_needs_whole_tensors_is_refused_before_anything_changes(name):
    model, reducer = model_with_gradients()
    optimizer = TAKERS[name](model.parameters())
    with pytest.raises(UnsupportedError, match=f"{name.split()[0]} takes norms"):
        reducer.step(optimizer)
    reducer.finish()
    with pytest.raises(UnsupportedError, match="takes norms"):
        optimizer.step(*[lambda: 0] * (name == "LBFGS"))
    for layer, weight in zip(model, WEIGHTS, strict=True):
        close(whole(layer.weight), weight, 0)


def test_lamb_may_have_the_parameters_that_are_whole():
    model, reducer = model_with_gradients()
    reducer.step(paddle.optimizer.Lamb(0.1, 0.01, parameters=model[2].parameters()))
    direction = GRADS[2] / (np.abs(GRADS[2]) + 1e-6) + 0.01 * WEIGHTS[2]
    ratio = np.linalg.norm(WEIGHTS[2]) / np.linalg.norm(direction)
    close(model[2].weight, WEIGHTS[2] - 0.1 * ratio * direction, 1e-4)


def test_paddles_clipping_function_counts_each_element_once():
    model, _ = model_with_gradients()
    close(nn.utils.clip_grad_norm_(model[2].weight, 1e9), np.linalg.norm(GRADS[2]))
    norm = np.linalg.norm(list(map(np.linalg.norm, GRADS)))
    close(nn.utils.clip_grad_norm_(iter(model.parameters()), 1.0), norm)
    close(model[2].weight.grad, GRADS[2] / norm)


@pytest.mark.parametrize("clip", [nn.ClipGradByNorm, nn.ClipGradByGlobalNorm])
def test_a_clip_called_directly_sees_whole_tensors(clip):
    model, reducer = model_with_gradients()
    reducer.finish()
    weight = model[0].weight
    ((_, clipped),) = clip(0.5)([(weight, weight.grad)])
    close(clipped, weight.grad.numpy() * 0.5 / np.linalg.norm(GRADS[0]))


def test_a_plain_global_clip_counts_every_ranks_experts():
    use()
    model, backward = weights(0.0, 0.0)
    model[1].weight.no_sync = True
    reducer = mpu.GradientReducer(model)
    backward(3, 4 * (ME == 1))
    reducer.finish()
    paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0)).step()
    assert values(model) == [-0.6, -0.8 * (ME == 1)]


def test_a_clip_of_each_tensor_must_be_told_a_shard_from_an_expert():
    use(mp=2)
    model, backward = weights(0.0)
    model[0].weight.is_distributed = True
    optimizer = paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=nn.ClipGradByNorm(1.0))
    backward(3 + ME)
    with pytest.raises(UnsupportedError, match="a shard or a whole expert"):
        optimizer.step()
    model[0].weight.no_sync = True
    optimizer.step()
    assert values(model) == [-1]


def test_paddles_scaler_skips_on_every_rank_if_one_shard_overflows():
    model, reducer = model_with_gradients()
    reducer.finish()
    if mpu.get_tensor_model_parallel_rank():
        model[0].weight.grad.detach().scale_(np.inf)
    scaler().step(paddle.optimizer.SGD(1.0, model.parameters()))
    for layer, weight in zip(model, WEIGHTS, strict=True):
        close(whole(layer.weight), weight, 0)
