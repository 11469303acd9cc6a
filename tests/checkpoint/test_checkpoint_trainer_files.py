"""Files in Trainer's format, written and read back by `paddle.save` and `paddle.load`."""

import json
import os
import pickle

import numpy as np
import paddle
import pytest
from checkpoint_files import refusal, succeeds
from safetensors.numpy import load_file

from vendor_layers.checkpoint.formats import pickles
from vendor_layers.errors import CheckpointError

CONFIG = {
    "model_type": "llama",
    "vocab_size": 6,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def columns(whole, degree):
    return np.split(whole, degree, -1)


def rows(whole, degree):
    return np.split(whole, degree)


def copies(whole, degree):
    return [whole] * degree


def halves(whole, degree):
    pairs = zip(*(columns(half, degree) for half in columns(whole, 2)), strict=True)
    return [np.concatenate(pair, -1) for pair in pairs]


def up_to_two(split):
    return lambda whole, degree: (split if degree <= 2 else copies)(whole, degree)


LLAMA = {
    "llama.embed_tokens.weight": ((6, 8), up_to_two(rows)),
    "llama.layers.0.self_attn.q_proj.weight": ((8, 8), columns),
    "llama.layers.0.self_attn.k_proj.weight": ((8, 4), up_to_two(columns)),
    "llama.layers.0.self_attn.o_proj.weight": ((8, 8), rows),
    "llama.layers.0.mlp.gate_up_fused_proj.weight": ((8, 24), halves),
    "llama.norm.weight": ((8,), copies),
    "lm_head.weight": ((8, 6), up_to_two(columns)),
}
OTHER = {
    "net.fc1.weight": ((4, 8), halves),
    "net.fc2.weight": ((8, 4), rows),
    "scale": ((1,), copies),
}
LAYOUT = '{"*.fc1.*": {"axis": -1, "parts": 2}, "*.fc2.weight": {"axis": 0}, "*": "replicated"}'


def tensor(array, name, dtype="float32"):
    made = paddle.to_tensor(array, dtype)
    made.name = name
    return made


def write(folder, degree, model=LLAMA, config=CONFIG, masters=False, names=None):
    folder.mkdir()
    for rank in range(degree):
        weights, state = {}, {"LR_Scheduler": {"last_epoch": 3, "last_lr": np.float64(0.1)}}
        for index, (name, (shape, split)) in enumerate(model.items()):
            made = names[index] if names else f"linear_{index}.w_0"
            shard = split(np.arange(np.prod(shape), dtype="float32").reshape(shape), degree)[rank]
            weights[name] = tensor(shard, made, "bfloat16" if masters else "float32")
            if masters:
                master = tensor(shard + 0.5, f"{made}_fp32_master_0")
                state.setdefault("master_weights", {})[made] = master
                made = master.name
            for slot, value in (("moment1", shard + 1000), ("beta1_pow_acc", [0.5])):
                state[f"{made}_{slot}_0"] = tensor(value, f"{made}_{slot}_0")
        suffix = f".tp{rank:02d}" if degree > 1 else ""
        paddle.save(weights, str(folder / f"model_state{suffix}.pdparams"))
        paddle.save(state, str(folder / f"optimizer{suffix}.pdopt"))
    (folder / "config.json").write_text(json.dumps(config | {"tensor_parallel_degree": degree}))
    return folder


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, paddle.Tensor):
        name = None if value.name.startswith("generated") else value.name
        return name, value.dtype, value.shape, value.numpy().tobytes()
    return value


def read(folder):
    files = folder.glob("*.pd*")
    found = {f.name: comparable(paddle.load(str(f), keep_name_table=True)) for f in files}
    return found | json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("masters", [False, True])
def test_each_degree_is_what_trainer_would_have_written(tmp_path, masters):
    source = write(tmp_path / "start", 2, masters=masters)
    for degree in (4, 1, 2):
        succeeds("reshard", source, source := tmp_path / f"found{degree}", "--degree", degree)
        assert read(source) == read(write(tmp_path / f"expected{degree}", degree, masters=masters))


def test_degree_one_also_gives_plain_safetensors(tmp_path):
    succeeds("reshard", write(tmp_path / "a", 2), tmp_path / "b", "--degree", 1)
    found = load_file(tmp_path / "b" / "model.safetensors")
    for name, (shape, _) in LLAMA.items():
        np.testing.assert_array_equal(found[name], np.arange(np.prod(shape)).reshape(shape))
    report = json.loads(succeeds("inspect", tmp_path / "a", "--json"))
    assert "lm_head.weight/moment1" in [tensor["name"] for tensor in report["tensors"]]


def test_sequence_parallel_layers_get_the_generated_names_of_the_new_degree(tmp_path):
    column, row = "column_sequence_parallel_linear", "row_sequence_parallel_linear"
    layers = {
        2: [f"{column}_0", f"{column}_1", f"{row}_0", f"{column}_2"],
        4: [f"{column}_0", "linear_0", f"{row}_0", f"{column}_1"],
        1: ["linear_0", "linear_1", "linear_2", "linear_3"],
    }
    for degree, names in layers.items():
        names = [f"{name}.w_0" for name in ("embedding_0", *names, "norm_0", "head_0")]
        expected = write(tmp_path / f"expected{degree}", degree, masters=True, names=names)
        succeeds("reshard", tmp_path / "expected2", tmp_path / str(degree), "--degree", degree)
        assert read(tmp_path / str(degree)) == read(expected)


@pytest.mark.parametrize(
    "text",
    [
        LAYOUT.encode(),
        LAYOUT.replace(", ", ",\r\n").encode("utf-8-sig"),
        LAYOUT.encode("utf-16"),
        LAYOUT.replace('"parts": 2', '" Parts": ["4", 4.0]').replace("repl", " Repl").encode(),
    ],
)
def test_other_models_need_a_layout_file(tmp_path, text):
    source = write(tmp_path / "a", 2, OTHER, {})
    arguments = ("reshard", source, tmp_path / "b", "--degree", 4)
    assert "layout of net.fc1.weight, net.fc2.weight, scale is unknown" in refusal(*arguments)
    (tmp_path / "layout.json").write_bytes(text)
    succeeds(*arguments, "--layout", tmp_path / "layout.json")
    assert read(tmp_path / "b") == read(write(tmp_path / "c", 4, OTHER, {}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a layout file"),
        ("[]", "must be an object"),
        ('{"*": "replicated",}', "trailing commas"),
        ('{"*": "column"}', 'must be "replicated"'),
        ('{"*": {"axes": 1}}', "has the key 'axes'"),
        ('{"*": {"axis": true}}', "axis of '*' must be a whole number"),
        ('{"*": {"axis": 0}, "*": {"axis": 1}}', "appears twice"),
        ('{"*": {"axis": 0, "kv_heads": 2}}', "whole sizes"),
        ('{"*": {"axis": 2}}', "has no axis 2"),
        ('{"*": {"axis": 1, "parts": [8, 8]}}', "its layout gives float32 [4, 8]"),
        ('{"*": "replicated"}', "net.fc1.weight should be replicated"),
        ('{"net.*": {"axis": 0}}', "layout of scale is unknown"),
    ],
)
def test_a_wrong_layout_file_is_refused(tmp_path, text, message):
    (tmp_path / "layout.json").write_text(text)
    source = write(tmp_path / "a", 2, OTHER, {})
    assert message in refusal("inspect", source, "--layout", tmp_path / "layout.json")


def test_what_cannot_be_resharded_is_refused(tmp_path):
    source = write(tmp_path / "a", 2)
    arguments = ("reshard", source, tmp_path / "b", "--degree")
    assert "Choose one of 1, 2, 4" in refusal(*arguments, 3)
    file = source / "optimizer.tp01.pdopt"
    state = paddle.load(str(file))
    paddle.save(state | {"LR_Scheduler": {"last_epoch": 4}}, str(file))
    assert "disagree about LR_Scheduler" in refusal(*arguments, 1)
    file.write_bytes(file.read_bytes()[:-40])
    assert f"{file} is truncated" in refusal(*arguments, 1)
    file.unlink()
    (source / "model_state.tp01.pdparams").unlink()
    assert "model_state.tp01.pdparams is missing" in refusal(*arguments, 1)
    (source / "optimizer.tp00_shard01.pdopt").touch()
    assert "more than the tensor degree" in refusal(*arguments, 1)
    unknown = write(tmp_path / "c", 2, LLAMA | {"score.weight": ((8, 2), copies)})
    assert "layout of score.weight is unknown" in refusal("inspect", unknown)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_the_unpickler_reads_what_pickle_writes(tmp_path, protocol):
    large = np.arange(40_000, dtype="float32").reshape(200, 200)
    state = {"large": large, "fortran": large.T, "small": large[:1], "plain": {"a": (1, [None])}}
    (tmp_path / "f").write_bytes(pickle.dumps(state, protocol))
    np.testing.assert_equal(pickles.load(tmp_path / "f"), state)


def test_the_unpickler_admits_only_arrays_and_plain_data(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for value in (MakesAFolder(), np.array([MakesAFolder()]), np.array([None]), np.ones):
        (tmp_path / "f").write_bytes(pickle.dumps({"w": value}))
        with pytest.raises(CheckpointError, match="Only arrays and plain data"):
            pickles.load(tmp_path / "f")
    assert not (tmp_path / "ran").exists()
