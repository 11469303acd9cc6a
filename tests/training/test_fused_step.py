"""The backend's AdamW against Paddle's own, and the inputs that a step does not keep."""

import copy
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from support import close, draw, tensor

import vendor_layers as vl
from vendor_layers import mpu, ops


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


def test_a_step_changes_nothing_in_paddle_even_while_it_runs():
    def look(name):
        seen.append((paddle._C_ops.adamw_, dict(vars(paddle.optimizer.AdamW))))
        return True

    layer, seen, before = vl.Linear(4, 4), [], calls("adamw")
    optimizer = paddle.optimizer.AdamW(parameters=layer.parameters(), apply_decay_param_fun=look)
    reducer, fields = mpu.GradientReducer(layer), set(vars(optimizer))
    layer(paddle.ones([1, 4])).sum().backward()
    look(None), reducer.step(optimizer), look(None)
    assert seen == seen[:1] * 4 and calls("adamw") == before + 2 and set(vars(optimizer)) == fields


def test_an_adamw_that_someone_has_wrapped_gets_clipped_gradients(monkeypatch):
    def update_one(self, block, pair):
        norms.append(float(pair[1].norm()))

    monkeypatch.setattr(paddle.optimizer.AdamW, "_append_optimize_op", update_one)
    layer, norms = vl.Linear(4, 4, bias_attr=False), []
    reducer = mpu.GradientReducer(layer)
    layer(paddle.ones([1, 4])).sum().backward()
    reducer.step(paddle.optimizer.AdamW(parameters=layer.parameters()), max_norm=0.5)
    close(np.array(norms), np.array([0.5]))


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
