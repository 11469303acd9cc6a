"""Folders of whole tensors with Hugging Face's names and PyTorch's orientation."""

import dataclasses
import json

import checkpoint_models as models
import numpy as np
import pytest
from checkpoint_files import expected_shard, refusal, succeeds
from safetensors.numpy import save_file

import vendor_layers as vl
from vendor_layers import checkpoint, mpu
from vendor_layers.errors import CheckpointError

CONFIG = dataclasses.replace(models.CONFIG, tie_word_embeddings=False)
LAYER = "model.layers.0"
SHAPES = {
    "model.embed_tokens": (35, 16),
    f"{LAYER}.input_layernorm": (16,),
    f"{LAYER}.post_attention_layernorm": (16,),
    f"{LAYER}.self_attn.q_proj": (16, 16),
    f"{LAYER}.self_attn.k_proj": (8, 16),
    f"{LAYER}.self_attn.v_proj": (8, 16),
    f"{LAYER}.self_attn.o_proj": (16, 16),
    f"{LAYER}.mlp.gate_proj": (23, 16),
    f"{LAYER}.mlp.up_proj": (23, 16),
    f"{LAYER}.mlp.down_proj": (16, 23),
    "model.norm": (16,),
    "lm_head": (35, 16),
}
RANDOM = np.random.default_rng(0)
TENSORS = {f"{name}.weight": RANDOM.normal(size=s).astype("float16") for name, s in SHAPES.items()}


@pytest.fixture
def folder(tmp_path):
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(TENSORS)}
    for file in set(places.values()):
        held = {name: TENSORS[name] for name in places if places[name] == file}
        save_file(held, tmp_path / file, {"format": "pt"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return tmp_path


def whole(name):
    for fused, parts in (("qkv", ("q", "k", "v")), ("gate_up", ("gate", "up"))):
        if f".{fused}_proj" in name:
            return np.concatenate([TENSORS[name.replace(fused, part)] for part in parts]).T
    return TENSORS[name] if "embed" in name else TENSORS[name].T


@pytest.mark.parametrize(("degree", "rank"), [(1, 0), (2, 1), (3, 1), (3, 2), (4, 3)])
def test_each_rank_gets_its_slice_fused_transposed_and_converted(folder, degree, rank):
    mpu.set_tensor_model_parallel_world_size(degree)
    mpu.set_tensor_model_parallel_rank(rank)
    try:
        model = vl.models.CausalLM(CONFIG)
        checkpoint.load(folder, model)
    finally:
        mpu.set_tensor_model_parallel_world_size(None)
        mpu.set_tensor_model_parallel_rank(None)
    for name, parameter in model.named_parameters():
        expected = expected_shard(whole(name), models.shard(parameter).layout, degree, rank)
        np.testing.assert_array_equal(parameter.numpy(), expected.astype("float32"), strict=True)


def test_faults_name_the_file(folder):
    model, file = vl.models.CausalLM(CONFIG), folder / "model-1.safetensors"
    file.write_bytes(file.read_bytes()[:-2])
    with pytest.raises(CheckpointError, match=r"model-1\.safetensors is truncated"):
        checkpoint.load(folder, model)
    file.unlink()
    with pytest.raises(CheckpointError, match=r"model-1\.safetensors is missing"):
        checkpoint.load(folder, model)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    with pytest.raises(CheckpointError, match="outside its folder"):
        checkpoint.load(folder, model)


def test_a_fused_layer_that_declares_no_parts_is_refused(folder):
    model = vl.models.CausalLM(CONFIG)
    model.model.layers[0].self_attn.qkv_proj = vl.ColumnParallelLinear(16, 32, has_bias=False)
    with pytest.raises(CheckpointError, match="does not declare 3 fused parts"):
        checkpoint.load(folder, model)


def test_the_orientation_of_a_square_weight_is_never_guessed(tmp_path):
    weight, layer = np.arange(4, dtype="float32").reshape(2, 2), vl.Linear(2, 2, bias_attr=False)
    for origin, expected in (("np", weight), ("pt", weight.T)):
        save_file({"weight": weight}, tmp_path / "model.safetensors", {"format": origin})
        checkpoint.load(tmp_path, layer)
        np.testing.assert_array_equal(layer.weight.numpy(), expected)
    save_file({"weight": weight}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"whether weight is \[in, out\]"):
        checkpoint.load(tmp_path, layer)


def test_the_commands_know_the_format(folder, tmp_path_factory):
    assert len(json.loads(succeeds("inspect", folder, "--json"))["tensors"]) == len(TENSORS)
    target = tmp_path_factory.mktemp("out")
    assert "needs no resharding" in refusal("reshard", folder, target, "--degree", 2)
