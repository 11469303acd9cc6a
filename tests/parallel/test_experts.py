"""The mixture of experts, against a float64 loop over experts on Paddle's own operators."""

import math

import numpy as np
import paddle
import pytest
from axes import assert_close, calls, cut, draw, leaf
from meshes import FOUR, FOUR_NPUS, THREE, named, use_mesh
from paddle.nn import functional

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import at_degree_one
from vendor_layers.mesh.collectives import take_shards
from vendor_layers.mesh.records import record_of

HIDDEN, INNER = 7, 5
SHARED = {"shared_intermediate_size": 9, "gate_shared": True, "normalize": False}


def swiglu_expert(x, gate_up, down):
    gate, up = paddle.chunk(x @ gate_up, 2, axis=1)
    return (functional.silu(gate) * up) @ down


def dense(x, weights, top_k, normalize=True, capacity=math.inf, **_):
    probabilities = functional.softmax(x @ weights["gate.weight"].t())
    tokens, count = probabilities.shape
    chosen = np.zeros((tokens, count))
    np.put_along_axis(chosen, np.argsort(-probabilities.numpy(), 1)[:, :top_k], 1, 1)
    shares = probabilities * paddle.to_tensor(chosen)
    shares = shares / shares.sum(1, keepdim=True) if normalize else shares
    shares = shares * paddle.to_tensor(1.0 * (chosen.cumsum(0) <= capacity))
    stacks = weights["experts.gate_up_proj"], weights["experts.down_proj"]
    out = sum(
        shares[:, e : e + 1] * swiglu_expert(x, stacks[0][e], stacks[1][e]) for e in range(count)
    )
    if "shared_expert_gate.weight" in weights:
        own = (weights[f"shared_expert.{name}_proj.weight"] for name in ("gate_up", "down"))
        gate = functional.sigmoid(x @ weights["shared_expert_gate.weight"].t())
        out = out + gate * swiglu_expert(x, *own)
    return out, count * (paddle.to_tensor(chosen.mean(0) / top_k) * probabilities.mean(0)).sum()


def own_part(values, options):
    """Of `[sequence, batch, hidden]`."""
    values = cut(values, 1, mpu.get_data_parallel_world_size(), mpu.get_data_parallel_rank())
    values = mpu.get_batch_on_this_cp_rank(values, axis=0)
    if options.get("sequence_parallel") or options.get("tp_2d"):
        values = cut(values, 0, mpu.get_tp_x_world_size(), mpu.get_tp_x_rank())
    return cut(values, 2, mpu.get_tp_y_world_size(), mpu.get_tp_y_rank())


def compare(experts, top_k=2, shape=(5, 4), favoured=None, capacity=math.inf, **options):
    def build():
        mpu.model_parallel_manual_seed(3, per_data_rank=True)
        return vl.MixtureOfExperts(HIDDEN, INNER, experts, top_k, **options)

    layer = build()
    with at_degree_one():
        start = {name: p.numpy() for name, p in build().named_parameters()}
    x, grad = draw(*shape, HIDDEN), draw(*shape, HIDDEN, seed=1)
    if favoured:
        x[..., 0] = 3
        start["gate.weight"][favoured, 0] = 2
        layer.gate.weight.set_value(start["gate.weight"])
    data, device = mpu.get_data_parallel_world_size(), paddle.get_device()

    paddle.set_device("cpu")
    weights = {name: leaf(values, "float64") for name, values in start.items()}
    whole = leaf(x.reshape(-1, HIDDEN), "float64")
    wanted, wanted_loss = dense(whole, weights, top_k, capacity=capacity, **options)
    ((wanted * paddle.to_tensor(grad.reshape(-1, HIDDEN))).sum() / data + wanted_loss).backward()
    wanted, wanted_dx = wanted.numpy().reshape(x.shape), whole.grad.numpy().reshape(x.shape)
    expected = {}
    for name, parameter in layer.named_parameters():
        shards = [split.shard for split in record_of(parameter).splits]
        expected[name] = [
            take_shards(t, shards).numpy() for t in (weights[name], weights[name].grad)
        ]
    norm = math.sqrt(sum((weight.grad.numpy() ** 2).sum() for weight in weights.values()))
    paddle.set_device(device)

    reducer, mine = mpu.GradientReducer(layer), leaf(own_part(x, options))
    out, loss = layer(mine)
    ((out * paddle.to_tensor(own_part(grad, options), "float32")).sum() + loss).backward()
    assert reducer.clip_grad_norm(1e9) == pytest.approx(norm, rel=1e-5)
    assert loss.item() == pytest.approx(wanted_loss.item(), rel=1e-5)
    assert_close(out, own_part(wanted, options))
    if mine.size:
        assert_close(mine.grad, own_part(wanted_dx, options) * data)
    for name, parameter in layer.named_parameters():
        np.testing.assert_array_equal(parameter.numpy(), expected[name][0], name)
        if parameter.size:
            assert_close(parameter.grad, expected[name][1])
    return layer


@pytest.mark.parametrize("options", [{}, SHARED, {"top_k": 1, "normalize": False}])
def test_on_one_rank_and_on_the_cpu_kernel(options):
    before = calls("grouped_matmul")
    compare(5, **options)
    assert calls("grouped_matmul") == before + 2


def test_a_full_expert_drops_the_later_tokens():
    compare(4, capacity_factor=0.7, capacity=7)  # of 40 choices


@FOUR
@FOUR_NPUS
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ({"expert": 4}, {}),
        ({"expert": 2}, SHARED),
        ({"expert": 2, "tensor": 2}, SHARED),
        ({"expert": 2, "tensor": 2}, SHARED | {"sequence_parallel": True}),
        ({"expert": 2, "context": 2}, {}),
        ({"x": 2, "y": 2}, SHARED | {"tp_2d": True}),
    ],
    ids=lambda value: named(value) if "expert" in value or "x" in value else len(value),
)
def test_outputs_balance_and_gradients_are_those_of_one_rank(mesh, options):
    use_mesh(**mesh)
    compare(5, **options)


@FOUR
@FOUR_NPUS
def test_ranks_without_an_expert_a_token_or_a_visitor():
    use_mesh(expert=4)
    assert compare(3).experts.down_proj.shape[0] == (mpu.get_expert_model_parallel_rank() < 3)
    compare(8, favoured=[0, 1], **SHARED)
    compare(8, shape=(5, 3), **SHARED)


@THREE
def test_three_ranks():
    use_mesh(expert=3)
    compare(4, shape=(2, 7))
    use_mesh(tensor=3)
    compare(4, capacity_factor=0.7, capacity=7, sequence_parallel=True)


@THREE
def test_what_would_silently_spoil_experts_is_refused():
    use_mesh(expert=3)
    layer = vl.MixtureOfExperts(HIDDEN, INNER, 4)
    with pytest.raises(UnsupportedError, match=r"checkpoint\.save"):
        layer.sharded_state_dict()
    other = vl.MixtureOfExperts(HIDDEN, INNER, 4 + (mpu.get_expert_model_parallel_rank() == 2))
    with pytest.raises(vl.errors.CollectiveError, match=r"rank 1: .*\[8\]\n  rank 2: .*\[10\]"):
        other(paddle.ones([2, HIDDEN]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5}, "there are 4 experts"),
        ({"capacity_factor": 0}, "above 0"),
        ({"gate_shared": True}, "shared_intermediate_size"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(UsageError, match=message):
        vl.MixtureOfExperts(HIDDEN, INNER, 4, **options)
