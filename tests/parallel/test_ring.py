"""Ring attention against NumPy in float64, its plans, and the choice between the two methods."""

import itertools
from unittest import mock

import numpy as np
import paddle
import pytest
from axes import calls, draw
from hypothesis import given, settings
from hypothesis import strategies as st
from meshes import ME, NPU, THREE, TWO, WORLD, use_mesh
from packing import visibility
from paddle.distributed.fleet.utils import recompute
from support import reference, variables

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.backend import AttentionOptions
from vendor_layers.errors import CollectiveError, UsageError
from vendor_layers.ops.attention import portable_blocks, ring_plan, segments, shared, tiles
from vendor_layers.ops.declaration import TOLERANCES
from vendor_layers.resolver import resolve

MANY = pytest.param(range(14, 80), marks=pytest.mark.exhaustive)
SEEDS = pytest.mark.parametrize("seeds", [range(14), MANY], ids=["sample", "more"])


def ring(*inputs, **options):
    return ops.attention(*inputs, **options, group=mpu.get_context_parallel_group(), method="ring")


def own(whole, shares=None, axis=1):
    cuts = WORLD if shares is None else np.cumsum(shares)[:-1]
    return np.array_split(whole, cuts, axis)[ME]


def tensor(values, dtype="float32", trained=True):
    x = paddle.to_tensor(np.ascontiguousarray(values, "float32"))
    x = (x.astype(dtype) if x.size else paddle.zeros(x.shape, dtype)).detach()
    x.stop_gradient = not trained
    return x


def exact(*shape, seed):
    """Values that every dtype holds."""
    return (draw(*shape, seed=seed) * 16).round() / 16


def assert_near(found, wanted, whole, dtype="float32"):
    assert list(found.shape) == list(wanted.shape)
    if wanted.size:
        limit = 2 * TOLERANCES[dtype] * max(np.abs(whole[np.isfinite(whole)]).max(), 1)
        np.testing.assert_allclose(found.astype("float32").numpy(), wanted, rtol=0, atol=limit)


def check_random_call(seed, dtype="float32", float_masks=True):
    chance = np.random.default_rng(seed)

    def pick(*options):
        return options[chance.integers(len(options))]

    def shares(total):
        uneven = chance.multinomial(total, chance.dirichlet([0.7] * WORLD))
        return pick(None, None, uneven)

    batch, queries, causal = pick(1, 2), pick(2, 7, 24, 45), pick(True, True, True, False)
    keys, ids, of_queries = queries, None, shares(queries)
    of_keys = of_queries
    if pick(True, False):
        ids = (chance.random((batch, keys)) < pick(0.03, 0.3)).cumsum(1) % 2
    elif pick(True, False, False):
        keys = pick(1, 9, 50)
        of_keys = shares(keys)
    heads, key_heads = pick((1, 1), (2, 1), (4, 2))
    window = pick(None, None, 1, 5, 19) if causal else None
    bias = exact(*(pick(1, n) for n in (batch, heads, queries, keys)), seed=seed)
    mask = pick(None, None, None, bias > -0.7, bias if float_masks else None)
    is_trained = mask is bias and pick(True, False)
    dense = visibility(queries, keys, causal, ids, window)
    if mask is not None:
        dense = dense & mask if mask.dtype == bool else np.where(dense, mask, -np.inf)
        mask = paddle.to_tensor(mask) if mask.dtype == bool else tensor(mask, trained=is_trained)
    sizes = (queries, heads), (keys, key_heads), (keys, key_heads)
    wholes = [exact(batch, *size, 8, seed=n) for n, size in enumerate(sizes)]
    wanted, gradients = reference.attention(*wholes, False, dense, None)
    grad, cuts = exact(*wanted.shape, seed=5), (of_queries, of_keys, of_keys)
    inputs = [tensor(own(x, cut), dtype) for x, cut in zip(wholes, cuts, strict=True)]
    ids = None if ids is None else segments.on_host(own(ids, of_queries).copy())
    out = ring(*inputs, causal=causal, mask=mask, segment_ids=ids, window=window)
    out.backward(tensor(own(grad, of_queries), dtype, trained=False))
    assert_near(out, own(wanted, of_queries), wanted, dtype)
    for x, whole, cut in zip(inputs, gradients(grad), cuts, strict=False):
        if x.size:
            assert_near(x.grad, own(whole, cut), whole, dtype)
    if is_trained:
        group, whole = mpu.get_context_parallel_group(), gradients(grad)[3]
        whole = whole.sum(tuple(np.flatnonzero(np.array(bias.shape) == 1)), keepdims=True)
        assert_near(mpu.reduce_from_tensor_model_parallel_region(mask.grad, group), whole, whole)


@pytest.fixture
def small_pieces():
    """So that a few tokens have several pieces along a window, and several slabs."""
    ring_plan.plan.cache_clear()
    slabs = mock.patch.multiple(portable_blocks, _MOST_SCORES=1, _FEWEST_QUERIES=5)
    with mock.patch.object(tiles, "_WINDOW_STEP", 4), slabs:
        yield
    ring_plan.plan.cache_clear()


@TWO
@THREE
@pytest.mark.filterwarnings("ignore:.*gives the mask no gradient")
@pytest.mark.parametrize("backend", ["cpu", "native"])
@SEEDS
def test_random_calls_equal_dense(backend, seeds, small_pieces):
    with variables(VENDOR_LAYERS_BACKEND=backend):
        use_mesh(context=WORLD)
        for seed in seeds:
            check_random_call(100 * WORLD + seed)
        check_random_call(1, "bfloat16", float_masks=False)
        assert (calls("attention_block_gradients") > len(seeds)) == (backend == "cpu")


@NPU
@SEEDS
def test_random_calls_run_on_ascends_kernel(seeds, small_pieces):
    use_mesh(context=WORLD)
    fallbacks, before = resolve().fallbacks.counts.total(), calls("attention_block_gradients")
    for seed in seeds:
        check_random_call(seed, ("float16", "bfloat16")[seed % 2], float_masks=False)
    assert calls("attention_block_gradients") > before + len(seeds)
    assert resolve().fallbacks.counts.total() == fallbacks


@THREE
@NPU
@pytest.mark.filterwarnings("ignore:.*falls back")
def test_the_log_sum_exp_and_a_bias_that_swallows_it():
    use_mesh(context=WORLD)
    wholes = [exact(2, 13, n, 4, seed=seed) for seed, n in enumerate((4, 2, 2))]
    grads = exact(2, 13, 4, 4, seed=4), exact(2, 4, 13, seed=5)
    left_padding = np.where(np.arange(13) < 9, -(2.0**100), 0).reshape(1, 1, 1, 13)
    for bias in np.zeros((1, 1, 1, 1)), left_padding:
        scores = np.einsum("bqhd,bkhd->bhqk", wholes[0], wholes[1].repeat(2, 2)) / 2 + bias
        scores = np.where(np.tri(13, dtype=bool), scores, -np.inf)
        peak = scores.max(-1, keepdims=True)
        total = np.exp(scores - peak).sum(-1, keepdims=True)
        slopes = np.exp(scores - peak) / total * grads[1][..., None] / 2
        wanted, gradients = reference.attention(*wholes, True, bias, None)
        dq, dk, dv, _ = gradients(grads[0])
        dq = dq + np.einsum("bhqk,bkhd->bqhd", slopes, wholes[1].repeat(2, 2))
        dk = dk + np.einsum("bhqk,bqhd->bkhd", slopes, wholes[0]).reshape(2, 13, 2, 2, 4).sum(3)
        inputs = [tensor(own(x)) for x in wholes]
        out, lse = ring(*inputs, causal=True, mask=tensor(bias, trained=False), return_lse=True)
        incoming = [tensor(own(x, axis=n), trained=False) for n, x in enumerate(grads, 1)]
        paddle.autograd.backward([out, lse], incoming)
        assert_near(out, own(wanted), wanted)
        np.testing.assert_allclose(
            lse.numpy(), own((peak + np.log(total))[..., 0], axis=2), 1e-5, 1e-5
        )
        for x, whole in zip(inputs, (dq, dk, dv), strict=True):
            assert_near(x.grad, own(whole), whole)


@THREE
@NPU
@pytest.mark.filterwarnings("ignore:.*falls back")
def test_dropout_drops_the_same_weights_in_backward_and_under_recompute():
    use_mesh(context=WORLD)
    query, key, grad = (
        exact(1, 24, 2, 24, seed=0),
        exact(1, 24, 2, 24, seed=1),
        exact(1, 24, 2, 24, seed=2),
    )
    one_hot = np.broadcast_to(np.eye(24)[:, None], (1, 24, 2, 24))  # so the weights come out
    weights = reference.attention(query, key, one_hot, True, None, None)[0]

    def attend(*inputs):
        return ring(*inputs, causal=True, dropout=0.25)

    for run in (
        attend,
        lambda *inputs: mpu.checkpoint(attend, *inputs),
        lambda *inputs: recompute(attend, *inputs, use_reentrant=False),
    ):
        inputs = [tensor(own(x)) for x in (query, key, one_hot)]
        (out := run(*inputs)).backward(tensor(own(grad), trained=False))
        comm = resolve().communicator(mpu.get_context_parallel_group())
        dropped = comm.all_gather(out.detach()[0]).numpy()[None]
        np.testing.assert_allclose(dropped, np.where(dropped > 0, weights / 0.75, 0), atol=1e-5)
        assert 0.15 < (dropped[weights > 0] == 0).mean() < 0.35
        slopes = dropped * grad - weights * (dropped * grad).sum(-1, keepdims=True)
        wanted = (
            np.einsum("bqhk,bkhd->bqhd", slopes, key) / 24**0.5,
            np.einsum("bqhk,bqhd->bkhd", slopes, query) / 24**0.5,
            np.einsum("bqhk,bqhd->bkhd", dropped, grad),
        )
        for x, whole in zip(inputs, wanted, strict=True):
            assert_near(x.grad, own(whole), whole)


@THREE
@NPU
@pytest.mark.filterwarnings("ignore:.*falls back")
def test_a_nan_reaches_only_the_queries_that_see_it():
    use_mesh(context=WORLD)
    clean = [exact(1, 12, 2, 4, seed=seed) for seed in range(3)]
    junk, seen = [x.copy() for x in clean], np.arange(12) != 1
    junk[1][:, [1, 9]], junk[2][:, 1] = np.nan, np.inf
    wanted, gradients = reference.attention(*clean, True, seen[None], None)
    grad = exact(1, 12, 2, 4, seed=4) * (np.arange(12) < 9)[:, None, None]
    dq, wanted[:, 9:] = gradients(grad)[0], np.nan
    for shares in None, [0] * (WORLD - 1) + [12]:
        inputs = [tensor(own(x, shares)) for x in junk]
        out = ring(*inputs, causal=True, mask=paddle.to_tensor(seen[None]))
        out.backward(tensor(own(grad, shares), trained=False))
        assert_near(out, own(wanted, shares), wanted)
        if out.size:
            assert_near(inputs[0].grad, own(dq, shares), dq)


@THREE
def test_explain_says_which_method_ran_and_why():
    with variables():
        use_mesh(context=3)
        group = mpu.get_context_parallel_group()
        for tokens, heads in (4, 2), (4, 3), (1024, 3):
            x = paddle.ones([1, tokens, heads, 2])
            ops.attention(x, x, x, causal=True, group=group)
        report = vl.explain()
        assert [(each["method"], each["reason"]) for each in report.to_dict()["methods"]] == [
            ("ring", "there are more ranks than heads"),
            ("ulysses", "a rank has fewer than 1,024 queries"),
            ("ring", "the sequence is long, and a ring needs less memory"),
        ]
        assert "because there are more ranks than heads." in str(report)
        with pytest.raises(UsageError, match='method must be "ring"'):
            ops.attention(x, x, x, group=group, method="zigzag")
        with pytest.raises(CollectiveError, match=r"rank 1: attention.*ulysses"):
            ops.attention(x, x, x, group=group, method="ulysses" if ME == 1 else "ring")


def test_the_choice_follows_the_heads_the_mask_and_the_backend():
    def method(ranks=4, heads=8, key_heads=8, has_mask=False, lacks_blocks=False):
        return shared.choose(ranks, heads, key_heads, 10**5, has_mask, lacks_blocks).method

    assert method() == method(heads=5, key_heads=5, has_mask=True) == "ring"
    assert method(has_mask=True) == method(heads=1, key_heads=1, lacks_blocks=True) == "ulysses"


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_causal_work_is_even_in_every_step_and_a_window_stays_with_its_neighbour(ranks):
    tokens = 1000 * ranks + 1
    given = ring_plan.consecutive([len(x) for x in np.array_split(range(tokens), ranks)])
    causal = tiles.Visibility(1, tokens, tokens, True)
    plan = ring_plan.plan(causal, given, given, 0, True)
    work = ring_plan.work(causal, plan.queries, plan.keys)
    assert work.sum() == tokens * (tokens + 1) // 2 and (work.max(1) < 1.01 * work.min(1)).all()
    plan = ring_plan.plan(tiles.Visibility(1, tokens, tokens, True, 100), given, given, 0, True)
    assert plan.queries == given and len(plan.steps) == 2


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.data())
def test_the_tiles_of_a_plan_hold_each_visible_pair_once(data):
    def number(least, most):
        return data.draw(st.integers(least, most))

    ranks, causal, ids = number(1, 4), bool(number(0, 3)), None
    lengths = [[number(0, 9) + (rank == 0) for rank in range(ranks)] for _ in range(2)]
    if number(0, 1):
        lengths[1] = lengths[0]
        ids = (np.random.default_rng(number(0, 99)).random((2, sum(lengths[0]))) < 0.2).cumsum(1)
    window, (queries, keys) = (number(0, 12) or None) if causal else None, map(sum, lengths)
    options = AttentionOptions(
        causal, None, 1, None if ids is None else segments.documents_of(ids), window
    )
    seen, counts = tiles.Visibility.of(options, 2, queries, keys), np.zeros((2, queries, keys), int)
    with mock.patch.object(tiles, "_WINDOW_STEP", number(1, 6)):
        layouts = [ring_plan.consecutive(each) for each in lengths]
        plans = [ring_plan.plan.__wrapped__(seen, *layouts, rank, False) for rank in range(ranks)]
    assert len({len(plan.steps) for plan in plans}) == 1
    for task in itertools.chain(*(step for plan in plans for step in plan.steps)):
        for tile in task.tiles:
            assert (
                tile.queries
                and tile.keys
                and (len(tile.queries) == len(tile.keys) or not tile.causal)
            )
            lead = np.arange(len(tile.keys)) - np.arange(len(tile.queries))[:, None]
            least, most = tile.band or (-np.inf, 0 if tile.causal else np.inf)
            counts[np.ix_(tile.rows, tile.queries, tile.keys)] += (least <= lead) & (lead <= most)
    assert (counts == visibility(queries, keys, causal, ids, window)[:, 0]).all()
