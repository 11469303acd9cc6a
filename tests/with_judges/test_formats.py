"""Files and values of transformers, peft and bitsandbytes, for tiny models."""

import os

import numpy as np
import paddle
import peft
import pytest
import torch
import transformers
from judges import in_nf4, loaded, logits
from paddle import nn
from transformers.pytorch_utils import Conv1D

import vendor_layers as vl
from vendor_layers import checkpoint, lora, models

# Many weights are square, so that only the conventions can say how they lie.
SIZES = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 32, "max_position_embeddings": 32, "pad_token_id": 0}
IDS = [3, 1, 4, 1, 5, 9]


def tiny(model_type, kind=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    return kind.from_config(transformers.AutoConfig.for_model(model_type, **SIZES | options))


def mirror(module):
    """Paddle layers with the names and sizes of a PyTorch module's, none of them tied."""
    if isinstance(module, torch.nn.Linear | Conv1D):
        shape = module.weight.shape if isinstance(module, Conv1D) else module.weight.shape[::-1]
        layer = nn.Linear(*shape, bias_attr=False if module.bias is None else None)
    else:
        layer = nn.Layer()
        for name, parameter in module.named_parameters(recurse=False):
            layer.add_parameter(name, layer.create_parameter(list(parameter.shape)))
    for name, child in module.named_children():
        layer.add_sublayer(name, mirror(child))
    return layer


def assert_mirrors(ours, theirs):
    for name, parameter in ours.named_parameters():
        expected = theirs.get_parameter(name).detach().numpy()
        is_linear = isinstance(theirs.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
        np.testing.assert_array_equal(
            parameter.numpy(), expected.T if is_linear else expected, name
        )


@pytest.mark.parametrize(
    "model_type",
    [
        *("gpt2", "openai-gpt", "gpt_bigcode", "gptj", "gpt_neox", "opt", "bloom", "falcon"),
        *("llama", "qwen2", "qwen3", "gemma2", "phi3", "starcoder2", "mpt", "mamba", "biogpt"),
    ],
)
def test_an_architecture_goes_in_and_out(tmp_path, model_type):
    theirs = tiny(model_type)
    theirs.save_pretrained(tmp_path / "like", max_shard_size="10kB")
    checkpoint.load(tmp_path / "like", ours := mirror(theirs))
    assert_mirrors(ours, theirs)
    for parameter in ours.parameters():
        parameter.set_value(paddle.randn(parameter.shape))
    checkpoint.export(tmp_path / "out", ours, like=tmp_path / "like")
    assert_mirrors(ours, loaded(tmp_path / "out"))


def test_a_bare_model_from_a_folder_with_a_head_and_back(tmp_path):
    kind = transformers.AutoModelForMaskedLM
    (theirs := tiny("bert", kind)).save_pretrained(tmp_path / "like")
    with pytest.warns(UserWarning, match="no place for .* cls"):
        checkpoint.load(tmp_path / "like", ours := mirror(theirs.bert))
    checkpoint.load(tmp_path / "like", with_head := mirror(theirs))
    assert_mirrors(with_head, theirs)
    assert_mirrors(ours, theirs.bert)
    for parameter in ours.parameters():
        parameter.set_value(paddle.randn(parameter.shape))
    with pytest.warns(UserWarning, match="no tensor for cls"):
        checkpoint.export(tmp_path / "out", ours, like=tmp_path / "like")
    assert_mirrors(ours, loaded(tmp_path / "out", kind).bert)


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_export_with_more_tokens_fewer_layers_and_no_biases(tmp_path, is_tied):
    like = tiny("qwen2", num_hidden_layers=2, num_key_value_heads=2, tie_word_embeddings=is_tied)
    for parameter in like.parameters():
        torch.nn.init.ones_(parameter)
    like.save_pretrained(tmp_path / "like")
    sizes = {"num_key_value_heads": 2, "tie_word_embeddings": is_tied, "initializer_range": 0.2}
    (theirs := tiny("llama", vocab_size=35, **sizes)).save_pretrained(tmp_path / "trained")
    checkpoint.load(tmp_path / "trained", ours := mirror(theirs))
    checkpoint.export(tmp_path / "out", ours, like=tmp_path / "like")
    np.testing.assert_allclose(
        logits(loaded(tmp_path / "out"), IDS), logits(theirs, IDS), atol=1e-5
    )


def test_a_later_pickle_is_compared_and_a_later_save_hides_both(tmp_path):
    (theirs := tiny("gpt2")).save_pretrained(tmp_path)
    torch.save(theirs.state_dict(), pickled := tmp_path / "pytorch_model.bin")
    os.utime(tmp_path / "model.safetensors", (0, 0))
    checkpoint.load(tmp_path, ours := mirror(theirs))
    theirs.transformer.ln_f.bias.data[3] = 1
    torch.save(theirs.state_dict(), pickled)
    with pytest.raises(vl.VendorLayersError, match="two sets of weights"):
        checkpoint.load(tmp_path, ours)
    with pytest.warns(UserWarning, match="older weights"):
        checkpoint.save(tmp_path, ours)
    with pytest.raises(OSError, match="no file named"):
        loaded(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3},
        {"target_modules": ["embed_tokens", "up_proj"], "modules_to_save": ["lm_head", "norm"]},
        {
            "target_modules": ["q_proj", "k_proj", "v_proj", "down_proj"],
            "rank_pattern": {"k_proj": 2},
            "alpha_pattern": {"down_proj": 20},
        },
    ],
    ids=["parts", "rslora", "embedding", "patterns"],
)
def test_pefts_adapters_load_and_go_back(tmp_path, options):
    base = tiny("llama", num_key_value_heads=2, intermediate_size=40, initializer_range=0.2)
    base.save_pretrained(folder := tmp_path / "base")
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=4, **options))
    for parameter in filter(lambda p: p.requires_grad, theirs.parameters()):
        parameter.data += torch.randn_like(parameter) / 8
    theirs.save_pretrained(tmp_path / "theirs")
    ours = lora.load(tmp_path / "theirs", models.from_pretrained(folder))
    np.testing.assert_allclose(ours([IDS])[0].numpy(), logits(theirs, IDS), atol=1e-4)
    lora.save(tmp_path / "ours", ours, base_model=str(folder), task_type="CAUSAL_LM")
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours")
    np.testing.assert_allclose(logits(again, IDS), logits(theirs, IDS), atol=1e-5)


@pytest.mark.parametrize("shape", [(96, 128), (50, 77), (3, 5), (300, 4000)])
def test_nf4_equals_bitsandbytes_bit_for_bit(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[1] = 0
    table = vl.VocabParallelEmbedding(*shape, nn.initializer.Assign(weight.numpy()))
    found = vl.quantize(table, "nf4")(paddle.arange(shape[0]))
    np.testing.assert_array_equal(found.numpy(), in_nf4(weight).numpy())
