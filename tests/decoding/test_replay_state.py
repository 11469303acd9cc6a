"""`Replay` and the Python state that its function reads or changes."""

import cProfile
import dataclasses
import enum
import functools
import os
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import paddle
import pytest
from paddle import nn
from support import draw, tensor, variables

import vendor_layers as vl
from vendor_layers import ops
from vendor_layers.errors import FallbackWarning, UsageError

EPSILON = 1.0


@pytest.fixture(autouse=True)
def no_fallback():
    with variables(), warnings.catch_warnings(), paddle.no_grad():
        warnings.simplefilter("error", FallbackWarning)
        yield


def rows(seed, *shape):
    return tensor(draw(*(shape or (2, 4)), seed=seed), False)


def same(found, expected):
    np.testing.assert_array_equal(found.numpy(), expected.numpy())


def reasons():
    return " ".join(f["reason"] for f in vl.explain().to_dict()["fallbacks"])


@dataclasses.dataclass(slots=True)
class Slotted:
    epsilon: float = 1.0


class Size(enum.Enum):
    SMALL, LARGE = 1.0, 9.0


class Pair(NamedTuple):
    x: paddle.Tensor
    epsilon: float


def readers(norm, patch):
    """By name: a function of `x`, and a change to what it reads."""

    def normed(x, epsilon):
        return ops.rms_norm(x, norm.weight, epsilon)

    class Settings:
        epsilon = 1.0

        @property
        def twice(self):
            return 2 * self.epsilon

    def rebind():
        nonlocal closed
        closed = 9.0

    def defaulted(x, epsilon=1.0):
        return normed(x, epsilon)

    closed, plain, slotted, module = 1.0, Settings(), Slotted(), types.ModuleType("settings")
    table, space = {"a": [1.0]}, types.SimpleNamespace(inner=Settings(), size=Size.SMALL)
    module.epsilon, norm.options, hooked = 1.0, {"epsilon": 1.0}, nn.Sequential(nn.Identity(), norm)
    hooked[0].register_forward_post_hook(lambda layer, inputs, out: normed(out, closed))
    hooked(rows(0))  # Paddle notes in a hooked layer that it has been called
    change = functools.partial(patch.setattr, raising=False)
    return {
        "our attribute": (norm, lambda: change(norm, "epsilon", 9.0)),
        "our forward": (norm, lambda: change(ops.RMSNorm, "forward", lambda self, x: x + x)),
        "own forward": (norm, lambda: change(norm, "forward", lambda x: x + x)),
        "operation": (lambda x: ops.gelu(x), lambda: change(ops, "gelu", ops.swiglu)),
        "closure": (lambda x: normed(x, closed), rebind),
        "hook": (hooked, rebind),
        "decorated": (paddle.no_grad()(lambda x: normed(x, closed)), rebind),
        "nested": (vl.Replay(lambda x: normed(x, closed), norm), rebind),
        "global": (lambda x: normed(x, EPSILON), lambda: patch.setitem(globals(), "EPSILON", 9.0)),
        "builtin": (
            lambda x: normed(x, abs(1.0)),
            lambda: patch.setitem(globals(), "abs", lambda _: 9.0),
        ),
        "default": (defaulted, lambda: change(defaulted, "__defaults__", (9.0,))),
        "class": (lambda x: normed(x, plain.twice), lambda: change(Settings, "epsilon", 9.0)),
        "shadow": (lambda x: normed(x, plain.twice), lambda: change(plain, "epsilon", 9.0)),
        "slot": (lambda x: normed(x, slotted.epsilon), lambda: change(slotted, "epsilon", 9.0)),
        "module": (lambda x: normed(x, module.epsilon), lambda: change(module, "epsilon", 9.0)),
        "list": (lambda x: normed(x, sum(table["a"])), lambda: table["a"].append(8.0)),
        "key": (lambda x: normed(x, 1 + ("b" in table)), lambda: table.update(b=table.pop("a"))),
        "deep": (
            lambda x: normed(x, space.inner.epsilon),
            lambda: change(space.inner, "epsilon", 9),
        ),
        "enum": (lambda x: normed(x, space.size.value), lambda: change(space, "size", Size.LARGE)),
        "options": (
            lambda x: normed(x, norm.options.get("epsilon")),
            lambda: norm.options.update(epsilon=9.0),
        ),
        "partial": (functools.partial(lambda t, x: normed(x, t[0]), table["a"]), table["a"].insert),
    }


@pytest.mark.parametrize(
    "name",
    [
        *("our attribute", "our forward", "own forward", "operation", "closure", "hook", "nested"),
        *("decorated", "global", "builtin", "default", "class", "shadow", "slot", "module", "list"),
        *("key", "deep", "enum", "options", "partial"),
    ],
)
def test_a_change_to_what_the_function_reads_is_recorded_again(name, monkeypatch):
    norm = ops.RMSNorm(4)
    function, change = readers(norm, monkeypatch)[name]
    replay = vl.Replay(function, norm)
    before = [replay(rows(seed)) for seed in range(3)]
    change(0, 9.0) if name == "partial" else change()
    after = [replay(rows(seed)) for seed in range(3)]
    assert replay.replays == 4 and before[2].tolist() != after[2].tolist()
    for seed, found in enumerate(after):
        same(found, function(rows(seed)))


def test_an_environment_variable_is_seen(monkeypatch):
    def function(x):
        return ops.rms_norm(x, norm.weight, float(os.environ["REPLAY_EPSILON"]))

    replay = vl.Replay(function, norm := ops.RMSNorm(4))
    warnings.simplefilter("ignore", FallbackWarning)
    for value in "1199":
        monkeypatch.setenv("REPLAY_EPSILON", value)
        same(replay(rows(0)), function(rows(0)))


def test_an_array_as_a_setting_of_one_of_our_layers_falls_back():
    replay = vl.Replay(norm := ops.RMSNorm(4), norm)
    norm.epsilon = np.ones(())
    with pytest.warns(FallbackWarning, match="numpy.ndarray"):
        for value in (1, 5, 9):
            norm.epsilon.fill(value)
            same(replay(rows(0)), norm(rows(0)))


def test_layers_objects_and_nests_as_arguments():
    def function(pair, *, use):
        y = ops.rms_norm(use["layer"](pair.x), norm.weight, pair.epsilon + use["more"].epsilon)
        return {"y": y, "same": Pair(pair.x, None)}

    layers = nn.LayerList([vl.Linear(4, 4), vl.Linear(4, 4), norm := ops.RMSNorm(4)])
    replay, more = vl.Replay(function, layers), Slotted()
    for seed, (n, epsilon, added) in enumerate([(0, 1, 1), (1, 1, 1), (1, 2, 1), (1, 2, 5)] * 2):
        more.epsilon, use = added, {"layer": layers[n], "more": more}
        for pair in (Pair(rows(seed), epsilon), Pair(rows(seed + 9), epsilon)):
            found = replay(pair, use=use)
            same(found["y"], function(pair, use=use)["y"])
            assert found["same"].x is pair.x
    assert replay.replays == 8


@pytest.mark.parametrize(
    ("view", "replays"),
    [
        (lambda x: x[1], 3),
        (lambda x: x[:, -1], 3),
        (lambda x: x[0].t(), 0),
        (lambda x: x[0, ::-1], 0),
    ],
)
def test_a_view_as_an_argument_stays_a_view(view, replays):
    layer, buffer = vl.Linear(4, 4), rows(0, 2, 4, 4)
    replay, x = vl.Replay(layer, layer), view(buffer)
    warnings.simplefilter("error" if replays else "ignore", FallbackWarning)
    for _ in range(4):
        buffer.scale_(2)
        same(replay(x), layer(view(buffer)))
    assert replay.replays >= replays


def test_arguments_that_are_one_tensor_or_share_memory():
    def function(a, b):
        return a + b + b

    replay, buffer = vl.Replay(function, nn.Layer()), rows(0, 3, 4)
    a, b = rows(1), rows(2)
    for pair in [(a, a), (b, b), (a, b), (b, a), (buffer[:2], buffer[1:])]:
        same(replay(*pair), function(*pair))
    assert replay.replays == 3
    replay = vl.Replay(function, nn.Layer())
    with pytest.warns(FallbackWarning, match="shares memory"):
        for pair in [(buffer[:2], buffer[1:]), (a, b)]:
            same(replay(*pair), function(*pair))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_split_of_an_argument_is_replayed(axis):
    def function(x):
        a, b = paddle.split(x, 2, axis)
        return a + b + x.chunk(2, axis)[1]

    replay = vl.Replay(function, nn.Layer())
    for seed in range(3):
        same(replay(rows(seed, 2, 4, 6)), function(rows(seed, 2, 4, 6)))
    assert replay.replays == 2


def effects(layer, log):
    def assigns(x):
        log.count += 1
        return layer(x)

    def rebinds(x):
        nonlocal count
        count += 1
        return layer(x) if count < 3 else x + x

    def draws(x):
        paddle.rand([1])
        return layer(x)

    count, counter, note = 0, iter(range(9)), log.items.append
    return {
        "assigns": assigns,
        "rebinds": rebinds,
        "draws": draws,
        "appends": lambda x: (log.items.append(1), layer(x))[1],
        "appends by a bound method": lambda x: (note(1), layer(x))[1],
        "iterates": lambda x: layer(x) if next(counter) < 2 else x + x,
        "prints": lambda x: (print("step"), layer(x))[1],
        "changes its argument": lambda x: layer(x.add_(x)),
        "writes to out": lambda x: paddle.matmul(x, layer.weight, out=log.out),
        "changes a weight": lambda x: (layer.bias.add_(x[0]), layer(x))[1],
    }


@pytest.mark.parametrize("name", effects(None, types.SimpleNamespace(items=[])))
def test_every_side_effect_happens_at_every_call(name, capsys):
    def run(wrap):
        paddle.seed(0)
        layer, x = vl.Linear(4, 4), rows(0)
        log = types.SimpleNamespace(count=0, items=[], out=paddle.zeros([2, 4]))
        step = wrap(effects(layer, log)[name], layer)
        results = [step(x).tolist() for _ in range(5)]
        tensors = x, log.out, layer.bias, paddle.rand([1])
        return results, log.count, log.items, [t.tolist() for t in tensors], capsys.readouterr().out

    with pytest.warns(FallbackWarning, match="Replay falls back"):
        assert run(vl.Replay) == run(lambda function, layer: function)
    assert reasons()


def test_a_list_that_is_passed_in_is_changed_at_every_call():
    replay = vl.Replay(lambda xs: xs.pop() + xs[0], nn.Layer())
    with pytest.warns(FallbackWarning, match="changes an argument"):
        for _ in range(4):
            replay(xs := [rows(0), rows(1)])
            assert len(xs) == 1


def test_a_value_that_changes_at_every_call_is_reported_and_a_steady_one_is_replayed_again():
    replay = vl.Replay(norm := ops.RMSNorm(4), norm)
    with pytest.warns(FallbackWarning, match="differ at every call"):
        for step in range(24):
            norm.epsilon = min(step, 12) / 2  # an equal number is no change
            same(replay(rows(step)), norm(rows(step)))
    assert replay.replays == 8 and "differ at every call" in reasons()


def test_lazy_weights_get_the_layers_own_error_and_are_replayed_once_they_have_values():
    with paddle.LazyGuard():
        layer = vl.Linear(4, 4)
    replay = vl.Replay(layer, layer)
    with pytest.raises((UsageError, RuntimeError, ValueError)) as plain, warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        layer(rows(0))
    with pytest.raises(plain.type), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        replay(rows(0))
    for parameter in layer.parameters():
        parameter.initialize()
    for seed in range(3):
        same(replay(rows(seed)), layer(rows(seed)))
    assert replay.replays == 2 and sys.getprofile() is None


def test_a_running_profiler_is_left_alone():
    replay = vl.Replay(norm := ops.RMSNorm(4), norm)
    if sys.version_info < (3, 12):  # later ones have a hook of their own
        with pytest.warns(FallbackWarning, match="profiler"), cProfile.Profile() as profiler:
            replay(rows(0))
            assert sys.getprofile() is profiler
    with vl.profile():
        for seed in range(3):
            same(replay(rows(seed)), norm(rows(seed)))
    assert replay.replays == 2


def test_threads_record_side_by_side():
    def run(layer):
        replay = vl.Replay(lambda x: x + layer(x), layer)
        for n in [1, 1, 2, 2, 3, 3] * 3:
            same(replay(x := rows(n, n, 4)), x + layer(x))
        return replay.replays

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, [vl.Linear(4, 4) for _ in range(3)])) == [9] * 3
