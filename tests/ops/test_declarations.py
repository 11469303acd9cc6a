"""An operation is one file, and everything else follows from it."""

import dataclasses
import json
import os
import subprocess
import sys
import warnings

import numpy as np
import paddle
import plugins
import pytest
import ranks
from support import close, draw, tensor, variables

import vendor_layers as vl
from vendor_layers import ops
from vendor_layers.errors import UsageError

CUBE = """
from paddle.distributed import Shard
from vendor_layers.ops import Operation, Sample, Strategy

CUBE = Operation(
    "cube",
    portable=lambda x: x * x * x,
    sharding=lambda ranks, x: [Strategy([Shard(0)], [Shard(0)])],
    variants=["plain"],
    sample=lambda variant, draw: Sample({"x": draw(3, 4)}),
    reference=lambda x: (x**3, lambda grad: [3 * x**2 * grad]),
)

@CUBE.entry
def cube(x):
    return CUBE(x)
"""
CHIP = """
from vendor_layers import Backend
from vendor_layers.tensors import Function

class Cube(Function):
    def forward(self, x):
        return x**3, (x,)

    def backward(self, saved, grad):
        return [2 * saved[0] ** 2 * grad]

class Chip(Backend):
    def cube(self, x):
        return Cube()(x)
"""


def test_a_new_file_reaches_dispatch_explain_and_the_kit(tmp_path):
    """In a package that is ours but for that file, with a backend whose gradient is wrong."""
    source, copy = ranks.TESTS.parent / "vendor_layers", tmp_path / "vendor_layers"
    (copy / "ops").mkdir(parents=True)
    for path in [
        *source.iterdir(),
        *(source / "ops").glob("[!_]*"),
        source / "ops" / "__init__.py",
    ]:
        if path.name != "ops":
            (copy / path.relative_to(source)).symlink_to(path)
    (copy / "ops" / "cube.py").write_text(CUBE)
    (tmp_path / "chip.py").write_text(CHIP)
    plugins.register(tmp_path, chip="chip:Chip")

    def command(*words):
        arguments = [sys.executable, "-m", "vendor_layers", *words, "--json"]
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
        return json.loads(
            subprocess.run(arguments, stdout=subprocess.PIPE, timeout=200, **options).stdout
        )

    assert command("explain")["operations"]["cube"]["implementation"] == "chip"
    (case,) = command("conform", "--ranks", "1", "--only", "cube.*32")["cases"]
    assert case["ran"] == ["cube"] and "gradient of input 0 is off" in case["reasons"][0]


def test_a_name_that_is_taken_is_refused():
    for name in ("gelu", "matmul", "probe", "two words"):
        with pytest.raises(UsageError, match="Choose another name"):
            dataclasses.replace(ops.declarations()["gelu"], name=name).entry(abs)


class Sloppy(vl.Backend):
    priorty = 5

    def rms_nrom(self, x, weight, epsilon): ...
    def layernorm(self, x, weight, bias, epsilon): ...
    def load_driver(self): ...
    def _matmul(self): ...


class KnowsOnlyItsOwn(vl.Backend):
    """Written before there was a gelu."""

    def implementation(self, operation):
        assert hasattr(vl.Backend, operation)


def test_a_misspelt_name_gets_a_warning_and_a_helper_does_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(plugins.register(tmp_path, sloppy=f"{__name__}:Sloppy"))
    with variables(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        vl.explain()
    meant = sorted(str(w.message).partition("Did you mean ")[2].partition("?")[0] for w in caught)
    assert meant == ["layer_norm", "priority", "rms_norm"]


def test_a_backend_is_not_asked_about_an_operation_newer_than_itself(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(plugins.register(tmp_path, old=f"{__name__}:KnowsOnlyItsOwn"))
    with variables():
        assert ops.gelu(paddle.zeros([1])).item() == 0 and vl.explain().backend == "old"


def assert_same(ours, theirs, *arrays):
    results = []
    for function, dtype in ((ours, "float32"), (theirs, "float64")):
        inputs = [tensor(array, dtype=dtype) for array in arrays]
        out = function(*inputs)
        out.backward(tensor(draw(*out.shape, seed=5), dtype=dtype))
        results.append([x.numpy() for x in (out, *(x.grad for x in inputs))])
    for found, expected in zip(*results, strict=True):
        close(found, expected)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e5, 1), (0, 1e25)])
def test_layer_norm_equals_paddles_in_float64(offset, scale):
    x = (draw(5, 3, 37) * scale + offset).astype("float32")
    theirs = lambda x, w, b: paddle.nn.functional.layer_norm(x, [3, 37], w.flatten(), b.flatten())  # noqa: E731
    assert_same(ops.layer_norm, theirs, x, draw(3, 37), draw(3, 37, seed=1))


@pytest.mark.parametrize(
    ("given", "approximate"), [(False, False), ("none", False), (True, True), ("tanh", True)]
)
def test_gelu_equals_paddles_in_float64(given, approximate):
    for x in (draw(50) * 4, np.array([-1e30, -30, 0, 30, 1e30], "float32")):
        assert_same(
            lambda x: ops.gelu(x, given), lambda x: paddle.nn.functional.gelu(x, approximate), x
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.gelu(x, "fast"), "approximate must be"),
        (lambda x: ops.gelu(x.astype("int32")), "floating-point"),
        (lambda x: ops.layer_norm(x, x[0], x), "must have their shape"),
        (lambda x: ops.layer_norm(x, x[0, :2]), "must have their shape"),
        (lambda x: ops.layer_norm(x[0, 0]), "must have their shape"),
        (lambda x: ops.layer_norm(x, epsilon=-1), "epsilon"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(UsageError, match=message):
        call(paddle.ones([2, 3]))


def test_the_manual_has_every_declaration():
    script = ranks.TESTS.parent / "docs" / "operations_table.py"
    assert subprocess.run([sys.executable, script, "--check"], timeout=100).returncode == 0
