"""What lora.save writes gives peft the trained model, and what peft writes gives it to us."""

import copy
import dataclasses
import json

import numpy as np
import paddle
import peft
import pytest
import torch
from judges import loaded, logits
from paddle import nn
from safetensors.numpy import load_file
from test_formats import mirror, tiny

import vendor_layers as vl
from vendor_layers import checkpoint, lora
from vendor_layers.cli import main
from vendor_layers.errors import CheckpointError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PARTS = "q_proj", "k_proj", "v_proj"


def pair(folder, model_type, tied=False):
    """transformers' model, and its layers in Paddle. Ours has a fused qkv_proj, whatever theirs."""
    theirs = tiny(model_type, tie_word_embeddings=tied, num_key_value_heads=4)
    for parameter in theirs.parameters():
        parameter.data.normal_()
    theirs.save_pretrained(folder)
    ours = mirror(theirs)
    if model_type != "gpt2":
        attention = getattr(ours.model.layers, "0").self_attn
        for name in PARTS * (model_type != "phi3"):
            delattr(attention, name)
        attention.qkv_proj = vl.ColumnParallelLinear(
            32, 96, has_bias=model_type == "qwen2", output_sizes=(32, 32, 32)
        )
        ours.model.embed_tokens = nn.Embedding(32, 32)
        if tied:
            del ours.lm_head
    checkpoint.load(folder, ours)
    return ours, theirs


def assert_equal_when_merged(ours, tuned):
    theirs = copy.deepcopy(tuned).merge_and_unload()
    state = {name: tensor.numpy() for name, tensor in theirs.state_dict().items()}
    found = {name: p.numpy() for name, p in lora.merge(copy.deepcopy(ours)).state_dict().items()}
    for name in [name for name in found if name not in state]:
        parts = np.split(found.pop(name), 3, -1)
        found |= {name.replace("qkv_proj", p): part for p, part in zip(PARTS, parts, strict=True)}
    for name, expected in state.items():
        if name not in found:  # the tied head
            values = found["model.embed_tokens.weight"]
        else:
            is_linear = isinstance(theirs.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
            values = found[name].T if is_linear else found[name]
        np.testing.assert_allclose(values, expected, atol=1e-4, err_msg=name)


def assert_equal_when_exported(adapter, base, tuned):
    """By the command, which needs no model."""
    merged, ids = base.with_name("merged"), np.arange(1, 9)
    assert main(["export", str(adapter), str(merged), "--like", str(base)]) == 0
    expected = logits(tuned, ids)
    found = logits(loaded(merged), ids)
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def train(model, *endings):
    paddle.seed(0)
    for name, parameter in model.named_parameters():
        if not parameter.stop_gradient or name.endswith(endings):
            parameter.stop_gradient = False
            parameter.set_value(parameter + paddle.randn(parameter.shape) / 4)
    return model


@pytest.mark.parametrize("model_type", ["phi3", "qwen2"])
@pytest.mark.parametrize("names_the_base", [False, True])
@pytest.mark.parametrize(
    ("targets", "trained", "tied"),
    [
        (["qkv_proj"], ["lm_head.weight", "norm.weight", "embed_tokens.weight"], False),
        (["q_proj", "v_proj", "lm_head"], ["bias", "lm_head.weight"], False),
        (["o_proj"], ["qkv_proj.weight", "embed_tokens.weight"], True),
    ],
    ids=["whole", "parts", "tied"],
)
def test_all_that_was_trained_reaches_peft_and_comes_back(
    tmp_path, model_type, names_the_base, targets, trained, tied
):
    ours, theirs = pair(base := tmp_path / "base", model_type, tied)
    untrained, folder = copy.deepcopy(ours), tmp_path / "adapter"
    train(lora.attach(ours, targets, rank=2, alpha=3), *trained)
    lora.save(folder, ours, base_model=str(base) if names_the_base else None)
    assert_equal_when_merged(ours, tuned := peft.PeftModel.from_pretrained(theirs, folder))
    assert_equal_when_merged(lora.load(folder, untrained), tuned)
    assert_equal_when_exported(folder, base, tuned)
    keys = load_file(folder / "adapter_model.safetensors")
    fused, apart = (any(f".{name}." in key for key in keys) for name in ("qkv_proj", "q_proj"))
    is_phi = model_type == "phi3"
    assert (fused, apart) == ((is_phi, not is_phi) if names_the_base else (True, True))


def test_a_square_weight_of_gpt2_lies_as_its_folder_says(tmp_path):
    ours, theirs = pair(base := tmp_path / "base", "gpt2")
    untrained, folder = copy.deepcopy(ours), tmp_path / "adapter"
    train(lora.attach(ours, ["c_attn"]), "c_proj.weight", "lm_head.weight")
    with pytest.raises(UsageError, match=r"is written whole.*as base_model"):
        lora.save(folder, ours)
    lora.save(folder, ours, base_model=base)
    assert_equal_when_merged(ours, tuned := peft.PeftModel.from_pretrained(theirs, folder))
    assert_equal_when_merged(lora.load(folder, untrained), tuned)
    assert_equal_when_exported(folder, base, tuned)


@pytest.mark.parametrize("with_tables", [False, True])
@pytest.mark.parametrize(
    ("options", "tied"),
    [
        ({"bias": "all"}, True),
        ({"bias": "lora_only", "init_lora_weights": "gaussian"}, False),
        ({"modules_to_save": ["k_proj", "lm_head", "embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"init_lora_weights": "orthogonal", "layers_to_transform": [0]}, False),
        ({"init_lora_weights": "mica"}, False),
        ({"init_lora_weights": "nora"}, False),
    ],
    ids=str,
)
def test_what_peft_trained_loads_and_goes_back(tmp_path, options, tied, with_tables):
    ours, base = pair(tmp_path / "base", "qwen2", tied)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
    tuned = peft.get_peft_model(copy.deepcopy(base), config)
    for parameter in filter(lambda p: p.requires_grad, tuned.parameters()):
        parameter.data += torch.randn_like(parameter) / 8
    tuned.save_pretrained(tmp_path / "theirs", save_embedding_layers=with_tables)
    assert_equal_when_merged(lora.load(tmp_path / "theirs", ours), tuned)
    assert_equal_when_exported(tmp_path / "theirs", tmp_path / "base", tuned)
    trains = any(p.requires_grad for name, p in tuned.named_parameters() if "lora_B" in name)
    assert {not p.stop_gradient for n, p in ours.named_parameters() if "lora_B" in n} == {trains}
    lora.save(tmp_path / "ours", ours)
    assert_equal_when_merged(ours, peft.PeftModel.from_pretrained(base, tmp_path / "ours"))


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"target_modules": ["lm_head", "o_proj"], "use_rslora": True}, 32),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, 32),
        ({"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens"]}, 32),
        ({"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}, 32),
        ({"target_modules": ["embed_tokens"]}, 35),
    ],
    ids=str,
)
def test_export_merges_pefts_changes_to_a_tied_table(tmp_path, options, tokens, capsys):
    (base := tiny("qwen2", tie_word_embeddings=True, num_key_value_heads=4)).save_pretrained(
        tmp_path / "base"
    )
    base.resize_token_embeddings(tokens, mean_resizing=False)
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, **options))
    for parameter in filter(lambda p: p.requires_grad, tuned.parameters()):
        parameter.data += torch.randn_like(parameter) / 8
    tuned.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=tokens > 32)
    assert_equal_when_exported(adapter, tmp_path / "base", tuned)
    tiny("qwen2", hidden_size=16).save_pretrained(other := tmp_path / "other")
    assert main(["export", str(adapter), str(tmp_path / "wrong"), "--like", str(other)]) == 2
    assert "the model that was adapted" in capsys.readouterr().err


def test_every_variant_that_peft_declares_is_refused(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4))
    lora.save(tmp_path, lora.attach(copy.deepcopy(model), ["0"]))
    plain = json.loads((file := tmp_path / "adapter_config.json").read_text())
    fields = dataclasses.fields(peft.LoraConfig)
    variants = [field.name for field in fields if field.metadata.get("is_lora_variant")]
    assert "use_dora" in variants
    for key in variants:
        file.write_text(json.dumps(plain | {key: True}))
        with pytest.raises(CheckpointError, match=f"has {key}=True"):
            lora.load(tmp_path, model)
