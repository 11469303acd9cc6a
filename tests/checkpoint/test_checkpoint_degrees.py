"""Runs that stop at one degree and go on at another, on real ranks."""

import functools
import json
import re
import shutil
import signal
from pathlib import Path

import checkpoint_models as models
import numpy as np
import paddle
import pytest
import ranks
from checkpoint_files import succeeds

import vendor_layers as vl
from vendor_layers import checkpoint
from vendor_layers.checkpoint.formats import manifest
from vendor_layers.launch import launch

SCRIPT = Path(__file__).with_name("checkpoint_ranks.py")
# By the word after `check_`: ranks, the emulated device, and the launch whose files it needs.
LAUNCHES = {
    "two": (2, None, None),
    "npu": (2, "npu", "two"),
    "three": (3, None, "two"),
    "four": (4, None, "npu"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("degrees")
    for kind in models.MODELS:
        model, optimizer = models.build(kind)
        models.train(model, optimizer, range(5))
        np.savez(folder / f"{kind}.npz", **models.snapshot(model, optimizer))
    layer = vl.ColumnParallelLinear(256, 1024, has_bias=False)
    layer.weight.set_value(np.arange(256 * 1024, dtype="float32").reshape(256, 1024))
    checkpoint.save(folder / "wide", layer)
    (file,) = shutil.copytree(folder / "wide", folder / "wide-damaged").glob("*/*.safetensors")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    return folder


@functools.cache
def launched(folder, name):
    count, device, earlier = LAUNCHES[name]
    if earlier:
        launched(folder, earlier)
    results = folder / f"results-{name}"
    results.mkdir()
    variables = ranks.variables(CHECK_RESULTS=str(results), CHECK_ONLY=f"^check_{name}_")
    command = [SCRIPT, folder, *(["die"] if name == "three" else [])]
    outcome = launch(command, count, emulate=device, variables=variables, timeout=400, grace=0.2)
    files = [results / f"{rank}.json" for rank in range(count)]
    return [json.loads(file.read_text()) if file.exists() else {} for file in files], outcome


@pytest.mark.parametrize("check", re.findall(r"^def (check_\w+)", SCRIPT.read_text(), re.M))
def test_on_ranks(folder, check):
    reports, outcome = launched(folder, check.split("_")[1])
    for rank, report in enumerate(reports):
        assert check in report, f"rank {rank} never finished this check: {outcome.failure}"
        assert report[check] is None, f"on rank {rank}:\n{report[check]}"


@pytest.mark.parametrize("kind", models.MODELS)
@pytest.mark.parametrize(("source", "name"), [("cpu", "two"), ("npu", "npu")])
def test_one_process_resumes(folder, source, name, kind):
    launched(folder, name)
    model, optimizer = models.build(kind, seed=1)
    checkpoint.load(folder / source / kind, model, optimizer)
    models.train(model, optimizer, range(3, 5))
    models.assert_matches(model, optimizer, np.load(folder / f"{kind}.npz"))


def test_state_that_was_flattened_over_the_data_group_comes_back_whole(folder, tmp_path):
    launched(folder, "npu")
    state = manifest.read(folder / "split-3").tensors["optimizer"]
    assert any(piece.segments for stored in state.values() for piece in stored.pieces)
    succeeds("inspect", folder / "split-3")
    succeeds("reshard", folder / "split-3", tmp_path / "three", "--degree", 3)
    for source in (folder / "split-3", tmp_path / "three"):
        model, optimizer = models.build("llama", seed=1)
        checkpoint.load(source, model, optimizer)
        models.train(model, optimizer, range(3, 5))
        models.assert_matches(model, optimizer, np.load(folder / "llama.npz"))


def test_a_step_under_split_param_continues_the_moments(folder):
    """Not the weights: the emulator runs AdamW on a copy, which split_param never reads back."""
    launched(folder, "npu")
    unbroken, split = models.build("llama"), models.build("llama")
    models.train(*unbroken, range(4))
    checkpoint.load(folder / "split-4", *split)
    found = models.snapshot(*split)
    for name, expected in models.snapshot(*unbroken).items():
        if "/" in name:
            np.testing.assert_allclose(found[name], expected, 0, 5e-5 * np.abs(expected).max())


def test_the_comparison_notices_a_run_that_lost_its_optimizer(folder):
    launched(folder, "two")
    model, optimizer = models.build("llama", seed=1)
    checkpoint.load(folder / "cpu" / "llama", model)
    models.train(model, optimizer, range(3, 5))
    with pytest.raises(AssertionError, match="embed_tokens"):
        models.assert_matches(model, optimizer, np.load(folder / "llama.npz"))


def test_bfloat16_keeps_its_bits_from_two_to_four_to_one_and_converts_by_value(folder):
    launched(folder, "four")
    layer = vl.ColumnParallelLinear(4, 8, has_bias=False)
    checkpoint.load(folder / "bfloat16-4", layer)
    assert layer.weight.numpy()[0, :3].tolist() == [1.0, -2.5, float("inf")]
    layer.to(dtype="bfloat16")
    checkpoint.load(folder / "bfloat16-4", layer)
    assert layer.weight.dtype == paddle.bfloat16
    bits = np.resize([0x3F80, 0xC020, 0x7F80, 0x7FC1, 1], (4, 8))
    np.testing.assert_array_equal(layer.weight.numpy(), bits)


def test_a_rank_that_is_killed_while_it_writes_leaves_the_previous_checkpoint(folder):
    _, outcome = launched(folder, "three")
    assert outcome.status == 128 + signal.SIGKILL, outcome.failure
    model = models.MLP()
    checkpoint.load(folder / "killed", model)
    models.assert_same_bits(models.snapshot(model), models.snapshot(models.fill(models.MLP(), 5)))
