"""The mixture of experts, against a float64 loop over experts on Paddle's own operators."""

import functools
import math
import zlib
from contextlib import closing
from unittest import mock

import numpy as np
import paddle
import pytest
from axes import assert_close, calls, cut, draw, leaf
from dense_experts import dense
from meshes import FOUR, FOUR_NPUS, NPU, THREE, TWO, WORLD, named, use_mesh
from paddle.distributed.fleet.utils import recompute

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.comm.gloo import GlooCommunicator
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import EXPERT, at_degree_one
from vendor_layers.mesh.collectives import take_shards
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import record_of
from vendor_layers.paddle_internals.autograd import graph_behind
from vendor_layers.testing import emulator

HIDDEN, INNER = 7, 5
SHARED = {"shared_intermediate_size": 9, "gate_shared": True, "normalize": False}
SOME = np.arange(20).reshape(5, 4) < 15  # of two ranks along the sequence, one has no padding


def own_part(values, options):
    """Of `[sequence, batch, hidden]`."""
    values = cut(values, 1, mpu.get_data_parallel_world_size(), mpu.get_data_parallel_rank())
    values = mpu.get_batch_on_this_cp_rank(values, axis=0)
    if options.get("sequence_parallel") or options.get("tp_2d"):
        values = cut(values, 0, mpu.get_tp_x_world_size(), mpu.get_tp_x_rank())
    return cut(values, 2, mpu.get_tp_y_world_size(), mpu.get_tp_y_rank())


def compare(experts, top_k=2, shape=(5, 4), favoured=None, capacity=math.inf, real=None, **options):
    """The reference never sees the padding, which is NaN for the layer."""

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
    is_real = np.ones(shape, bool) if real is None else real
    whole = leaf(x[is_real], "float64")
    wanted, wanted_loss = dense(whole, weights, top_k, capacity=capacity, **options)
    ((wanted * paddle.to_tensor(grad[is_real])).sum() / data + wanted_loss).backward()
    values, (wanted, wanted_dx) = wanted.numpy(), np.zeros((2, *x.shape))
    wanted[is_real], wanted_dx[is_real], x[~is_real] = values, whole.grad.numpy(), np.nan
    expected = {}
    for name, parameter in layer.named_parameters():
        shards = [split.shard for split in record_of(parameter).splits]
        expected[name] = [
            take_shards(t, shards).numpy() for t in (weights[name], weights[name].grad)
        ]
    norm = math.sqrt(sum((weight.grad.numpy() ** 2).sum() for weight in weights.values()))
    paddle.set_device(device)

    reducer, mine = mpu.GradientReducer(layer), leaf(own_part(x, options))
    marks = own_part(np.broadcast_to(is_real[..., None], x.shape), options)[..., 0]
    out, loss = layer(mine, None if marks.all() else paddle.to_tensor(marks.copy()))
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


def test_padding_takes_no_capacity_and_no_part_in_the_balance():
    real = np.arange(20).reshape(5, 4) % 3 > 0
    compare(4, capacity_factor=0.7, capacity=5, real=real, **SHARED)  # of 26 choices
    layer, x = vl.MixtureOfExperts(HIDDEN, INNER, 4), leaf(draw(3, HIDDEN))
    out, loss = layer(x, paddle.zeros([3], "int64"))
    (out.sum() + loss).backward()
    assert not (out.numpy().any() or loss.item() or x.grad.numpy().any())
    for wrong in (paddle.ones([3]), paddle.ones([3, 1], "bool"), [True] * 3):
        with pytest.raises(UsageError, match=r"bools or integers, of shape \[3\]"):
            layer(x, wrong)


def spying(name, events):
    comm = ParallelGroup(axis=EXPERT).comm
    start = getattr(comm, name)

    def spy(*arguments):
        pending = start(*arguments)
        events.append("start")
        return lambda: (events.append("wait"), pending())[1]

    return mock.patch.object(comm, name, spy)


@TWO
@THREE
@NPU
@pytest.mark.parametrize("dispatcher", ["all_to_all", "all_gather"])
def test_either_dispatcher_with_padding_and_idle_ranks(dispatcher):
    use_mesh(expert=WORLD)
    real, events = np.arange(15).reshape(5, 3) % 4 > 0, []
    real[:, 2] = False  # all that the last rank has
    with spying(f"start_{dispatcher}", events):
        compare(5, shape=(5, 3), real=real, dispatcher=dispatcher, **SHARED)
        compare(6, shape=(4, WORLD - 1), favoured=[0, 1], dispatcher=dispatcher)
        compare(WORLD - 1, top_k=1, dispatcher=dispatcher, **SHARED)
    assert events.count("start") == events.count("wait") >= 9


@TWO
@NPU
def test_the_shared_expert_works_while_the_tokens_travel():
    use_mesh(expert=2)
    layer, events = vl.MixtureOfExperts(HIDDEN, INNER, 4, **SHARED), []

    def note(name, layer, inputs, out):
        events.append(name)
        out.register_hook(lambda _: events.append(name))

    for name, part in layer.shared_expert.named_children():
        part.register_forward_post_hook(functools.partial(note, name))
    with spying("start_all_to_all", events):
        layer(leaf(draw(6, HIDDEN)))[0].sum().backward()
    halves = "gate_up_proj", "down_proj", "down_proj", "gate_up_proj"
    assert events == [event for half in halves for event in ("start", half, "wait")]


@NPU
def test_backward_keeps_no_copy_of_the_experts():
    use_mesh(expert=2)
    layer, x = vl.MixtureOfExperts(64, 64, 4), leaf(draw(2, 64))
    for kind in (None, "int8"):
        layer = vl.quantize(layer, kind) if kind else layer
        before = emulator.memory_allocated()
        out = layer(x)[0]
        assert emulator.memory_allocated() - before < 4 * 64 * 128  # one expert's first matrix
        out.sum().backward()


@TWO
def test_a_library_without_all_to_all_gets_the_all_gather():
    use_mesh(expert=2)
    comm, events = ParallelGroup(axis=EXPERT).comm, []
    with closing(GlooCommunicator(comm.group)) as gloo:
        assert comm.has_all_to_all and not gloo.has_all_to_all
    with (
        mock.patch.object(type(comm), "has_all_to_all", False),
        mock.patch.object(comm, "start_all_to_all", None),
        spying("start_reduce_scatter", events),
    ):
        compare(5)
    assert events.count("start") == 3


@THREE
@NPU
@pytest.mark.parametrize("dispatcher", ["all_to_all", "all_gather"])
def test_backward_takes_the_same_steps_on_every_rank(dispatcher):
    """Or the exchanges of two branches would come in another order on a rank with less to do."""
    use_mesh(expert=WORLD)
    options, peers = SHARED | {"dispatcher": dispatcher}, ParallelGroup(axis=EXPERT)
    layers = [vl.MixtureOfExperts(HIDDEN, INNER, count, 1, **options) for count in (1, 4)]
    x = leaf(draw([5, 4, 0][peers.rank], HIDDEN))
    mask = paddle.zeros([4], "bool") if peers.rank == 1 else None
    loss = sum(layer(x, mask)[0].sum() for layer in layers)
    graph = graph_behind([loss])
    numbers = {address: number for number, address in enumerate(graph)}
    shape = [[numbers.get(source, -1) for source in node.inputs] for node in graph.values()]
    digests = peers.tell(zlib.crc32(str(shape).encode()), "the graph")
    assert len(set(digests)) == 1
    loss.backward()


@TWO
@pytest.mark.parametrize("way", ["checkpoint", "reentrant", "hooks", "grad"])
def test_recompute_and_paddle_grad_with_an_idle_rank(way):
    use_mesh(expert=2)
    layer, x = vl.MixtureOfExperts(HIDDEN, INNER, 1, 1, **SHARED), leaf(draw(4, HIDDEN))
    mask = paddle.full([4], mpu.get_expert_model_parallel_rank() == 0, "bool")
    inputs = [x, *(p for p in layer.parameters() if p.size)]

    def run(x):
        return layer(x, mask)[0].square()

    wanted = [grad.numpy() for grad in paddle.grad(run(x).sum(), inputs)]
    if way == "checkpoint":
        out = mpu.checkpoint(run, x)
    else:
        out = run(x) if way == "grad" else recompute(run, x, use_reentrant=way == "reentrant")
    out.sum().backward()
    for each, expected in zip(inputs, wanted, strict=True):
        assert_close(each.grad, expected)


@FOUR
@FOUR_NPUS
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ({"expert": 4}, {}),
        ({"expert": 2}, SHARED),
        ({"expert": 2, "tensor": 2}, SHARED),
        ({"expert": 2, "tensor": 2}, SHARED | {"sequence_parallel": True, "real": SOME}),
        ({"expert": 2, "context": 2}, {"dispatcher": "all_gather"}),
        ({"x": 2, "y": 2}, SHARED | {"tp_2d": True, "real": SOME}),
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
        ({"dispatcher": "ring"}, "all_to_all, all_gather"),
        ({"gate_shared": True}, "shared_intermediate_size"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(UsageError, match=message):
        vl.MixtureOfExperts(HIDDEN, INNER, 4, **options)
