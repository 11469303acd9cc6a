"""The layers on real ranks, after the user's own `fleet.init`."""

import copy
import inspect
import tempfile

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import mix_precision_utils, recompute
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence
from support import (
    close,
    degree,
    draw,
    fill,
    from_all,
    on_both_cpu_backends,
    rank,
    share,
    tensor,
    whole,
)

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import at_degree_one
from vendor_layers.resolver import resolve
from vendor_layers.testing.kit import cases, worker

pytestmark = pytest.mark.ranks(1, 2, 3, 4, initialize=False)


@pytest.fixture(scope="module", autouse=True)
def own_fleet():
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"mp_degree": paddle.distributed.get_world_size()}
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")


PADDLES = {
    "Linear": nn.Linear,
    "ColumnParallelLinear": meta_parallel.ColumnParallelLinear,
    "RowParallelLinear": meta_parallel.RowParallelLinear,
    "ColumnSequenceParallelLinear": sequence.ColumnSequenceParallelLinear,
    "RowSequenceParallelLinear": sequence.RowSequenceParallelLinear,
    "VocabParallelEmbedding": meta_parallel.VocabParallelEmbedding,
}
W1, B1, W2, B2 = draw(8, 13) / 3, draw(13), draw(13, 8) / 3, draw(8)


class Pair(nn.Layer):
    """Column, tanh, row, with 13 features between them."""

    def __init__(self, sequence_parallel=False):
        super().__init__()
        kind = "Sequence" * sequence_parallel
        self.up = getattr(vl, f"Column{kind}ParallelLinear")(8, 13, None, True, False)
        self.down = getattr(vl, f"Row{kind}ParallelLinear")(13, 8, None, True, True)
        for parameter, values in zip(self.parameters(), (W1, B1, W2, B2), strict=True):
            fill(parameter, values)

    def forward(self, x):
        return self.down(paddle.tanh(self.up(x)))


def dense_pair(x, grad, weights=(W1, B1, W2, B2)):
    """The output, and the gradients of the input and of the four parameters."""
    w1, b1, w2, b2 = weights
    hidden = np.tanh(x @ w1 + b1)
    inner = (grad @ w2.T) * (1 - hidden**2)
    rows = [a.reshape(-1, a.shape[-1]) for a in (x, inner, hidden, grad)]
    gradients = [rows[0].T @ rows[1], rows[1].sum(0), rows[2].T @ rows[3], rows[3].sum(0)]
    return hidden @ w2 + b2, inner @ w1.T, gradients


def assert_gradients(model, expected, attribute="grad"):
    for parameter, values in zip(model.parameters(), expected, strict=True):
        close(whole(parameter, getattr(parameter, attribute)), values)


@on_both_cpu_backends
@pytest.mark.exhaustive(where="ranks[124]")
def test_every_option_against_the_dense_reference():
    subjects = cases.COLLECTIVES | cases.MAPPINGS | cases.LINEARS | cases.VOCABULARY
    problems = {}
    for case in cases.all_cases():
        if case.subject in subjects and case.dtype in ("float32", "float64") and not case.is_slow:
            result = worker.run_case(case, cases.QUICK)
            problems |= {str(case): result["problems"]} if result.get("problems") else {}
    assert not problems
    assert bool(resolve().calls["matmul"]) == (resolve().backend.name == "cpu")
    transports = {comm.transport for comm in resolve().communicators.values()}
    assert transports <= {"shared memory" if resolve().backend.name == "cpu" else "gloo"}


def test_signatures_and_classes_are_paddles():
    for name, theirs in PADDLES.items():
        ours = getattr(vl, name)
        positional = [
            (p.name, p.default)
            for p in inspect.signature(ours).parameters.values()
            if p.kind != p.KEYWORD_ONLY
        ]
        assert positional == [
            (p.name, p.default) for p in inspect.signature(theirs).parameters.values()
        ]
        assert isinstance(ours(12, 24), theirs)


def test_attributes_and_state_are_paddles():
    mpu.model_parallel_manual_seed(1)
    options = {"Column": {"has_bias": True, "gather_output": False}}
    options["Row"] = {"input_is_parallel": True}
    for name, theirs in PADDLES.items():
        if name == "ColumnSequenceParallelLinear" and degree() == 1:
            continue  # Paddle's own refuses this degree
        keywords = next((v for k, v in options.items() if name.startswith(k)), {})
        ours, paddles = getattr(vl, name)(12, 24, **keywords), theirs(12, 24, **keywords)
        assert list(ours.state_dict()) == list(paddles.state_dict())
        for key, value in vars(paddles).items():
            if not key.startswith("_") and isinstance(value, int) and value >= 0:
                assert getattr(ours, key) == value, (name, key)
        for mine, other in zip(ours.parameters(), paddles.parameters(), strict=True):
            assert mine.shape == other.shape
            assert mine.is_distributed == other.is_distributed
            assert getattr(mine, "split_axis", None) == getattr(other, "split_axis", None)
        if name != "Linear":
            described = paddles.sharded_state_dict("m.")
            for key, mine in ours.sharded_state_dict("m.").items():
                assert tuple(mine.global_shape) == tuple(described[key].global_shape)
                assert tuple(mine.global_offset) == tuple(described[key].global_offset)


def test_one_seed_gives_the_same_weights_at_every_degree():
    def build():
        paddle.seed(7)
        normal = nn.initializer.Normal()
        return [
            vl.VocabParallelEmbedding(11, 4),
            vl.ColumnParallelLinear(5, 22, output_sizes=(14, 8), granularity=2),
            vl.RowSequenceParallelLinear(13, 6, normal),
            vl.Linear(3, 3),
        ]

    split = build()
    with at_degree_one():
        for layer, alone in zip(split, build(), strict=True):
            assert np.ptp(alone.weight.numpy()) > 0
            np.testing.assert_array_equal(whole(layer.weight), alone.weight.numpy())


@on_both_cpu_backends
def test_the_row_sequence_bias_with_and_without_paddles_hooks():
    x, grad = draw(7, 2, 8), draw(7, 2, 8, seed=1)
    y, dx, gradients = dense_pair(x, grad)
    for hooks in (False, True):
        model, given = Pair(sequence_parallel=True), tensor(share(x, 0))
        if hooks:
            sequence.register_sequence_parallel_allreduce_hooks(model, 1, False)
        out = model(given)
        out.backward(tensor(share(grad, 0)))
        close(out, share(y, 0))
        close(given.grad, share(dx, 0))
        assert_gradients(model, gradients)


@on_both_cpu_backends
def test_fleets_recompute_and_accumulation():
    x, grad = draw(4, 2, 8), draw(4, 2, 8, seed=1)
    for sequence_parallel in (False, True):
        for reentrant in (True, False):
            mine = (lambda a: share(a, 0)) if sequence_parallel else (lambda a: a)
            model = Pair(sequence_parallel)
            for _ in range(2):
                out = recompute(model, tensor(mine(x)), use_reentrant=reentrant)
                out.backward(tensor(mine(grad)))
            assert_gradients(model, dense_pair(x, 2 * grad)[2])


@on_both_cpu_backends
def test_main_grad_hooks():
    x, grad = draw(4, 8), draw(4, 8, seed=1)
    model = Pair()
    wrapped = mix_precision_utils.MixPrecisionLayer(model, "float16")
    for _ in range(2):
        wrapped(tensor(x)).backward(tensor(grad))
    assert_gradients(model, dense_pair(x, 2 * grad)[2], "main_grad")


@on_both_cpu_backends
def test_fleets_optimizer_clips_by_the_global_norm():
    x, grad = draw(4, 8), draw(4, 8, seed=1)
    model, weights = Pair(), [W1, B1, W2, B2]
    clip = nn.ClipGradByGlobalNorm(0.5)
    optimizer = paddle.optimizer.SGD(0.1, model.parameters(), grad_clip=clip)
    optimizer = fleet.distributed_optimizer(optimizer)
    for _ in range(2):
        model(tensor(x)).backward(tensor(grad))
        optimizer.step()
        optimizer.clear_grad()
        gradients = dense_pair(x, grad, weights)[2]
        norm = np.sqrt(sum((g**2).sum() for g in gradients))
        assert norm > 0.5
        weights = [w - 0.1 * 0.5 / norm * g for w, g in zip(weights, gradients, strict=True)]
    for parameter, values in zip(model.parameters(), weights, strict=True):
        close(whole(parameter), values)


@on_both_cpu_backends
def test_a_gradient_penalty_has_the_right_second_order_gradient():
    x, grad = draw(6, 8), draw(6, 8, seed=1)

    def penalty(weights):
        return (dense_pair(x, grad, weights)[1] ** 2).sum()

    for sequence_parallel in (False, True):
        mine = (lambda a: share(a, 0)) if sequence_parallel else (lambda a: a)
        model, given = Pair(sequence_parallel), tensor(mine(x))
        (dx,) = paddle.grad(model(given), given, tensor(mine(grad), False), create_graph=True)
        (dx * dx).sum().backward()
        for index, parameter in enumerate(model.parameters()[:3]):
            weights = [W1, B1, W2, B2]
            step = 1e-6 * draw(*weights[index].shape, seed=2)
            moved = [[w + s * step if w is weights[index] else w for w in weights] for s in (1, -1)]
            slope = (penalty(moved[0]) - penalty(moved[1])) / 2
            close((whole(parameter, parameter.grad) * step).sum(), slope, 1e-3)


@on_both_cpu_backends
def test_paddle_grad_on_some_inputs():
    x, grad = draw(4, 8), draw(4, 8, seed=1)
    _, dx, gradients = dense_pair(x, grad)
    model, given = Pair(), tensor(x)
    close(paddle.grad(model(given), given, tensor(grad))[0], dx)
    weight = model.up.weight
    close(whole(weight, paddle.grad(model(given), weight, tensor(grad))[0]), gradients[0])
    assert all(parameter.grad is None for parameter in model.parameters())


@on_both_cpu_backends
def test_an_input_changed_in_place_is_refused():
    given = tensor(draw(4, 8)) * 1
    out = vl.ColumnParallelLinear(8, 12)(given)
    given.scale_(2)
    with pytest.raises(Exception, match=r"in place|inplace"):
        out.sum().backward()


@on_both_cpu_backends
def test_a_second_backward_is_right_or_refused():
    x, grad = draw(4, 8), draw(4, 8, seed=1)
    model = Pair()
    out = model(tensor(x))
    out.backward(tensor(grad), retain_graph=True)
    if degree() == 1 and resolve().backend.name == "native":  # Paddle's own operators
        out.backward(tensor(grad))
        assert_gradients(model, dense_pair(x, 2 * grad)[2])
    else:
        with pytest.raises(Exception, match="already been through backward"):
            out.backward(tensor(grad))


def test_export():
    x = draw(4, 8)
    spec = [paddle.static.InputSpec([None, 8])]
    linear = vl.Linear(8, 13)
    fill(linear.weight, W1)
    fill(linear.bias, B1)
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(linear, f"{folder}/linear", spec)
        close(paddle.jit.load(f"{folder}/linear")(tensor(x)), x @ W1 + B1)
        if degree() == 1:
            paddle.jit.save(Pair(), f"{folder}/pair", spec)
            close(paddle.jit.load(f"{folder}/pair")(tensor(x)), dense_pair(x, x)[0])
        else:
            with pytest.raises(UnsupportedError, match="dynamic mode only"):
                paddle.jit.save(Pair(), f"{folder}/pair", spec)


def test_to_static_without_a_full_graph():
    x, grad = draw(4, 8), draw(4, 8, seed=1)
    y, dx, gradients = dense_pair(x, grad)
    model, given = Pair(), tensor(x)
    out = paddle.jit.to_static(model, full_graph=False)(given)
    out.backward(tensor(grad))
    close(out, y)
    close(given.grad, dx)
    assert_gradients(model, gradients)

    table, norm = vl.VocabParallelEmbedding(11, 8), vl.ops.RMSNorm(8)
    model, ids = Pair(sequence_parallel=True), paddle.arange(9)

    def loss_of(ids):
        hidden = norm(model(mpu.scatter_to_sequence_parallel_region(table(ids))))
        logits = mpu.parallel_matmul(hidden, table.weight, sequence_parallel=True)
        return mpu.vocab_parallel_cross_entropy(logits, ids).mean()

    losses = [loss_of(ids), paddle.jit.to_static(loss_of, full_graph=False)(ids)]
    close(losses[1], losses[0].numpy())
    close(*(paddle.grad(loss, table.weight)[0].numpy() for loss in losses))


@on_both_cpu_backends
def test_a_vector_input_and_a_deep_copy():
    x, grad = draw(8), draw(8, seed=1)
    y, dx, gradients = dense_pair(x, grad)
    model, given = copy.deepcopy(Pair()), tensor(x)
    out = model(given)
    out.backward(tensor(grad))
    close(out, y)
    close(given.grad, dx)
    assert_gradients(model, gradients)
    norm = copy.deepcopy(copy.deepcopy(vl.ops.RMSNorm(4, sequence_parallel=True)))
    assert norm.weight.sequence_parallel


@on_both_cpu_backends
def test_a_group_of_the_users_own():
    world = list(range(degree()))
    halves = [paddle.distributed.new_group(r) for r in (world[:2], world[2:]) if r and world[1:]]
    group = halves[rank() // 2] if halves else None
    x = draw(4, 8, seed=rank() // 2)
    layer = vl.ColumnSequenceParallelLinear(8, 13, mp_group=group)
    fill(layer.weight, W1)
    assert layer.world_size == (group.nranks if group else 1)
    close(layer(tensor(np.array_split(x, layer.world_size)[layer.rank])), x @ W1)


def test_mistakes_name_their_remedy():
    with pytest.raises(UsageError, match="granularity"):
        vl.ColumnParallelLinear(8, 10, granularity=4)
    with pytest.raises(UsageError, match="add up"):
        vl.ColumnParallelLinear(8, 10, output_sizes=(4, 4))
    with pytest.raises(UsageError, match="whole number"):
        vl.RowParallelLinear(8, -1)
    with pytest.raises(UsageError, match="input features"):
        vl.ColumnParallelLinear(8, 12)(paddle.ones([2, 7]))
    with pytest.raises(UsageError, match="float64 but the weight is float32"):
        vl.ColumnParallelLinear(8, 12)(paddle.ones([2, 8], "float64"))
    for wrong in (-1, 11):
        with pytest.raises(UsageError, match=f"id {wrong} is out of range.* 0 to 10"):
            vl.VocabParallelEmbedding(11, 4)(paddle.to_tensor([3, wrong]))


def test_replicas_are_bit_equal():
    out = Pair()(tensor(draw(300, 8))).numpy()
    assert all(np.array_equal(out, other) for other in from_all(out))
