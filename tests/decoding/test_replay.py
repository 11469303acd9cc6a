"""`Replay`, against the same function simply called."""

import copy
import itertools
import random
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from packing import visibility
from paddle import nn
from support import draw, reference, tensor, variables
from tiny_llama import config, next_logits

import vendor_layers as vl
from vendor_layers import checkpoint, lora, models, mpu, ops
from vendor_layers.errors import FallbackError, FallbackWarning

CONFIG = config(35, 32, 40, 2, 8, 2, initializer_range=0.3, qkv_bias=True)


class Decoding:
    """Two runs of one model side by side, of which one is replayed."""

    def __init__(self, kind=None, prompt=5):
        paddle.seed(0)
        self.model = models.CausalLM(CONFIG)
        if kind:
            vl.quantize(self.model, kind)
        self.replay = vl.Replay(self.model.model.blocks, self.model.model)
        self.start(prompt)

    def start(self, prompt):
        self.caches = [[ops.KeyValueCache() for _ in range(2)] for _ in range(2)]
        for caches in self.caches:
            next_logits(self.model, [n % 35 for n in range(prompt)], caches)

    def steps(self, count):
        """How many were replayed."""
        before = self.replay.replays
        for token, replay in zip(range(count), itertools.repeat(self.replay)):
            expected = next_logits(self.model, [token], self.caches[0])
            found = next_logits(self.model, [token], self.caches[1], replay)
            np.testing.assert_array_equal(found, expected)
        return self.replay.replays - before


@pytest.fixture(autouse=True)
def no_fallback():
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("kind", [None, "bfloat16", "int8", "nf4"])
def test_every_bit_is_the_same(kind):
    assert Decoding(kind).steps(6) == 5


def test_one_record_serves_a_cache_that_moves_is_new_or_has_run_on():
    run = Decoding(prompt=100)
    assert run.steps(3) == 2
    for caches in run.caches:
        next_logits(run.model, [3] * (caches[0].room - 3), caches)
    assert run.steps(8) == 8
    run.start(3)
    assert run.steps(3) == 3
    for caches in run.caches:
        for cache in caches:
            cache.length = 0
        next_logits(run.model, [7] * 6, caches)
    assert run.steps(3) == 3


def test_a_cache_that_is_cut_back_or_copied_is_replayed_and_leaves_the_others_alone():
    run = Decoding()
    assert run.steps(4) == 3
    originals, run.caches = run.caches, [list(map(copy.copy, caches)) for caches in run.caches]
    for cache in itertools.chain(*run.caches):
        cache.length -= 3
    assert run.steps(5) == 5
    run.caches = originals
    assert run.steps(2) == 2


def attend(x, *caches):
    for cache in caches:
        x = ops.attention(x, *cache.append(x, x + x))
    return x


def test_a_window_is_kept_once_the_cache_has_outgrown_it():
    def windowed(x, cache):
        return ops.attention(x, *cache.append(x, x + x), causal=True, window=5)

    steps = draw(2, 270, 2, 8)
    steps[:, 20] = np.nan  # which must be forgotten five tokens later
    clean = np.nan_to_num(steps)
    wanted = reference.attention(
        clean, clean, 2 * clean, False, visibility(270, 270, True, None, 5), None
    )[0]
    wanted[:, 20:25] = np.nan
    replay = vl.Replay(windowed, nn.Layer())
    for run in replay, windowed:
        cache = ops.KeyValueCache()
        with paddle.no_grad():
            found = [run(tensor(x, False), cache).numpy() for x in np.split(steps, 270, 1)]
        np.testing.assert_allclose(np.concatenate(found, 1), wanted, atol=1e-5)
    assert replay.replays >= 268


def test_caches_of_any_capacity_length_and_order_give_what_a_call_gives():
    def filled(lengths):
        caches = [ops.KeyValueCache() for _ in lengths]
        for cache, length in zip(caches, lengths, strict=True):
            attend(tensor(draw(2, length, 3, 8, seed=length), False), cache)
        return caches

    replay, chance = vl.Replay(attend, nn.Layer()), np.random.default_rng(0)
    ours, theirs = filled([1, 7, 200, 300]), filled([1, 7, 200, 300])
    for seed, pair in enumerate(chance.integers(4, size=(40, 2)).tolist()):
        x = tensor(draw(2, 2, 3, 8, seed=seed), False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if pair[0] == pair[1] else "error", FallbackWarning)
            found = replay(x, *(ours[n] for n in pair))
        np.testing.assert_array_equal(found.numpy(), attend(x, *(theirs[n] for n in pair)).numpy())
    assert replay.replays >= 15


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x[:, :2],
        lambda x: x[:, -8:],  # a window that is not full yet
        lambda x: paddle.slice(x, [1], [0], [8]),
        lambda x: x.strided_slice([1], [0], [8], [1]),
        lambda x: x.narrow(1, 0, 6),
        lambda x: x.as_strided([1, 6, 2, 4], [2048, 8, 4, 1]),
        lambda x: paddle.as_strided(x, [1, 6, 2, 4], [2048, 8, 4, 1]),
        lambda x: paddle.reshape(x, [1, 6, 2, 4]),
        lambda x: x if x.shape[1] < 8 else x[:, -8:],
        lambda x: x if (x * 2).shape[1] < 8 else x[:, -8:],
        lambda x: x if (2 - x).shape[1] < 8 else x[:, -8:],
    ],
)
def test_attention_over_part_of_a_cache_is_refused(cut):
    def over_part(x, cache):
        return ops.attention(x, *[cut(half) for half in cache.append(x, x)])

    x, cache = tensor(draw(1, 3, 2, 4), False), ops.KeyValueCache()
    cache.append(x, x)
    with (
        variables(VENDOR_LAYERS_STRICT="1"),
        pytest.raises(FallbackError, match="pass them, whole"),
    ):
        vl.Replay(over_part, nn.Layer())(x, cache)


@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0)])
def test_a_function_that_sets_the_length_of_a_cache_is_refused(before, after):
    def rewinding(x, cache):
        cache.length -= before
        out = attend(x, cache)
        cache.length -= after
        return out

    cache = ops.KeyValueCache()
    attend(paddle.ones([1, 3, 2, 4]), cache)
    with variables(VENDOR_LAYERS_STRICT="1"), pytest.raises(FallbackError, match="`length`"):
        vl.Replay(rewinding, nn.Layer())(paddle.ones([1, 1, 2, 4]), cache)


@pytest.mark.parametrize("rows", [4, 5, 17])
def test_bfloat16_matmuls_give_what_a_call_gives(rows):
    model = nn.Sequential(vl.Linear(8, 8), ops.RMSNorm(8))
    replay = vl.Replay(model, model)
    with vl.matmul_precision("bfloat16"), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        for seed in range(3):
            x = tensor(draw(rows, 8, seed=seed), False)
            np.testing.assert_array_equal(replay(x).numpy(), model(x).numpy())


@pytest.mark.ranks(2)
def test_a_record_does_not_outlive_its_mesh():
    run = Decoding()
    assert run.steps(3) == 2
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(2)
    assert run.steps(3) == 2


@pytest.fixture
def by_layers(monkeypatch):
    """`generate` replays the blocks only where the backend does not run the whole decoder."""
    monkeypatch.setattr("vendor_layers.models.causal_lm.cached_texts", lambda *_: None)


@pytest.mark.usefixtures("by_layers")
def test_the_next_text_sees_a_new_setting_or_forward(monkeypatch):
    def text():
        return model.generate([[1, 2, 3]], 12)

    paddle.seed(0)
    model = models.CausalLM(CONFIG)
    for change in (
        lambda: setattr(model.model.layers[0].input_layernorm, "epsilon", 50.0),
        lambda: monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x),
    ):
        text()
        change()
        found, model._replay = text(), None
        assert found == text()


def test_a_weight_that_is_transposed_in_place_is_seen():
    layer, x = vl.Linear(4, 4), tensor(draw(1, 4), False)
    replay = vl.Replay(layer, layer)
    replay(x)
    with paddle.no_grad():
        layer.weight.transpose_([1, 0])
    np.testing.assert_array_equal(replay(x).numpy(), layer(x).numpy())


@pytest.mark.usefixtures("by_layers")
def test_texts_in_turns_on_threads_or_from_a_copy_are_those_of_one_at_a_time():
    model, prompts = models.CausalLM(CONFIG), [[1, 2, 3], [9], [4] * 20]
    model.eval()

    def text(prompt, model=model):
        return model.generate([prompt], 30)

    expected = [text(prompt) for prompt in prompts]
    assert model._replay.replays == 3 * 29  # one prompt is a single token, and one call records

    def interrupt(row, token):
        assert model.generate([prompts[2]], 2) == [expected[2][0][:2]]

    assert model.generate(prompts[:1], 30, on_token=interrupt) == expected[0]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(text, prompts)) == expected
    twin = copy.deepcopy(model)
    model.model.norm.weight.set_value(-model.model.norm.weight)
    assert text(prompts[0], twin) == expected[0] != text(prompts[0])


def test_a_record_keeps_no_weight_alive():
    layer = vl.Linear(4, 4)
    values = np.ones([4, 4], "float32")
    paddle.from_dlpack(values)._share_buffer_to(layer.weight)
    replay, watched = vl.Replay(layer, layer), weakref.ref(values)
    del values
    for _ in range(2):
        replay(paddle.ones([1, 4]))
    assert replay.replays == 1 and watched() is not None
    vl.quantize(layer, "int8")
    assert watched() is None


def test_every_change_of_a_weight_or_layer_is_seen():
    run = Decoding()
    model, mlp, other = run.model, run.model.model.layers[0].mlp, models.CausalLM(CONFIG)
    optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())

    def train():
        model(paddle.to_tensor([[1, 2]]), paddle.to_tensor([[2, 3]])).backward()
        optimizer.step()

    for change in (
        lambda: mlp.down_proj.weight.set_value(draw(40, 32).astype("float32")),
        lambda: mlp.down_proj.weight.set_value(tensor(draw(40, 32, seed=1))),
        train,
        lambda: checkpoint.load(other.state_dict(), model),
        lambda: setattr(mlp.down_proj, "weight", other.model.layers[1].mlp.down_proj.weight),
        lambda: setattr(mlp, "gate_up_proj", other.model.layers[1].mlp.gate_up_proj),
        lambda: mlp.register_forward_post_hook(lambda layer, inputs, out: out + out),
        lambda: vl.quantize(model, "int8"),
    ):
        run.steps(2)
        change()
        assert run.steps(3) >= 2
    lora.attach(model, ["down_proj"])
    mlp.down_proj.lora_B.set_value(paddle.ones([8, 32]))
    with pytest.warns(FallbackWarning, match="Replay falls back"):
        assert run.steps(3) == 0


OUTSIDE, FOUR, ARRAY = paddle.ones([1, 4]), paddle.to_tensor(4), np.ones(1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda layer, x: layer(x * 2), "one of Paddle's operators or"),
        (lambda layer, x: layer(x).tanh(), "calls tanh"),
        (lambda layer, x: layer(x) + OUTSIDE, "from outside the model"),
        (lambda layer, x: layer(layer(x).scale_(2)), "calls scale_"),
        (lambda layer, x: layer(x).clip_(-30, 30), "calls clip_"),
        (lambda layer, x: layer(x).copy_(x, False), "calls copy_"),
        (lambda layer, x: [y := layer(x), paddle.maximum(y, y, out=y)][0], "calls maximum"),
        (lambda layer, x: layer(x).reshape([1, FOUR]), "may branch"),
        (lambda layer, x: layer(x) if f"{x}" < "a" else x, "calls __format__"),
        (lambda layer, x: layer(x) if x.numpy().sum() > 0 else x, "may branch"),
        (lambda layer, x: layer(x) if time.time() else x, "calls time"),
        (lambda layer, x: layer(x) if random.random() < 2 else x, "calls random"),
        (lambda layer, x: layer(x) if ARRAY[0] else x, "`ARRAY`, of type numpy.ndarray"),
        (lambda layer, x: getattr(layer, "for" + "ward")(x), "calls getattr"),
        (lambda layer, x: next(map(layer, [x])), "uses map"),
        (lambda layer, x: layer(x) if paddle.get_default_dtype() else x, "get_default_dtype"),
        (lambda layer, x: x[0], "a view of one"),
        (lambda layer, x: layer(x)[FOUR - 4], "may branch"),
        (
            lambda layer, x: ops.KeyValueCache().append(*[x.reshape([1, 1, 1, 4])] * 2)[0],
            "__init__",
        ),
        (lambda layer, x: layer(x.scale_(2)), "calls scale_"),
        (lambda layer, x: layer(x) if x[0, 0] > 0 else x, "may branch"),
        (lambda layer, x: layer(x.expand([17, 4])), "operators or|too many rows"),
    ],
)
def test_what_cannot_be_replayed_is_refused_and_still_right(function, reason):
    inputs = [draw(1, 4, seed=seed) for seed in range(4)]
    with variables(VENDOR_LAYERS_STRICT="1"), pytest.raises(FallbackError, match=reason):
        strict = vl.Linear(4, 4)
        vl.Replay(lambda x: function(strict, x), strict)(tensor(inputs[0], False))
    with variables(), pytest.warns(FallbackWarning, match=reason):
        layer = vl.Linear(4, 4)
        replay = vl.Replay(lambda x: function(layer, x), layer)
        for x in inputs:
            found, expected = replay(tensor(x, False)), function(layer, tensor(x, False))
            np.testing.assert_array_equal(found.numpy(), expected.numpy())
    assert replay.replays == 0


def test_other_shapes_and_constants_are_recorded_again_and_results_last():
    model = nn.Sequential(ops.LayerNorm(4), vl.Linear(4, 6))
    replay = vl.Replay(function := lambda x, kind: ops.gelu(model(x), kind), model)
    calls = [
        (tensor(draw(n, 4, seed=s)), k) for n in (1, 2) for k in ("tanh", "none") for s in (0, 1)
    ]
    for found, arguments in zip([replay(*call) for call in calls], calls, strict=True):
        np.testing.assert_array_equal(found.numpy(), function(*arguments).numpy())
    assert replay.replays == 4
    with variables(VENDOR_LAYERS_BACKEND="native"):
        assert replay(*calls[0]).shape == replay(*calls[0]).shape == [1, 6] and replay.replays == 4
