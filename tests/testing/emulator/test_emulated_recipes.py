"""What people run on cards: O2 with master weights, sharded optimizers, and loading slices."""

import numpy as np
import paddle
import pytest
from emulated_support import assert_close, tensor, values
from paddle.distributed.sharding import group_sharded_parallel
from support import close, fill, whole

import vendor_layers as vl
from vendor_layers import checkpoint, mpu

pytestmark = pytest.mark.ranks(2, emulate="npu", devices=[2, 3])
X, TARGET, START = values(4, 8), values(4, 8, seed=1), values(8, 8, seed=2) / 2


def dense_adamw(steps, rate, gradient, decay=0.01):
    weight, first, second = START.copy(), 0, 0
    for step in range(1, steps + 1):
        grad = gradient(weight)
        first, second = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
        slope = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
        weight = weight * (1 - rate * decay) - rate * slope
    return weight


@pytest.mark.parametrize("master_grad", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_o2_updates_master_weights_by_steps_too_small_for_16_bits(dtype, master_grad):
    layer = vl.ColumnParallelLinear(8, 8)
    fill(layer.weight, START)
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=layer.parameters(), multi_precision=True)
    layer, optimizer = paddle.amp.decorate(layer, optimizer, "O2", dtype, master_grad=master_grad)
    reducer, scaler = mpu.GradientReducer(layer), paddle.amp.GradScaler(dtype == "float16", 64.0)
    for _ in range(5):
        for rows in (slice(0, 2), slice(2, 4)):
            with paddle.amp.auto_cast(level="O2", dtype=dtype):
                out = layer(tensor(X[rows] ** 2))
            scaler.scale((out.astype("float32") * tensor(TARGET[rows] ** 2)).sum()).backward()
        assert layer.weight.grad.dtype == (paddle.float32 if master_grad else layer.weight.dtype)
        assert reducer.step(optimizer, scaler=scaler)
        optimizer.clear_grad()
    master = whole(layer.weight, optimizer._master_weights[layer.weight.name])
    close(master - START, dense_adamw(5, 1e-5, lambda _: X.T**2 @ TARGET**2) - START, 5e-3)


def test_o2_resumes_from_its_master_weights(shared_path):
    def build():
        layer = vl.ColumnParallelLinear(8, 8)
        optimizer = paddle.optimizer.AdamW(1e-5, parameters=layer.parameters())
        return paddle.amp.decorate(layer, optimizer, "O2", "bfloat16")

    def master_after_a_step(layer, optimizer):
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
            out = layer(tensor(X))
        (out.astype("float32") - tensor(TARGET)).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        return optimizer._master_weights[layer.weight.name].numpy()

    unbroken, resumed = build(), build()
    saved = master_after_a_step(*unbroken)
    checkpoint.save(shared_path, *unbroken)
    checkpoint.load(shared_path, *resumed)
    expected = master_after_a_step(*unbroken)
    assert (expected != saved).any()
    np.testing.assert_array_equal(master_after_a_step(*resumed), expected)


@pytest.mark.parametrize("level", ["os", "os_g", "p_g_os"])
def test_a_sharded_optimizer_takes_the_dense_steps(level):
    model = paddle.nn.Sequential(paddle.nn.Linear(8, 8), paddle.nn.Linear(8, 8))
    for layer, start in zip(model, (START, np.eye(8)), strict=True):
        layer.weight.set_value(tensor(start))
    rates = [1, 0, 0, 0]  # the others are there so that each rank has some to update
    for parameter, rate in zip(model.parameters(), rates, strict=True):
        parameter.optimize_attr["learning_rate"] = rate
    optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())
    model, optimizer, _ = group_sharded_parallel(model, optimizer, level, segment_size=16)
    for _ in range(3):
        (model(tensor(X)) - tensor(TARGET)).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    close(model(tensor(X)), X @ dense_adamw(3, 1e-2, lambda w: 2 * X.T @ (X @ w - TARGET)), 1e-4)


@pytest.mark.ranks(2, emulate="npu", tensor=1)
def test_parameters_that_sharding_has_released_pass_backward_on_a_data_mesh():
    model = paddle.nn.Linear(8, 8, bias_attr=False)
    model.weight.set_value(tensor(START))
    optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters())
    model, optimizer, _ = group_sharded_parallel(model, optimizer, "p_g_os", segment_size=1)
    (model(tensor(X)) - tensor(TARGET)).square().sum().backward()
    optimizer.step()
    close(model(tensor(X)), X @ dense_adamw(1, 1e-2, lambda w: 2 * X.T @ (X @ w - TARGET)), 1e-4)


@pytest.mark.parametrize("cut", [np.s_[:, 4:], np.s_[::2], np.s_[2:6, 1:3]])
def test_a_parameter_takes_a_view_of_a_host_tensor(cut):
    view = paddle.to_tensor(START, "float32", "cpu")[cut]
    parameter = paddle.create_parameter(view.shape, "float32")
    parameter.set_value(view)
    assert_close(parameter, START[cut])
    assert parameter.is_contiguous() and parameter.place.is_custom_place()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("soft", [False, True])
def test_paddles_own_loss_takes_16_bit_logits(dtype, soft):
    logits, hot = tensor(X, dtype, True), np.eye(8)[:4]
    labels = tensor(hot, dtype) if soft else paddle.arange(4)
    paddle.nn.functional.cross_entropy(logits, labels, soft_label=soft).backward()
    assert_close(logits.grad, (np.exp(X) / np.exp(X).sum(1, keepdims=True) - hot) / 4, dtype)
