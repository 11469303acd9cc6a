"""No file makes us spend unbounded time or memory, and work grows as the tensors do."""

import cProfile
import json
import pickle
import struct

import numpy as np
import paddle
import pytest
from checkpoint_files import edit_manifest, refusal, write_whole

from vendor_layers import checkpoint
from vendor_layers.checkpoint.formats import limits
from vendor_layers.core.layout import Layout


def doubled(container):
    value = container([0])
    for _ in range(40):
        value = container([value, value])
    return value


def trainer_folder(folder, data, config="{}"):
    for rank in range(2):
        (folder / f"model_state.tp0{rank}.pdparams").write_bytes(data)
    (folder / "config.json").write_text(config)
    return folder


def hollow(path, size):
    with path.open("wb") as file:
        file.truncate(size)


@pytest.fixture
def ours(tmp_path):
    return write_whole(tmp_path / "ours", {"w": (Layout((4,), 0), np.ones(4, "float32"))})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickle.dumps({"a": doubled(list)}, 4), "number of values"),
        (pickle.dumps({"a": doubled(tuple)}, 4), "number of values"),
        (b"\x80\x04}\x8c\x01a" + b"]" * 5000 + b"a" * 4999 + b"s.", "nesting"),
        (b"\x80\x04})" + b"2\x86" * 60 + b"Ns.", "a tuple as a key"),
        (b"\x80\x04\x96" + struct.pack("<Q", 2**45), "model_state.tp00"),
    ],
    ids=["shared lists", "shared tuples", "deep lists", "a key to hash", "a false length"],
)
def test_pickles(tmp_path, data, cause):
    assert cause in refusal("inspect", trainer_folder(tmp_path, data))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (json.dumps({"tensor_parallel_degree": 10**9}), "tensor degree"),
        ("[" * 10**5, "nesting"),
        ('{"a":' * 101 + "0" + "}" * 101, "nesting"),
        ("[" + "[]," * (limits.JSON_VALUES // 2) + "0]", "number of values"),
    ],
    ids=["degree", "unclosed", "closed", "many"],
)
def test_configs(tmp_path, config, cause):
    assert cause in refusal("inspect", trainer_folder(tmp_path, pickle.dumps({}), config))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"degree": 10**9}, "degree"),
        ({"layout": {"shape": [1] * 99}}, "number of axes"),
        ({"layout": {"shape": [2000], "axis": 0, "parts": [1] * 2000}}, "fused parts"),
        ({"layout": {"shape": [10**12], "axis": 0}}, "does not fit"),
    ],
)
def test_manifests(ours, change, cause):
    edit_manifest(ours, lambda data: data["tensors"]["model"]["w"].update(change))
    assert cause in refusal("inspect", ours)


def test_large_files_are_not_read(ours, tmp_path):
    hollow(ours / "manifest.json", limits.MANIFEST_BYTES + 1)
    assert f"limit of {limits.MANIFEST_BYTES:,}" in refusal("inspect", ours)
    hollow(layout := tmp_path / "layout.json", 2**40)
    folder = trainer_folder(tmp_path, pickle.dumps({}))
    assert f"limit of {limits.LAYOUT_FILE_BYTES:,}" in refusal(
        "inspect", folder, "--layout", layout
    )


def calls_to_save_and_load(folder, count):
    model = paddle.nn.ParameterList([paddle.create_parameter([2], "float32") for _ in range(count)])
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    paddle.add_n(list(model)).sum().backward()
    optimizer.step()
    optimizer.set_state_dict(optimizer.state_dict())
    with cProfile.Profile() as profile:
        checkpoint.save(folder, model, optimizer)
        checkpoint.load(folder, model, optimizer)
    return sum(entry.callcount for entry in profile.getstats())


def test_work_is_linear_in_the_number_of_tensors(tmp_path):
    _, few, more, most = (calls_to_save_and_load(tmp_path / str(n), n) for n in (1, 10, 110, 210))
    assert most - more < 1.02 * (more - few)
