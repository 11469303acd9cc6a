"""The conventions of published folders, and the options of `load`."""

import json
import os
import warnings
import zipfile

import numpy as np
import paddle
import pytest
from checkpoint_files import refusal, succeeds
from paddle import nn
from safetensors.numpy import save_file

from vendor_layers import checkpoint
from vendor_layers.errors import CheckpointError, UsageError

SQUARE, WIDE = (np.arange(4 * n, dtype="float32").reshape(4, n) for n in (4, 6))


def publish(folder, tensors, origin="pt", file="model.safetensors", **config):
    arrays = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    save_file(arrays, folder / file, origin and {"format": origin})
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def linears(**shapes):
    return nn.LayerDict({name: nn.Linear(*s.shape, bias_attr=False) for name, s in shapes.items()})


def assert_holds(model, **weights):
    for name, values in weights.items():
        np.testing.assert_array_equal(model[name].weight.numpy(), values)


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.mark.parametrize(
    ("origin", "config", "is_upright"),
    [
        ("pt", {"model_type": "gpt2"}, True),
        (None, {"model_type": "openai-gpt", "transformers_version": "4.0"}, True),
        ("pt", {"model_type": "gpt_bigcode"}, False),
        (None, {"model_type": "llama", "paddleformers_version": "1.2.0"}, False),
        (None, {"model_type": "llama", "paddlenlp_version": None}, True),
        ("np", {"model_type": "llama", "paddleformers_version": "1.2.0"}, True),
    ],
)
def test_each_architectures_orientation(tmp_path, origin, config, is_upright):
    stored = {"c_proj.weight": SQUARE if is_upright else SQUARE.T}
    checkpoint.load(publish(tmp_path, stored, origin, **config), model := linears(c_proj=SQUARE))
    assert_holds(model, c_proj=SQUARE)


def test_gpt2s_names_without_a_configuration_follow_their_neighbours_or_are_refused(tmp_path):
    publish(tmp_path, {"c_proj.weight": SQUARE, "c_fc.weight": WIDE, "score.weight": SQUARE.T})
    checkpoint.load(tmp_path, model := linears(c_proj=SQUARE, c_fc=WIDE, score=SQUARE))
    assert_holds(model, c_proj=SQUARE, c_fc=WIDE, score=SQUARE)
    with pytest.raises(CheckpointError, match="it is square"):
        checkpoint.load(tmp_path, linears(c_proj=SQUARE))


def test_a_state_dict():
    model = linears(a=SQUARE, b=WIDE)
    checkpoint.load(
        {"a.weight": paddle.to_tensor(SQUARE), "b.weight": paddle.to_tensor(WIDE)}, model
    )
    assert_holds(model, a=SQUARE, b=WIDE)
    arrays = {"a.weight": 2 * SQUARE.T, "b.weight": 2 * WIDE.T.astype("float64")}
    with pytest.raises(CheckpointError, match=r"whether a\.weight is \[in, out\]"):
        checkpoint.load(arrays, model)
    for transpose in (True, "*.weight", ["a.weight"], {"a.*": True}):
        checkpoint.load(arrays, model := linears(a=SQUARE, b=WIDE), transpose=transpose)
        assert_holds(model, a=2 * SQUARE, b=2 * WIDE)
    with pytest.raises(UsageError, match="'c', which matches no tensor"):
        checkpoint.load(arrays, model, transpose=["a.weight", "c"])
    with pytest.raises(CheckpointError, match=r"pass transpose={'b\.weight': True}"):
        checkpoint.load(arrays, model, transpose=False)


@pytest.mark.parametrize(
    "rename",
    [{"net.dense.weight": "a.weight"}, {r"^net\.": "", "dense": "a"}, lambda name: "a.weight"],
)
def test_rename(tmp_path, rename):
    publish(tmp_path, {"net.dense.weight": WIDE.T})
    checkpoint.load(tmp_path, model := linears(a=WIDE), rename=rename)
    assert_holds(model, a=WIDE)
    with pytest.raises(UsageError, match="Its keys are stored names"):
        checkpoint.load(tmp_path, model, rename={"a.weight": "net.dense.weight"})


def test_without_strict_a_missing_tensor_keeps_its_value(tmp_path):
    model = linears(a=WIDE, b=WIDE)
    before = model["b"].weight.numpy()
    with pytest.raises(CheckpointError, match=r"no tensor for b\.weight"):
        checkpoint.load(publish(tmp_path, {"a.weight": WIDE.T}), model)
    with pytest.warns(UserWarning, match=r"no tensor for b\.weight, which keep"):
        checkpoint.load(tmp_path, model, strict=False)
    assert_holds(model, a=WIDE, b=before)
    with pytest.raises(CheckpointError, match=r"no tensor for c\.weight"):
        checkpoint.load(tmp_path, linears(c=WIDE), strict=False)


def test_the_base_models_prefix_and_old_names(tmp_path):
    ones = np.ones(4, "float32")
    stored = {"a.weight": WIDE.T, "LayerNorm.gamma": 2 * ones, "LayerNorm.beta": ones}
    for theirs, is_ours_prefixed in (("bert.", False), ("", True)):
        bare = linears(a=WIDE)
        bare["LayerNorm"] = nn.LayerNorm(4)
        publish(tmp_path, {theirs + name: array for name, array in stored.items()})
        checkpoint.load(tmp_path, nn.LayerDict({"bert": bare}) if is_ours_prefixed else bare)
        assert_holds(bare, a=WIDE, LayerNorm=2 * ones)
    publish(tmp_path, {"encoder.a.weight": WIDE.T, "decoder.a.weight": WIDE.T})
    with pytest.raises(CheckpointError, match=r"no tensor for a\.weight"):
        checkpoint.load(tmp_path, linears(a=WIDE))


@pytest.mark.parametrize("kept", ["wte.weight", "lm_head.weight"])
def test_one_copy_of_what_the_configuration_ties_fills_both(tmp_path, kept):
    model = linears(lm_head=SQUARE)
    model["wte"] = nn.Embedding(4, 4)
    checkpoint.load(publish(tmp_path, {kept: SQUARE}, model_type="gpt2"), model)
    assert_holds(model, wte=SQUARE, lm_head=SQUARE.T)
    with pytest.raises(CheckpointError, match="has no tensor for"):
        checkpoint.load(publish(tmp_path, {kept: SQUARE}, tie_word_embeddings=False), model)


def test_a_dtype_that_paddle_lacks_matters_only_if_it_is_needed(tmp_path):
    publish(tmp_path, {"a.weight": WIDE.T, "b.weight": WIDE.T.astype("uint32")})
    with pytest.warns(UserWarning, match=r"no place .* b\.weight"):
        checkpoint.load(tmp_path, model := linears(a=WIDE), strict=False)
    assert_holds(model, a=WIDE)
    assert "U32" in succeeds("inspect", tmp_path)
    with pytest.raises(CheckpointError, match=r"b\.weight is stored as U32"):
        checkpoint.load(tmp_path, linears(b=WIDE))


def test_a_tensor_is_left_out_only_if_the_model_computes_the_same_without_it(tmp_path):
    def load(stored, **config):
        (model := linears(a=WIDE))["wte"] = nn.Embedding(4, 4)
        base = {"base.a.weight": WIDE.T, "base.wte.weight": SQUARE}
        checkpoint.load(publish(tmp_path, base | stored, model_type="any", **config), model)
        assert_holds(model, a=WIDE, wte=SQUARE)

    load({"lm_head.weight": SQUARE, "base.rotary.inv_freq": WIDE})
    with pytest.warns(UserWarning, match="no place .* classifier.weight"):
        load({"classifier.weight": WIDE})
    for name in ("base.a.bias", "base.q_norm.weight", "base.a.weight_scale", "lm_head.weight"):
        with pytest.raises(CheckpointError, match=f"no place for {name}"):
            load({name: 2 * SQUARE})
    (tmp_path / "adapter_config.json").touch()
    with pytest.raises(CheckpointError, match="also holds an adapter"):
        load({})


@pytest.mark.parametrize(
    ("source", "target", "fits", "overflows"),
    [
        ("float32", "float16", 65504, 65520),
        ("bfloat16", "float16", 65280, 65536),
        ("float32", "bfloat16", 2.0**127, 3.4e38),
        ("float64", "float32", 2.0**127, 1e39),
    ],
)
def test_no_finite_value_becomes_infinite(source, target, fits, overflows):
    def load(value):
        stored = paddle.to_tensor(np.array([[-value, np.inf]])).astype(source)
        checkpoint.load({"a.weight": stored}, model)

    model = linears(a=np.empty((1, 2))).to(dtype=target)
    load(fits)
    with pytest.raises(CheckpointError, match=f"a.weight holds .* overflows {target}"):
        load(overflows)
    assert model["a"].weight.astype("float64").tolist() == [[-fits, np.inf]]


def make_newest(path):
    os.utime(path, (2**32, 2**32))


def test_two_sets_of_safetensors_are_refused_whatever_their_times(tmp_path):
    publish(tmp_path, {"a.weight": 0 * WIDE.T}, file="shard.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a.weight": "shard.safetensors"}}))
    publish(tmp_path, {"a.weight": WIDE.T})
    model = linears(a=WIDE)
    for _ in range(2):
        with pytest.raises(
            CheckpointError, match=r"two sets of weights, that of model\.safetensors"
        ):
            checkpoint.load(tmp_path, model)
        make_newest(index)
    assert "two sets of weights" in succeeds("inspect", tmp_path)
    checkpoint.load(index, model)
    assert_holds(model, a=0 * WIDE)
    checkpoint.load(publish(tmp_path, {"a.weight": WIDE.T}, file="shard.safetensors"), model)
    assert_holds(model, a=WIDE)
    (tmp_path / "shard.safetensors").unlink()  # transformers leaves such an index
    checkpoint.load(publish(tmp_path, {"a.weight": 3 * WIDE.T}), model)
    assert_holds(model, a=3 * WIDE)
    named = {"file": "b.safetensors", "transformers_weights": "b.safetensors"}
    checkpoint.load(publish(tmp_path, {"a.weight": 2 * WIDE.T}, **named), model)
    assert_holds(model, a=2 * WIDE)
    make_newest(tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"two sets of weights, that of b\.safetensors"):
        checkpoint.load(tmp_path, model)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model_state.pdparams"])
def test_a_newer_pickle_beside_them_must_hold_the_same_weights(tmp_path, name):
    def pickle(values):
        if name.endswith(".bin"):
            with zipfile.ZipFile(tmp_path / name, "w") as archive:
                archive.writestr("archive/data/0", values.T.astype("float16").tobytes())
        else:  # as PaddleNLP converts it
            paddle.save({"llama.a.weight": paddle.to_tensor(values)}, str(tmp_path / name))
        make_newest(tmp_path / name)

    pickle(WIDE)
    if name.endswith(".bin"):
        assert "save_pretrained" in refusal("inspect", tmp_path)
    publish(tmp_path, {"a.weight": WIDE.T.astype("float16")})
    checkpoint.load(tmp_path, model := linears(a=WIDE))
    pickle(np.where(WIDE == 17, 18, WIDE))
    with pytest.raises(CheckpointError, match=f"two sets of weights.*{name}"):
        checkpoint.load(tmp_path, model)
    os.utime(tmp_path / name, (0, 0))
    checkpoint.load(tmp_path, model)
    assert_holds(model, a=WIDE)


def test_a_save_sets_older_weights_aside_and_later_ones_are_refused(tmp_path):
    (source := tmp_path / "a").mkdir()
    download = (
        publish(source, {"a.weight": WIDE.T}, model_type="llama") / "model.safetensors"
    ).read_bytes()
    (source / "pytorch_model.bin").touch()
    with pytest.warns(UserWarning, match="older weights, in model.safetensors"):
        checkpoint.save(source, model := linears(a=WIDE))
    assert not [*source.glob("*.safetensors"), *source.glob("*.bin")]
    succeeds("reshard", source, tmp_path / "b", "--degree", 2)
    left = {path.name for path in (tmp_path / "b").iterdir() if "rank" not in path.name}
    assert left == {"config.json", "manifest.json"}
    publish(source, {"a.weight": 2 * WIDE.T})
    make_newest(source / "manifest.json")  # as a copy of the folder may
    with pytest.raises(CheckpointError, match=r"two sets of weights, that of manifest\.json"):
        checkpoint.load(source, model)
    assert "two sets" in refusal("reshard", source, tmp_path / "c", "--degree", 2)
    with pytest.warns(UserWarning, match="older weights"):
        checkpoint.save(source, model)
    assert (source / "model.safetensors.superseded").read_bytes() == download
