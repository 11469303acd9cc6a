"""An unchanged Trainer recipe, recorded by the launcher: one plain rank against two."""

import json
from pathlib import Path

import paddle
import pytest
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

import vendor_layers as vl
from vendor_layers import cli

SCRIPT = Path(__file__).with_name("recorded_recipe.py")
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


def record(folder, name, launch, options, changes):
    words = ["run", *launch.split(), "--record", folder / name, SCRIPT, folder]
    assert cli.main([*map(str, words), json.dumps(options), json.dumps(changes)]) == 0
    return folder / name


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 48, "seq_length": 8}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    paddle.seed(0)
    config = LlamaConfig(**sizes, **heads, initializer_range=0.1, use_cache=False)
    LlamaForCausalLM(config).save_pretrained(str(folder))
    return record(folder, "plain", "", {}, {})


def assert_agrees(plain, other):
    result = vl.compare(plain, other)
    assert result, result
    agreed = {(x.step, x.kind, x.name) for x in result.measurements if x.verdict == "agrees"}
    assert {
        (1, "output", "llama.layers.1.self_attn.q_proj"),
        (2, "gradient", "llama.embed_tokens.weight"),
        (3, "evaluation output", "lm_head"),
        (1, "update", "llama.layers.0.input_layernorm.weight"),
    } <= agreed, result
    return result


@pytest.mark.exhaustive
def test_a_pipeline_on_the_cpu_agrees_with_one_plain_rank(plain):
    options = ACCUMULATED | {"pipeline_parallel_degree": 2}
    assert_agrees(plain, record(plain.parent, "stages", "--ranks 2 --retrofit", options, {}))


def test_bfloat16_on_two_emulated_npus_agrees_with_one_plain_rank(plain, monkeypatch):
    monkeypatch.setenv("FLAGS_npu_jit_compile", "0")
    monkeypatch.setenv("FLAGS_use_stride_kernel", "0")
    both = {"sequence_parallel": True, "recompute": True}
    options = {"tensor_parallel_degree": 2, "bf16": True, "fp16_opt_level": "O2"}
    options |= ACCUMULATED | both | {"amp_master_grad": True}
    changes = both | {"use_flash_attention": True, "use_fused_rms_norm": True}
    other = record(plain.parent, "npu", "--ranks 2 --retrofit --emulate npu", options, changes)
    assert assert_agrees(plain, other).tolerances.dtype == "bfloat16"
