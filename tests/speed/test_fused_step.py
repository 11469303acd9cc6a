"""The backend's AdamW against Paddle's own, and the memory that large tensors come from."""

import copy
import gc
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from support import close, draw, tensor, variables

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.backends.cpu import memory


def calls(operation):
    return vl.explain().to_dict()["operations"][operation]["calls"]


def groups(model):
    first = {
        "params": model[0].parameters(),
        "learning_rate": 0.3,
        "beta1": 0.5,
        "weight_decay": 0.4,
    }
    return [first, {"params": model[1].parameters()}]


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        (lambda model: {}, 4),
        (lambda model: {"weight_decay": 0.5, "apply_decay_param_fun": lambda n: ".w_" in n}, 4),
        (lambda model: {"parameters": groups(model)}, 4),
        (lambda model: {"parameters": model[0].parameters()}, 2),
        (lambda model: {"learning_rate": paddle.optimizer.lr.StepDecay(0.1, 1), "beta2": 0.9}, 4),
        (lambda model: {"amsgrad": True}, 0),
        (lambda model: {"grad_clip": nn.ClipGradByValue(0.01)}, 0),
    ],
    ids=["plain", "decay", "groups", "some", "schedule", "amsgrad", "clip by value"],
)
def test_a_step_is_paddles_with_paddles_state(options, fused):
    paddle.seed(0)
    ours = nn.Sequential(nn.Linear(5, 37), nn.Linear(37, 3))
    models = ours, theirs = ours, copy.deepcopy(ours)
    optimizers = [
        paddle.optimizer.AdamW(**{"learning_rate": 0.05, "parameters": m.parameters()} | options(m))
        for m in models
    ]
    reducer, before = mpu.GradientReducer(ours), calls("adamw")
    for step in range(4):
        for model in models:
            model(tensor(draw(4, 5, seed=step))).square().sum().backward()
        reducer.step(optimizers[0], max_norm=0.5)
        norm = np.linalg.norm(np.concatenate([p.grad.numpy().ravel() for p in theirs.parameters()]))
        for parameter in theirs.parameters():
            parameter.grad.detach().scale_(0.5 / norm)
        optimizers[1].step()
        close(np.array(reducer.grad_norm), norm)
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            close(mine, other.numpy())
            close(mine.grad, other.grad.numpy())
        for model in models:
            model.clear_gradients()
    assert calls("adamw") - before == 4 * fused
    for mine, other in zip(*(o.state_dict().values() for o in optimizers), strict=True):
        if isinstance(mine, paddle.Tensor):
            close(mine, other.numpy())


def test_a_backward_after_the_update_is_refused():
    layer = vl.Linear(4, 4)
    reducer = mpu.GradientReducer(layer)
    late, early = (layer(tensor(draw(2, 4))).sum() for _ in range(2))
    early.backward()
    reducer.step(paddle.optimizer.AdamW(parameters=layer.parameters()))
    with pytest.raises(OSError, match="changed in place"):
        late.backward()


def test_a_tied_table_gets_the_backends_gradient_to_any_order():
    layer, ids = vl.VocabParallelEmbedding(5, 3), paddle.to_tensor([[1, 4, 1]], "int32")
    mpu.parallel_matmul(tensor(draw(2, 3)), layer.weight)
    counts, before = np.array([[0], [2], [0], [0], [1]]), calls("embedding_gradient")
    layer(ids).square().sum().backward()
    close(layer.weight.grad, 2 * counts * layer.weight.numpy())
    assert calls("embedding_gradient") == before + 1
    (slope,) = paddle.grad(layer(ids).square().sum(), layer.weight, create_graph=True)
    close(paddle.grad(slope.sum(), layer.weight)[0], 2 * counts * np.ones((5, 3)))


def test_the_pool_reuses_memory_that_no_view_holds_and_gives_it_back():
    vl.explain(), gc.collect()
    held, chance, live = memory.pool.release(), np.random.default_rng(0), []
    for turn in range(300):
        if live and chance.random() < 0.5:
            view, value = live.pop(chance.integers(len(live)))
            assert (view.numpy() == value).all()
        else:
            live.append((memory.empty([2, chance.integers(2**14, 2**17)]).fill_(turn)[1], turn))
    assert memory.pool.release() <= held + (256 << 20)
    live = view = None
    vl.release_memory()
    assert memory.pool.release() == held
    assert len({memory.empty([512, 512]).data_ptr() for _ in range(3)}) == 1
    with variables(VENDOR_LAYERS_NO_POOL="1"):
        vl.explain()
        assert memory.pool is None


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize(
    "operation",
    [
        lambda x, weight: ops.swiglu(x, x + 1),
        ops.rms_norm,
        lambda x, weight: ops.add_rms_norm(x, x + 1, weight)[0],
    ],
)
def test_a_cheap_input_is_not_kept_unless_it_has_been_changed(operation, is_changed):
    layer, grad = vl.Linear(512, 8), draw(256, 8)
    x = operation(tensor(draw(256, 512)), tensor(draw(512)))
    if is_changed:
        x.set_value(-x.numpy())  # which leaves no trace on it
    holders = sys.getrefcount(x)
    out = layer(x)
    assert (sys.getrefcount(x) > holders) == is_changed
    out.backward(tensor(grad, False))
    close(layer.weight.grad, x.numpy().T @ grad)
