"""`checkpoint.export` and its command, on a folder that NumPy wrote."""

import dataclasses
import json
from unittest import mock

import numpy as np
import paddle
import pytest
import tiny_llama
from adapted_models import adapted
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import close, draw, from_all, rank

import vendor_layers as vl
from vendor_layers import checkpoint
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.offline import exporting
from vendor_layers.cli import main
from vendor_layers.errors import CheckpointError, VendorLayersError

SIZES = {"vocab_size": 35, "hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
SHAPES = {"model.embed_tokens": (35, 16), "model.norm": (16,)} | {
    f"model.layers.0.{name}": shape
    for names, shape in {
        "input_layernorm post_attention_layernorm": (16,),
        "self_attn.q_proj self_attn.o_proj": (16, 16),
        "self_attn.k_proj self_attn.v_proj": (8, 16),
        "mlp.gate_proj mlp.up_proj": (23, 16),
        "mlp.down_proj": (16, 23),
    }.items()
    for name in names.split()
}
INDEX = "model.safetensors.index.json"


def tensors(seed):
    pairs = enumerate(SHAPES.items(), 100 * seed)
    return {f"{name}.weight": draw(*s, seed=n).astype("float32") / 4 for n, (name, s) in pairs}


def publish(folder, arrays, **config):
    """In two shards, with other files and stale weights beside them."""
    if rank() == 0:
        (folder / "onnx").mkdir(parents=True)
        for name in ("tokenizer.json", "pytorch_model.bin", "onnx/model.onnx", ".gitattributes"):
            (folder / name).write_text(name)
        places = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(arrays)}
        for file in set(places.values()):
            held = {name: arrays[name] for name in arrays if places[name] == file}
            save_file(held, folder / file, {"format": "pt"})
        (folder / INDEX).write_text(json.dumps({"weight_map": places}))
        config = {"model_type": "llama", "dtype": "float16"} | SIZES | config
        (folder / "config.json").write_text(json.dumps(config))
    from_all(None)
    return folder


def exported(folder):
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in places.items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def logits(model):
    return tiny_llama.next_logits(model, [1, 5, 34, 2])


@pytest.mark.ranks(1, 3)
def test_the_folder_has_the_models_values_in_the_sources_form(shared_path):
    halves = {name: array.astype("float16") for name, array in tensors(0).items()}
    extra = {"lm_head.weight": halves["model.embed_tokens.weight"], "steps": np.uint32([7])}
    like, out = publish(shared_path / "like", halves | extra), shared_path / "out"
    model = vl.models.from_pretrained(publish(shared_path / "trained", tensors(1)))
    with pytest.raises(CheckpointError, match="no tensor for steps"):
        checkpoint.export(out, model, like=like)
    for _ in range(2):  # the second replaces the first
        checkpoint.export(out, model, like=like, strict=False)
    expected = tensors(1) | extra | {"lm_head.weight": tensors(1)["model.embed_tokens.weight"]}
    assert exported(out).keys() == expected.keys()
    for name, array in exported(out).items():
        np.testing.assert_array_equal(array, expected[name], name, strict=True)
    shards = {"part-0.safetensors", "part-1.safetensors"}
    assert {path.name for path in out.iterdir()} == shards | {
        INDEX,
        "config.json",
        "tokenizer.json",
    }
    assert config_of(out) == config_of(like) | {"dtype": "float32"}
    size = json.loads((out / INDEX).read_text())["metadata"]["total_size"]
    assert size == sum(array.nbytes for array in expected.values())
    assert safe_open(out / "part-0.safetensors", "np").metadata()["format"] == "pt"
    from_all(None)
    assert {path.name for path in shared_path.iterdir()} == {"like", "trained", "out"}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", [None, "bfloat16", "nf4"])
def test_adapters_are_merged_and_an_adapted_embedding_is_untied(kind, shared_path):
    like = publish(shared_path / "like", tensors(0))
    model = vl.models.from_pretrained(like)
    targets = ["embed_tokens", "k_proj", "v_proj", "gate_up_proj", "o_proj"]
    adapted(vl.quantize(model, kind) if kind else model, targets)
    checkpoint.export(live := shared_path / "live", model, like)
    assert config_of(live)["tie_word_embeddings"] is False
    close(logits(vl.models.from_pretrained(live)), logits(model), 3e-5)
    checkpoint.save(saved := shared_path / "saved", model)
    if rank() == 0:
        assert main(["export", str(saved), str(shared_path / "offline"), f"--like={like}"]) == 0
        for path in live.iterdir():
            assert (shared_path / "offline" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.ranks(3)
def test_a_failure_leaves_nothing_and_every_rank_hears_of_it(shared_path):
    like = publish(shared_path / "like", tensors(0))
    model, out = vl.models.from_pretrained(like), shared_path / "out"
    full = mock.patch.object(exporting, "_write_json", side_effect=OSError(28, "No space left"))
    with full, pytest.raises(CheckpointError, match=r"No space left\. Nothing was changed"):
        checkpoint.export(out, model, like)
    other = publish(shared_path / "other", tensors(1))
    for path, message in ((like, "overlaps"), (other, "would not write again")):
        with pytest.raises(VendorLayersError, match=message):
            checkpoint.export(path, model, like)
    model.add_parameter("extra", model.create_parameter([1], is_bias=True))
    with pytest.raises(CheckpointError, match="has no place for extra"):
        checkpoint.export(out, model, like)
    from_all(None)
    assert {path.name for path in shared_path.iterdir()} == {"like", "other"}
    checkpoint.export(out, model, like, strict=False, dtype="float16")
    assert {array.dtype.name for array in exported(out).values()} == {"float16"}


def small(**sizes):
    return tiny_llama.llama(**SIZES | sizes)


def test_the_configuration_follows_the_vocabulary_and_the_layers(tmp_path):
    second = {n.replace(".0.", ".1."): a for n, a in tensors(1).items() if ".0." in n}
    head = {"lm_head.weight": tensors(1)["model.embed_tokens.weight"]}
    stated = {"num_hidden_layers": 2, "layer_types": ["a", "b"], "tie_word_embeddings": False}
    like = publish(tmp_path / "like", tensors(0) | second | head, rms_norm_eps=1e-5, **stated)
    model = small(vocab_size=38, rms_norm_eps=1e-5, tie_word_embeddings=False)
    checkpoint.export(out := tmp_path / "out", model, like)
    changed = {"vocab_size": 38, "num_hidden_layers": 1, "layer_types": ["a"], "dtype": "float32"}
    assert config_of(out) == config_of(like) | changed
    assert exported(out).keys() == (tensors(0) | head).keys()
    close(logits(vl.models.from_pretrained(out)), logits(model), 1e-6)
    with pytest.raises(CheckpointError, match=r"no place for model\.layers\.2"):
        checkpoint.export(out, small(num_hidden_layers=3, tie_word_embeddings=False), like)
    with pytest.raises(CheckpointError, match=r"no tensor for lm_head\.weight"):
        checkpoint.export(out, small(), like)


def test_neither_a_bias_nor_the_scales_of_the_template_come_back(tmp_path):
    layer = "model.layers.0.mlp.down_proj"
    coded = {f"{layer}.weight": np.ones((16, 23), "int8"), f"{layer}.weight_scale": np.ones(16)}
    bias = {f"{layer}.bias": np.ones(16, "float16")}
    like = publish(tmp_path / "like", tensors(0) | coded | bias, quantization_config={"bits": 8})
    checkpoint.export(out := tmp_path / "out", model := small(), like)
    assert "quantization_config" not in config_of(out)
    found = exported(out)
    assert found.keys() == (tensors(0) | bias).keys()
    np.testing.assert_array_equal(found[f"{layer}.bias"], np.zeros(16, "float32"), strict=True)
    np.testing.assert_array_equal(found[f"{layer}.weight"].T, model.state_dict()[f"{layer}.weight"])


@pytest.mark.parametrize(("dtype", "value"), [("float16", 1e5), ("bfloat16", 3.4e38)])
def test_a_value_that_would_overflow_is_refused(tmp_path, dtype, value):
    (model := small()).state_dict()["model.norm.weight"].set_value(np.full(16, value, "float32"))
    with pytest.raises(CheckpointError, match=f"norm.weight holds .* overflows {dtype}"):
        checkpoint.export(tmp_path / "out", model, publish(tmp_path / "a", tensors(0)), dtype=dtype)


def test_the_command_needs_to_be_told_what_an_old_checkpoint_does_not_say(tmp_path, capsys):
    model = paddle.nn.LayerDict({"fc": paddle.nn.Linear(4, 4, bias_attr=False)})
    checkpoint.save(saved := tmp_path / "saved", model)
    contents = manifest.read(saved)
    tensors = contents.tensors["model"]
    tensors["fc.weight"] = dataclasses.replace(tensors["fc.weight"], is_linear=None)
    (saved / manifest.NAME).unlink()
    manifest.write(contents, saved / manifest.NAME)
    like = publish(tmp_path / "like", {"dense.weight": np.zeros((4, 4), "float32")})
    command = [
        "export",
        str(saved),
        str(tmp_path / "out"),
        f"--like={like}",
        "--rename",
        "dense",
        "fc",
    ]
    assert main(command) == 2 and "it is square" in capsys.readouterr().err
    assert main([*command, "--transpose", "fc.*"]) == 0
    np.testing.assert_array_equal(exported(tmp_path / "out")["dense.weight"], model["fc"].weight.T)
    assert main([*command, "--no-transpose", "fc.*"]) == 2 and "--force" in capsys.readouterr().err
