"""The conventions of published folders, and the options of `load`."""

import json
import os
import warnings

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
        checkpoint.load(tmp_path, model := linears(a=WIDE))
    assert_holds(model, a=WIDE)
    assert "U32" in succeeds("inspect", tmp_path)
    with pytest.raises(CheckpointError, match=r"b\.weight is stored as U32"):
        checkpoint.load(tmp_path, linears(b=WIDE))


def test_of_several_sets_of_weights_it_reads_the_one_that_transformers_does(tmp_path):
    publish(tmp_path, {"a.weight": 0 * WIDE.T}, file="old.safetensors")
    index = {"weight_map": {"a.weight": "old.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    publish(tmp_path, {"a.weight": WIDE.T})
    with pytest.warns(UserWarning, match="That of model.safetensors was read"):
        checkpoint.load(tmp_path, model := linears(a=WIDE))
    assert_holds(model, a=WIDE)
    assert "several sets of weights" in succeeds("inspect", tmp_path)
    publish(
        tmp_path,
        {"a.weight": 2 * WIDE.T},
        "pt",
        "b.safetensors",
        transformers_weights="b.safetensors",
    )
    with pytest.warns(UserWarning, match="That of b.safetensors was read"):
        checkpoint.load(tmp_path, model)
    assert_holds(model, a=2 * WIDE)


def test_a_pickle_beside_them_is_mentioned_only_if_it_is_newer(tmp_path):
    (pickled := tmp_path / "pytorch_model.bin").touch()
    assert "save_pretrained" in refusal("inspect", tmp_path)
    checkpoint.load(publish(tmp_path, {"a.weight": WIDE.T}), linears(a=WIDE))
    os.utime(pickled, (2**32, 2**32))
    with pytest.warns(UserWarning, match="pytorch_model.bin may be newer"):
        checkpoint.load(tmp_path, linears(a=WIDE))


def test_older_weights_are_neither_kept_in_silence_nor_copied_by_reshard(tmp_path):
    (source := tmp_path / "a").mkdir()
    publish(source, {"a.weight": WIDE.T}, model_type="llama")
    (source / "pytorch_model.bin").touch()
    with pytest.warns(UserWarning, match="older weights that transformers would load"):
        checkpoint.save(source, linears(a=WIDE))
    succeeds("reshard", source, tmp_path / "b", "--degree", 2)
    left = {path.name for path in (tmp_path / "b").iterdir() if "rank" not in path.name}
    assert left == {"config.json", "manifest.json"}
