"""`vendor-layers inspect` and `reshard` on our format."""

import errno
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from checkpoint_files import command, refusal, succeeds, tree, write_whole
from safetensors.numpy import load_file

from vendor_layers.core.layout import Layout

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def source(tmp_path):
    succeeds("reshard", VERSION_1, tmp_path / "source", "--degree", 3)
    (tmp_path / "source" / "tokenizer.json").write_text("{}")
    return tmp_path / "source"


def test_inspect_reports_degrees_layouts_sizes_and_integrity():
    report = json.loads(succeeds("inspect", VERSION_1, "--json"))
    assert report["degrees"] == {"data": 1, "pipeline": 1, "tensor": 2}
    assert report["integrity"] == {"ok": True, "checksums": True, "problems": []}
    assert report["aliases"] == {"head.weight": "embed.weight"}
    assert report["bytes"] == 4 * (3 * 10 + 3 * 12 + 4)
    (fused,) = (tensor for tensor in report["tensors"] if tensor["name"] == "fused.weight")
    assert (fused["layout"]["parts"], fused["degree"], fused["bytes"]) == ([3, 3], 2, 48)
    assert "axis 1 over 2, parts 3+3" in succeeds("inspect", VERSION_1)


def test_damage_is_reported_and_never_resharded(source, tmp_path):
    file = source / "optimizer-rank00001.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    assert f"{file} has been altered" in refusal("reshard", source, tmp_path / "out", "--degree", 2)
    assert list(tmp_path.iterdir()) == [source]
    (source / "model-rank00002.safetensors").unlink()
    status, out, err = command("inspect", source, "--json")
    assert (status, len(json.loads(out)["integrity"]["problems"])) == (2, 2)
    assert "model-rank00002.safetensors is missing" in err


def test_degree_one_is_plain_safetensors_and_the_source_is_unchanged(source, tmp_path):
    before = tree(source)
    _, _, bar = command("reshard", source, tmp_path / "new" / "out", "--degree", 1)
    assert "%|" in bar
    assert tree(source) == before
    files = {"manifest.json", "model.safetensors", "optimizer.safetensors", "tokenizer.json"}
    assert set(tree(tmp_path / "new" / "out")) == files
    weights, state = (
        load_file(tmp_path / f"new/out/{n}.safetensors") for n in ("model", "optimizer")
    )
    np.testing.assert_array_equal(weights["fused.weight"], np.arange(12).reshape(2, 6))
    np.testing.assert_array_equal(state["embed.weight/moment2"], 200 + np.arange(10).reshape(5, 2))


def test_a_dry_run_lists_what_a_real_one_writes(source, tmp_path):
    arguments = ("reshard", source, tmp_path / "out", "--degree", 2)
    listed = {line.split()[1] for line in succeeds(*arguments, "--dry-run").splitlines()[:-1]}
    assert list(tmp_path.iterdir()) == [source]
    succeeds(*arguments)
    assert set(tree(tmp_path / "out")) == listed | {"manifest.json"}


def test_the_destination_is_replaced_only_when_asked_and_only_when_the_new_one_is_whole(
    source, tmp_path
):
    arguments = ("reshard", VERSION_1, source, "--degree", 1, "--quiet")
    before = tree(tmp_path)
    assert "--force" in refusal(*arguments)
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert "No space left" in refusal(*arguments, "--force")
    assert tree(tmp_path) == before
    succeeds(*arguments, "--force")
    assert json.loads(succeeds("inspect", source, "--json"))["degrees"]["tensor"] == 1
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("destination", "degree", "message"),
    [
        ("source", 1, "overlaps the source"),
        ("source/inner", 1, "overlaps the source"),
        (".", 1, "overlaps the source"),
        ("link", 1, "overlaps the source"),
        ("site", 1, "not even --force"),
        ("site/manifest.json", 1, "is a file"),
        ("out", 0, "--degree must be"),
    ],
)
def test_mistakes_are_one_message_and_lose_nothing(source, tmp_path, destination, degree, message):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "manifest.json").write_text('{"name": "a web app"}')
    before = tree(tmp_path)
    assert message in refusal(
        "reshard", source, tmp_path / destination, "--degree", degree, "--force"
    )
    assert tree(tmp_path) == before


def test_a_tilde_that_names_no_user_is_part_of_the_path():
    assert "~no-such-user/run does not exist" in refusal("inspect", "~no-such-user/run")


def test_memory_is_that_of_one_tensor_however_many_there_are(tmp_path):
    array = np.zeros((1024, 1024), "float32")
    tensors = {f"t{index}": (Layout(array.shape, index % 2), array) for index in range(10)}
    source = write_whole(tmp_path / "a", tensors)
    succeeds("reshard", source, tmp_path / "b", "--degree", 2)
    tracemalloc.start()
    try:
        succeeds("reshard", tmp_path / "b", tmp_path / "c", "--degree", 3)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * array.nbytes


def test_neither_command_imports_paddle(tmp_path):
    trainer = tmp_path / "trainer"
    trainer.mkdir()
    script = f"""
import pickle, sys, numpy
from vendor_layers import checkpoint, cli
with open("trainer/model_state.pdparams", "wb") as file:
    pickle.dump({{"w": numpy.ones(4)}}, file)
with open("layout.json", "w") as file:
    file.write('{{"w": {{"axis": 0}}}}')
for out, source in enumerate([[{str(VERSION_1)!r}], ["--layout", "layout.json", "trainer"]]):
    assert cli.main(["inspect", *source]) == 0
    assert cli.main(["reshard", *source, str(out), "--degree", "2"]) == 0
assert "paddle" not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
