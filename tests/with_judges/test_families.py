"""Tiny models of every family that transformers wrote: at one rank, at three, and emulated."""

import functools
import json

import families_on_ranks
import numpy as np
import peft
import pytest
import ranks
import torch
import transformers
from families_on_ranks import IDS, LABELS, NEW_TOKENS, PROMPTS
from judges import loaded
from safetensors.numpy import load_file

from vendor_layers import checkpoint, models

SIZES = {"vocab_size": 37, "hidden_size": 48, "intermediate_size": 20, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.2}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 512}
LONG = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
# Each is all that config.json says beside the sizes, so the rest is the family's defaults.
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_theta": 500.0,
        "rope_scaling": LLAMA3 | {ORIGINAL: 64},
    },
    "mistral": {"sliding_window": 4, "head_dim": 4},
    "mixtral": {"num_local_experts": 4, "sliding_window": 5, "output_router_logits": True},
    "qwen2": {**WINDOW, "rope_scaling": YARN},
    "qwen2_moe": {**EXPERTS, **WINDOW, "shared_expert_intermediate_size": 7},
    "qwen3": {"head_dim": 16, "attention_bias": True},
    "qwen3_moe": {**EXPERTS, **WINDOW, "norm_topk_prob": True, "decoder_sparse_step": 2},
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 3,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "final_logit_softcapping": 5.0,
    },
    # One prompt outgrows the short factors while it is continued, and the other does not.
    "phi3": {"pad_token_id": 5, ORIGINAL: 8, "rope_scaling": LONG, "partial_rotary_factor": 0.75},
    "ernie4_5": {"head_dim": 8, "use_bias": True},
}
STRAY = {"qkv_bias": True, "num_experts": 4, "sliding_window": 2, "partial_rotary_factor": 0.5}
SETTINGS = {
    "stray_keys": ("llama", STRAY | {"attention_dropout": 0.5, "hidden_act": "gelu"}),
    "stray_biases": ("qwen2", {"attention_bias": False, "mlp_bias": True, "sliding_window": 2}),
    "null_heads": ("qwen3", {"num_key_value_heads": None, "rope_scaling": None}),
    "scaling_first": (
        "llama",
        {
            "rope_scaling": {"type": "linear", "factor": 3.0},
            "rope_parameters": {"rope_type": "default", "rope_theta": 7.0},
        },
    ),
    "length_outside": ("llama", {"rope_parameters": LLAMA3 | {ORIGINAL: 4096}, ORIGINAL: 32}),
    "yarn_options": (
        "llama",
        {
            "rope_parameters": YARN
            | {"factor": None, "truncate": False, "beta_fast": 8.0, "beta_slow": 2.0}
            | {"mscale": 2.0, "mscale_all_dim": 0.5, "rope_theta": 300.0}
        },
    ),
    "layer_types": (
        "mistral",
        {
            "sliding_window": 2,
            "head_dim": 8,
            "layer_types": ["full_attention", "sliding_attention"],
        },
    ),
    "balanced_layers": (
        "qwen2_moe",
        EXPERTS
        | {"shared_expert_intermediate_size": 7, "qkv_bias": False, "num_hidden_layers": 3}
        | {"mlp_only_layers": [1], "output_router_logits": True, "router_aux_loss_coef": 0.5},
    ),
    "gemma_defaults": ("gemma3_text", {"head_dim": 8, "hidden_act": "silu", "sliding_window": 4}),
    "earlier_name": (
        "phi3",
        {
            "pad_token_id": 5,
            "sliding_window": 3,
            "partial_rotary_factor": 0.75,
            "rope_scaling": LONG | {"type": "su", "factor": 4.0, ORIGINAL: 4},
        },
    ),
}
CASES = {name: (name, options) for name, options in FAMILIES.items()} | SETTINGS
LAUNCHES = {"three_ranks": (3, None), "npu": (1, "npu"), "xpu": (1, "xpu")}


def tensors(folder):
    return load_file(folder / "model.safetensors")


def close(found, wanted, name=""):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4, err_msg=name)


@torch.no_grad()
def logits(model):
    return model.eval()(torch.tensor(IDS)).logits.numpy()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a case's folder, and what transformers finds when it reads that."""
    root = tmp_path_factory.mktemp("written")

    @functools.cache
    def write(case):
        (family, options), folder = CASES[case], root / case
        text = json.dumps({"model_type": family, **SIZES, **options})
        folder.mkdir()
        (folder / "config.json").write_text(text)
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) * (0.25 if parameter.ndim == 1 else 0.05)
        model.save_pretrained(folder)
        saved = models.read_config(folder)  # in which transformers has spelt everything out
        (folder / "config.json").write_text(text)
        model, wanted = loaded(folder), {"config": saved}
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
        options["use_cache"] = False  # its cache follows a sliding_window that its model ignores
        wanted["answers"] = [
            model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
                0, -NEW_TOKENS:
            ].tolist()
            for ids in (torch.tensor([prompt]) for prompt in PROMPTS)
        ]
        out = model(torch.tensor(IDS), labels=torch.tensor(LABELS))
        out.loss.backward()
        wanted |= {"logits": out.logits.detach().numpy(), "loss": out.loss.item()}
        for parameter in model.parameters():
            parameter.data = parameter.grad
        model.save_pretrained(root / f"{case}-gradients")
        return folder, wanted | {"gradients": tensors(root / f"{case}-gradients")}

    return write


@pytest.fixture(scope="module")
def launched(written, tmp_path_factory):
    @functools.cache
    def launch(where):
        (count, device), out = LAUNCHES[where], tmp_path_factory.mktemp(where)
        (root,) = {written(family)[0].parent for family in FAMILIES}
        options = {"emulate": device, "env": ranks.EXACT_ON_XPU}
        ranks.run(families_on_ranks.__file__, count, root, out, *FAMILIES, **options)
        return out

    return launch


def judge(folder, wanted, out):
    found, gradients = np.load(out / "found.npz"), tensors(out / "gradients")
    close(found["logits"], wanted["logits"])
    close(found["loss"], wanted["loss"])
    assert found["answers"].tolist() == wanted["answers"]
    assert gradients.keys() == wanted["gradients"].keys()
    for name, values in wanted["gradients"].items():
        close(gradients[name], values, name)
    if "adapted" in found:
        assert np.abs(found["adapted"] - found["logits"]).max() > 0.1
        close(logits(loaded(out / "merged")), found["adapted"])
        adapted = peft.PeftModel.from_pretrained(loaded(folder), out / "adapter")
        close(logits(adapted), found["adapted"])


@pytest.mark.parametrize("case", CASES)
def test_on_one_rank(case, written, tmp_path):
    folder, wanted = written(case)
    families_on_ranks.run(folder, tmp_path, adapts=case in FAMILIES)
    judge(folder, wanted, tmp_path)
    close(loaded_with(wanted["config"], folder)(IDS).numpy(), wanted["logits"])


def loaded_with(config, folder):
    checkpoint.load(folder, model := models.CausalLM(config))
    model.eval()
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("where", LAUNCHES)
def test_on_three_ranks_and_on_emulated_devices(where, family, written, launched):
    judge(*written(family), launched(where) / family)


@pytest.mark.parametrize("family", [*FAMILIES, "ministral"])
def test_the_defaults_are_those_of_transformers(family, tmp_path):
    def summary(config):
        ropes = [(rope.theta, rope.kind, rope.fraction) for rope in config.ropes]
        spelt = {"num_key_value_heads": config.kv_heads, "head_dim": config.head_width}
        return vars(config) | spelt | {"rope": ropes, "window_rope": None}

    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    wanted = summary(models.read_config(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    assert summary(models.read_config(tmp_path)) == wanted
