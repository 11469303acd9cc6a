"""The operations on distributed tensors, under every combination of input placements."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from packing import heads, visibility
from paddle.distributed import Partial, Replicate, Shard
from support import close, draw, from_all, reference, tensor

from vendor_layers import ops
from vendor_layers.backends.cpu.connections import Connections
from vendor_layers.errors import UnsupportedError, UsageError

pytestmark = pytest.mark.ranks(2, 4)

RANKS, ME = dist.get_world_size(), dist.get_rank()
LINE = dist.ProcessMesh(list(range(RANKS)), dim_names=["x"])
IDS = np.random.default_rng(0).integers(0, 3, (4, 2))
ORDER = np.argsort(IDS.ravel(), kind="stable")


def piece(values, mesh, placements, rank):
    """What a rank holds. Partial terms are unequal, so that a forgotten sum shows."""
    place = np.unravel_index(mesh.process_ids.index(rank), mesh.shape)
    for placement, size, index in zip(placements, mesh.shape, place, strict=True):
        if placement.is_shard():
            step = -(-values.shape[placement.get_dim()] // size)
            rows = np.arange(values.shape[placement.get_dim()])[index * step : (index + 1) * step]
            values = values.take(rows, placement.get_dim())
        elif placement.is_partial():
            values = values * (size if index == 0 else -1)
    return values


def distribute(values, mesh, placements):
    trained = values.dtype == np.float64
    local = tensor(piece(values, mesh, placements, ME), False, "float32" if trained else "int64")
    x = paddle.Tensor(
        local, dims=list(values.shape), process_mesh=mesh, placements=placements, place=local.place
    )
    x.stop_gradient = not trained
    return x


def assert_whole_is(x, expected):
    """Checks the pieces in NumPy, since Paddle's own reshard lacks some moves on the CPU."""
    assert list(x.shape) == list(expected.shape)
    mesh, placements = x.process_mesh, x.placements
    summed = [axis for axis, placement in enumerate(placements) if placement.is_partial()]
    mine = x._local_value().numpy()
    if summed:
        places = np.array(np.unravel_index(np.argsort(mesh.process_ids), mesh.shape)).T
        others = np.delete(places, summed, 1)
        everyone = from_all(mine, dist.get_group(0))
        mine = sum(everyone[r] for r in range(RANKS) if (others[r] == others[ME]).all())
    whole = [Replicate() if placement.is_partial() else placement for placement in placements]
    wanted = piece(expected, mesh, whole, ME)
    np.testing.assert_allclose(mine, wanted, rtol=0, atol=2e-5 * np.abs(expected).max())


@contextlib.contextmanager
def counting_collectives():
    """Every collective of the cpu backend passes this barrier."""
    with mock.patch.object(
        Connections, "exchange", autospec=True, side_effect=Connections.exchange
    ) as barrier:
        yield barrier


def run(operation, arrays, expected, placements, mesh=LINE):
    """Returns the inputs, the output, and how many collectives forward and backward made."""
    y, gradients = expected
    grad = draw(*y.shape, seed=9)
    inputs = [distribute(a, mesh, list(at)) for a, at in zip(arrays, placements, strict=True)]
    with counting_collectives() as barrier:
        out = operation(*inputs)
        out.backward(distribute(grad, mesh, out.placements))
    try:
        assert_whole_is(out, y)
        trained = [x for x in inputs if not x.stop_gradient]
        for x, wanted in zip(trained, gradients(grad), strict=True):
            assert_whole_is(x.grad, wanted)
    except AssertionError as error:
        raise AssertionError(f"with placements {placements}") from error
    return inputs, out, barrier.call_count


def options(array):
    return [Replicate(), Partial(), *map(Shard, range(array.ndim))]


def try_every_placement(operation, arrays, expected, legal):
    """`legal` maps input placements, which must cause no collective, to the partial gradients."""
    legal = {repr(at): partial for at, partial in legal}
    legal[repr((Replicate(),) * len(arrays))] = []
    for placements in itertools.product(*map(options, arrays)):
        inputs, _, collectives = run(operation, arrays, expected, [[at] for at in placements])
        if (partial := legal.pop(repr(placements), None)) is not None:
            assert collectives == 0, placements
            grads = [x.grad for x in inputs]
            assert [
                i for i, g in enumerate(grads) if g is not None and g.placements[0].is_partial()
            ] == partial
        elif any(at.is_partial() for at in placements):
            assert collectives > 0, placements
    assert not legal


def test_rms_norm():
    arrays = draw(4, 5, 8), draw(8)
    legal = [((Shard(axis), Replicate()), [1]) for axis in (0, 1)]
    try_every_placement(ops.rms_norm, arrays, reference.rms_norm(*arrays, 1e-6), legal)


@pytest.mark.exhaustive(where="ranks4")
def test_layer_norm():
    arrays = draw(4, 5, 8), draw(8), draw(8, seed=1)
    legal = [((Shard(axis), Replicate(), Replicate()), [1, 2]) for axis in (0, 1)]
    try_every_placement(ops.layer_norm, arrays, reference.layer_norm(*arrays, 1e-5), legal)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(approximate):
    x, legal = draw(4, 5, 8), [((Shard(axis),), []) for axis in range(3)]
    expected = reference.gelu(x, approximate)
    try_every_placement(lambda x: ops.gelu(x, approximate), [x], expected, legal)


@pytest.mark.exhaustive(where="ranks4")
def test_add_rms_norm():
    x1, x2, weight = arrays = draw(4, 5, 8), draw(4, 5, 8, seed=1), draw(8)
    y, through = reference.rms_norm(x1 + x2, weight, 1e-6)

    def normalised(*inputs):
        out, rstd, total = ops.add_rms_norm(*inputs)
        assert_whole_is(rstd, reference.add_rms_norm(x1, x2, x1[0, 0], 1e-6)[0][1])
        assert_whole_is(total, x1 + x2)
        return out

    legal = [((Shard(axis), Shard(axis), Replicate()), [2]) for axis in (0, 1)]
    try_every_placement(normalised, arrays, (y, lambda g: (through(g)[0], *through(g))), legal)


@pytest.mark.exhaustive(where="ranks4")
def test_rotary_mul():
    arrays = draw(4, 5, 4, 8), draw(1, 5, 1, 8), draw(1, 5, 1, 8, seed=1)
    legal = [((Shard(axis), Replicate(), Replicate()), [1, 2]) for axis in (0, 2)]
    legal.append(((Shard(1),) * 3, []))
    try_every_placement(ops.rotary_mul, arrays, reference.rotary_mul(*arrays, "half"), legal)


def test_swiglu():
    gate, up = draw(5, 8), draw(5, 8, seed=1)
    y, through = reference.swiglu(gate, up)
    legal = [((Shard(axis),) * 2, []) for axis in (0, 1)]
    try_every_placement(ops.swiglu, (gate, up), (y, through), legal)
    joined = y, lambda g: [np.concatenate(through(g), 1)]
    try_every_placement(ops.swiglu, [np.concatenate([gate, up], 1)], joined, [((Shard(0),), [])])


@pytest.mark.exhaustive(where="ranks4")
def test_attention():
    arrays = draw(4, 3, 8, 4), draw(4, 5, 4, 4), draw(4, 5, 4, 4, seed=1)
    expected = reference.attention(*arrays, True, None, None)
    legal = [((Shard(axis),) * 3, []) for axis in (0, 2)]
    try_every_placement(lambda *x: ops.attention(*x, causal=True), arrays, expected, legal)


def test_packed_attention():
    def attend(query, key, value, ids):
        return ops.attention(query, key, value, causal=True, segment_ids=ids, window=3)

    arrays, ids = heads(4, 6, None, 8, 4, 4), (draw(4, 6) > 0.3).astype("int64")
    expected = reference.attention(*arrays, False, visibility(6, 6, True, ids, 3), None)
    for tokens, given in (0, Shard(0)), (2, Replicate()), (1, Shard(1)):
        run(attend, [*arrays, ids], expected, [*[[Shard(tokens)]] * 3, [given]])
        found = ops.segment_positions(dist.shard_tensor(paddle.to_tensor(ids), LINE, [given]))
        assert_whole_is(found, ops.segment_positions(paddle.to_tensor(ids)).numpy())


def test_attention_with_a_mask_and_heads_that_do_not_divide():
    mask = draw(2, 6, 5, 5) > -1
    for key_heads in (1, 3, 6):
        arrays = draw(2, 5, 6, 4), draw(2, 5, key_heads, 4), draw(2, 5, key_heads, 4, seed=1)
        expected = reference.attention(*arrays, False, mask, None)
        for keys in (Shard(2), Replicate()):
            attend = lambda *x: ops.attention(*x, mask=paddle.to_tensor(mask))  # noqa: E731
            run(attend, arrays, expected, [[Shard(2)], [keys], [keys]])


def test_moe_token_permute():
    def permute(*inputs):
        rows, sorted_indices = ops.moe_token_permute(*inputs)
        assert_whole_is(sorted_indices, np.argsort(ORDER))
        return rows

    expected = reference.take_rows(draw(4, 6), ORDER // 2)
    try_every_placement(permute, (draw(4, 6), IDS), expected, [((Shard(1), Replicate()), [])])


@pytest.mark.exhaustive(where="ranks4")
def test_moe_token_unpermute():
    arrays = draw(8, 6), np.argsort(ORDER), draw(4, 2)
    legal = [((Shard(1), Replicate(), Replicate()), [2])]
    expected = reference.moe_token_unpermute(*arrays)
    try_every_placement(ops.moe_token_unpermute, arrays, expected, legal)


def test_a_ranks_own_graph_does_not_reorder_the_collectives_of_backward():
    """Keys and values have one shape, so their sums would also match in the wrong order."""

    def rule(ranks, query, key, value):
        return [ops.Strategy([Shard(1), Replicate(), Replicate()], [Shard(1)])]

    @ops.register_sharding(rule)
    def attend(query, key, value):
        # A longer way for one rank, as when its shard is empty or a kernel declines its size.
        return ops.attention(query, key if ME else key * 2 / 2, value)

    arrays = draw(1, 2, 1, 4), draw(1, 5, 1, 4), draw(1, 5, 1, 4, seed=1)
    y, gradients = reference.attention(*arrays, False, None, None)
    key, value, grad = tensor(arrays[1]), tensor(arrays[2]), draw(*y.shape)
    out = attend(distribute(arrays[0], LINE, [Shard(1)]), key, value)
    out.backward(distribute(grad, LINE, out.placements))
    close(key.grad, gradients(grad)[1])
    close(value.grad, gradients(grad)[2])


def test_routing_by_paddles_topk():
    """Its ids have stop_gradient=False."""
    values, scores = draw(4, 6), draw(4, 3)
    kept = np.argsort(np.argsort(scores)) > 0
    for place in (lambda x: x, lambda x: dist.shard_tensor(x, LINE, [Replicate()])):
        x, logits = place(tensor(values)), place(tensor(scores))
        probs, ids = paddle.topk(logits, 2)
        rows, sorted_indices = ops.moe_token_permute(x, ids)
        assert sorted_indices.stop_gradient
        sorted_indices.stop_gradient = False  # as the caller's own argsort would leave it
        ops.moe_token_unpermute(rows, sorted_indices, probs).sum().backward()
        close(x.grad, (scores * kept).sum(1, keepdims=True) * values**0)
        close(logits.grad, values.sum(1, keepdims=True) * kept)


def test_interleaved_shards_are_refused():
    x = dist.shard_tensor(tensor(draw(2, 8)), LINE, [Shard(1, split_factor=2)])
    with pytest.raises(UnsupportedError, match="split_factor"):
        ops.swiglu(x)


def test_a_mesh_with_two_axes():
    mesh = dist.ProcessMesh(np.arange(RANKS).reshape(2, -1), dim_names=["x", "y"])
    arrays = draw(4, 5, 8), draw(8)
    expected = reference.rms_norm(*arrays, 1e-6)
    for at in itertools.product(options(arrays[0]), repeat=2):
        if not (at[0].is_shard() and at[0] == at[1]):
            for weight in ([Replicate()] * 2, [Partial(), Shard(0)]):
                run(ops.rms_norm, arrays, expected, [at, weight], mesh)
    placements = [[Shard(0), Shard(1)], [Replicate()] * 2]
    assert run(ops.rms_norm, arrays, expected, placements, mesh)[2] == 0
    shuffled = dist.ProcessMesh(np.roll(np.arange(RANKS), 1).reshape(2, -1), dim_names=["x", "y"])
    run(ops.rms_norm, arrays, expected, [placements[0], [Shard(0), Replicate()]], shuffled)


def test_the_cheapest_move_is_taken():
    arrays = draw(8, 8), draw(8)
    expected = reference.rms_norm(*arrays, 1e-6)
    out = run(ops.rms_norm, arrays, expected, [[Shard(0)], [Shard(0)]])[1]
    assert out.placements == [Shard(0)]  # the weight is gathered, not x


def test_training_beside_paddles_own_operators():
    """One weight used on a shard and on a replica, then a step of Paddle's optimizer."""
    x, values = draw(8, 4), draw(4)
    weight = paddle.create_parameter([4], "float32")
    weight.set_value(values.astype("float32"))
    weight = dist.shard_tensor(weight, LINE, [Replicate()])
    optimizer = paddle.optimizer.SGD(1.0, [weight])
    for _ in range(2):
        outs = [
            ops.rms_norm(dist.shard_tensor(tensor(x), LINE, [at]) * 2, weight)
            for at in (Shard(0), Replicate())
        ]
        ((outs[0] * 3).sum() + outs[1].sum() + (weight * weight).sum()).backward()
    expected = 2 * (
        reference.rms_norm(2 * x, values, 1e-6)[1](np.full(x.shape, 4.0))[1] + 2 * values
    )
    assert_whole_is(weight.grad, expected)
    optimizer.step()
    close(weight._local_value(), values - expected)


def test_a_vendors_own_rule():
    def rule(ranks, x, weight):
        return [ops.Strategy([Shard(1), Shard(0)], [Partial()])]

    @ops.register_sharding(rule)
    def product(x, weight):
        return x @ weight

    x, weight = draw(3, 8), draw(8, 5)
    inputs = distribute(x, LINE, [Shard(1)]), distribute(weight, LINE, [Shard(0)])
    with counting_collectives() as barrier:
        out = product(*inputs)
    assert (barrier.call_count, out.placements[0].is_partial()) == (0, True)
    assert_whole_is(out, x @ weight)
    out.backward(distribute(np.ones((3, 5)), LINE, [Replicate()]))
    assert_whole_is(inputs[1].grad, x.T @ np.ones((3, 5)))
    close(product(tensor(x), tensor(weight)), x @ weight)
    run(
        ops.register_sharding(lambda ranks, x: [])(lambda x: x),
        [x],
        (x, lambda g: [g]),
        [[Shard(1)]],
    )
    with pytest.raises(UsageError, match="lists 2 input"):
        ops.register_sharding(lambda ranks, x: rule(ranks, x, x))(lambda x: x)(inputs[0])


@pytest.mark.parametrize("order", [*itertools.product([Shard(0), Replicate()], repeat=2)], ids=str)
@pytest.mark.parametrize("second", [ops.rms_norm, paddle.multiply], ids=["ours", "Paddle's"])
def test_gradients_add_up_over_backward_calls_whatever_their_placements(order, second):
    rows = draw(4, 8)
    weight = distribute(draw(8), LINE, [Replicate()])
    for placement, operation in zip(order, (ops.rms_norm, second), strict=True):
        out = operation(distribute(rows, LINE, [placement]), weight)
        out.backward(distribute(np.ones((4, 8)), LINE, out.placements))
    normed = rows / np.sqrt((rows**2).mean(1, keepdims=True) + 1e-6)
    assert_whole_is(weight.grad, (normed + (normed if second is ops.rms_norm else rows)).sum(0))
