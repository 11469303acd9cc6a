"""Checks of the plug-in's kernels on one device."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from emulated_support import FLOATS, assert_close, assert_differentiates, tensor, values
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.distributed.fleet.utils import recompute

pytestmark = pytest.mark.ranks(2, emulate="npu", devices=[2, 3])

IDS = np.array([[0, 3, 3], [2, 0, 1]])
MASK = values(3, 4) > 0


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


# The Paddle function, the NumPy one where it is spelled differently, and the inputs' shapes.
OPERATORS = {
    "matmul": (lambda a, b: a @ b, None, [(2, 3, 4), (4, 5)]),
    "transposed matmul": (
        lambda a, b: paddle.matmul(a, b, True, True),
        lambda a, b: a.swapaxes(1, 2) @ b.swapaxes(1, 2),
        [(2, 4, 3), (2, 5, 4)],
    ),
    "linear": (F.linear, lambda x, w, b: x @ w + b, [(2, 3, 4), (4, 5), (5,)]),
    "arithmetic": (lambda a, b: (a + b) * b - a * 2 - b, None, [(3, 4), (4,)]),
    "divide": (lambda a, b: a / (b + 2), None, [(3, 4), (4,)]),
    "reductions": (lambda a: a.sum(0) + a.mean(0), None, [(3, 4)]),
    "concat": (lambda *a: paddle.concat(a, 1), lambda *a: np.hstack(a), [(3, 4), (3, 2)]),
    "split": (lambda a: paddle.split(a, [1, 3], 1)[1], lambda a: a[:, 1:], [(3, 4)]),
    "even split": (lambda a: paddle.split(a, 2, 1)[1], lambda a: a[:, 2:], [(3, 4)]),
    "views": (lambda a: a[1:, ::2].transpose([1, 0]).reshape([-1]), None, [(3, 4)]),
    "t": (lambda a: a.t().contiguous(), np.transpose, [(3, 4)]),
    "assign": (paddle.assign, np.copy, [(3, 4)]),
    "cast": (lambda a: a.astype("float64").astype(a.dtype), None, [(3, 4)]),
    "embedding": (lambda w: F.embedding(tensor(IDS, "int64"), w), lambda w: w[IDS], [(4, 5)]),
    "where": (
        lambda a, b: paddle.where(tensor(MASK, "bool"), a, b),
        lambda a, b: np.where(MASK, a, b),
        [(3, 4), (4,)],
    ),
    "softmax": (F.softmax, softmax, [(3, 4)]),
    "silu": (F.silu, lambda a: a / (1 + np.exp(-a)), [(3, 4)]),
}


def test_operators_and_gradients_match_numpy():
    for name, (function, reference, shapes) in OPERATORS.items():
        arrays = [values(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        for dtype in FLOATS:
            print(name, dtype)
            assert_differentiates(function, reference or function, arrays, dtype)


def test_updates_in_place_reach_the_base_of_a_view():
    for dtype in FLOATS:
        base = paddle.zeros([3, 4], dtype)
        base[1].add_(paddle.full([4], 2, dtype))
        base[:, 2] = 5
        assert_close(base, [[0, 0, 5, 0], [2, 2, 5, 2], [0, 0, 5, 0]], dtype)


def test_empty_tensors_multiply():
    for dtype in FLOATS:
        product = paddle.matmul(paddle.empty([2, 0], dtype), paddle.empty([0, 3], dtype))
        assert_close(product, np.zeros((2, 3)), dtype)


def test_half_sums_accumulate_in_float32():
    assert_close(paddle.ones([4096, 2], "bfloat16").sum(0), [4096, 4096], "bfloat16")


def test_mixed_types_are_refused():
    half, single = paddle.ones([2, 2], "float16"), paddle.ones([2, 2])
    for pair in ((half, single), (single, half)):
        with pytest.raises((RuntimeError, ValueError, OSError), match="float16"):
            paddle.matmul(*pair)


def test_auto_cast_takes_effect():
    x = values(3, 4)
    for level in ("O1", "O2"):
        for dtype in ("float16", "bfloat16"):
            layer = paddle.nn.Linear(4, 5, bias_attr=False)
            if level == "O2":
                layer = paddle.amp.decorate(layer, level=level, dtype=dtype)
            with paddle.amp.auto_cast(level=level, dtype=dtype):
                output = layer(tensor(x))
            assert_close(output, x @ layer.weight.astype("float64").numpy(), dtype)
            output.sum().backward()
            stored = dtype if level == "O2" else "float32"
            assert_close(layer.weight.grad, x.T @ np.ones((3, 5)), stored)


def test_initialisers_follow_the_seed():
    initializer = paddle.nn.initializer
    kinds = (initializer.Normal(), initializer.Uniform(), initializer.TruncatedNormal())
    for dtype in FLOATS:
        for kind in (*kinds, initializer.XavierNormal(), initializer.KaimingUniform()):
            draws = []
            for seed in (1, 1, 2):
                paddle.seed(seed)
                weight = paddle.create_parameter([8, 8], dtype, default_initializer=kind)
                draws.append(weight.astype("float32").numpy())
            assert (draws[0] == draws[1]).all() and (draws[0] != draws[2]).any(), (kind, dtype)


def test_random_state_is_the_devices():
    state = paddle.get_rng_state()
    first, second = paddle.rand([8]).numpy(), paddle.rand([8]).numpy()
    paddle.set_rng_state(state)
    assert (paddle.rand([8]).numpy() == first).all()
    get_rng_state_tracker().add("elsewhere", 987)
    with get_rng_state_tracker().rng_state("elsewhere"):
        assert (paddle.rand([8]).numpy() != second).any()
    assert (paddle.rand([8]).numpy() == second).all()


def test_recompute_repeats_dropout():
    x = tensor(np.ones(64), grad=True)
    output = recompute(lambda x: F.dropout(x, 0.5), x)
    output.sum().backward()
    assert set(output.numpy()) == {0, 2}
    assert_close(x.grad, output.numpy())


def test_adamw_steps():
    start = values(3, 4)
    weight = paddle.create_parameter([3, 4], "float32")
    weight.set_value(tensor(start))
    optimizer = paddle.optimizer.AdamW(0.1, parameters=[weight], weight_decay=0.5)
    (weight * tensor(np.where(MASK, 1, -1))).sum().backward()
    optimizer.step()
    assert weight.place.is_custom_place()
    assert_close(weight, start * 0.95 - 0.1 * np.where(MASK, 1, -1))
