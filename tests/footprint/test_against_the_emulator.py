"""The estimate beside what the decoder really holds. benchmarks/memory_estimate.py has more."""

import json
import runpy

import meshes
import paddle
import pytest
import ranks

from vendor_layers import cli, mpu
from vendor_layers.cli.memory import run_of
from vendor_layers.finetuning.training import start_mesh
from vendor_layers.footprint.ranks import Estimate

WORKER = runpy.run_path(str(ranks.TESTS.parent / "benchmarks/workers/peak_memory.py"))
SIZES = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 384}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "llama": {},
    "gemma3_text": {"head_dim": 16, "sliding_window": 16, "sliding_window_pattern": 2},
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [0]}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96},
}
MESHES = {
    "tensor": "--tensor-parallel 2 --sequence-parallel",
    "sharded": "--data-parallel 2 --sharding",
    "pipeline": "--pipeline-parallel 2 --accumulation 2",
    "context": "--context-parallel 2",
}
# What else each family tries on each of those meshes.
OPTIONS = {
    "llama": ["--precision bfloat16", "p_g_os --full", "--full", "--quantize nf4 --recompute"],
    "gemma3_text": [
        "--full --offload-optimizer --offload-activations",
        "os --full",
        "--full --recompute",
        "--full --precision bfloat16",
    ],
    "qwen2_moe": ["--full", "os_g --full --expert-parallel 2", "--quantize int8", "--full"],
}


def run_with(folder, config, options):
    (folder / "config.json").write_text(json.dumps(config))
    return run_of(cli._parse(["memory", str(folder), *options.split()]))


@meshes.NPU
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_ranks_peak_is_within_15_percent(family, mesh, tmp_path):
    options = f"--length 64 --batch 2 {MESHES[mesh]} {OPTIONS[family][[*MESHES].index(mesh)]}"
    run = run_with(tmp_path, SIZES | FAMILIES[family] | {"model_type": family}, options)
    resting, peak = WORKER["measure"](run)
    estimate = Estimate(run).ranks()[paddle.distributed.get_rank()]
    assert estimate.peak == pytest.approx(peak, rel=0.15)
    # So that neither part can hide an error in the other. A pipeline also rests with the last
    # step's rotary tables, which the estimate counts as activations.
    assert sum(estimate[:3]) == pytest.approx(resting, rel=0.05, abs=2**15)
    assert estimate.activations + estimate.working == pytest.approx(peak - resting, rel=0.2)


UNEVEN = {"hidden_size": 10, "intermediate_size": 7, "num_hidden_layers": 3, "vocab_size": 29}
UNEVEN |= {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 4}
EXPERTS = {"model_type": "qwen2_moe", "num_experts": 3, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 67, "shared_expert_intermediate_size": 5}


@meshes.NPU
@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"model_type": "ernie4_5", "use_bias": True}, "--full --tensor-parallel 2"),
        ({"model_type": "gemma3_text"}, "--full --pipeline-parallel 2"),
        ({"model_type": "qwen3"}, "--ranks 2 --lora-targets k_proj,gate_up_proj,lm_head"),
        ({"model_type": "qwen2"}, "--ranks 2 --quantize int8 --lora-targets .*1.*q_proj|.*tokens"),
        (EXPERTS | {"decoder_sparse_step": 2}, "--full --expert-parallel 2"),
        (EXPERTS, "--tensor-parallel 2 --quantize nf4"),
        (EXPERTS, "--expert-parallel 2 --quantize bfloat16 --lora-targets gate,down_proj"),
    ],
)
def test_the_weights_are_the_decoders_to_the_byte(config, options, tmp_path):
    run = run_with(tmp_path, UNEVEN | config, options)
    mpu.destroy_model_parallel()
    start_mesh(run.execution)
    mpu.model_parallel_manual_seed(0)
    held = WORKER["build"](run).parameters()
    estimate = Estimate(run).ranks()[paddle.distributed.get_rank()]
    assert estimate.weights == sum(p.size * p.element_size() for p in held)
    assert estimate.gradients == sum(p.size * 4 for p in held if not p.stop_gradient)
