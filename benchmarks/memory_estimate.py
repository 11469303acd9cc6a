"""`vendor-layers memory` beside the emulator's peak. It measures no time.

Name some of families, options, devices and published, or none for all.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import on_ranks, smollm2, verdict

from vendor_layers.testing.emulator.variables import emulation_of

SIZES = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 2048,
    "max_position_embeddings": 4096,
    "pad_token_id": None,
}
FAMILIES = {
    "llama": {},
    "gemma3_text": {"head_dim": 32, "sliding_window": 32, "sliding_window_pattern": 2},
    "qwen2_moe": {"num_experts": 8, "moe_intermediate_size": 96, "num_hidden_layers": 2}
    | {"shared_expert_intermediate_size": 256},
    "qwen3": {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4, "num_hidden_layers": 2},
    "phi3": {"resid_pdrop": 0.1, "attention_dropout": 0.1, "partial_rotary_factor": 0.5},
}
MESHES = (
    "--tensor-parallel 4 --sequence-parallel",
    "--tensor-parallel 2 --data-parallel 2 --sharding p_g_os",
    "--pipeline-parallel 2 --data-parallel 2 --sharding os --accumulation 2",
    "--context-parallel 2 --data-parallel 2 --sharding os_g",
)
OPTIONS = (
    "llama --full --data-parallel 2",
    "llama --full --precision bfloat16 --sharding os_g --recompute",
    "llama --precision bfloat16 --tensor-parallel 2",
    "llama --quantize nf4 --recompute --tensor-parallel 2 --sequence-parallel",
    "llama --quantize int8 --lora-targets q_proj,v_proj --lora-dropout 0.1 --data-parallel 2",
    "llama --sharding p_g_os --recompute",
    "qwen3 --full --precision bfloat16 --pipeline-parallel 2 --accumulation 4",
    "qwen3 --full --context-parallel 2 --length 2048 --batch 1 --recompute",
    "llama --full --tensor-parallel 2 --offload-optimizer --offload-activations",
    "llama --full --sharding os --offload-optimizer --length 16",
    "phi3 --full --tensor-parallel 2",
    "mixtral --full --expert-parallel 2 --sharding p_g_os",
    "mixtral --quantize nf4 --expert-parallel 2",
    "qwen2_moe --precision bfloat16 --tensor-parallel 2 --sequence-parallel",
)
ON_DEVICES = (
    "llama --full --tensor-parallel 2 --sequence-parallel",
    "gemma3_text --data-parallel 2",
    "qwen2_moe --full --expert-parallel 2 --recompute",
)
PUBLISHED = ("--tensor-parallel 2 --quantize nf4", "--ranks 2 --full --sharding p_g_os --recompute")
MOST_ERROR = 15


def report(title: str, pairs: list[tuple[float, float]]) -> None:
    """Of the rank whose estimate is furthest from its measured peak."""
    measured, estimated = max(pairs, key=lambda pair: abs(pair[1] / pair[0] - 1))
    print(title)
    figures = f"{estimated / 2**20:.1f} MiB for {measured / 2**20:.1f}, off by %"
    verdict(figures, abs(estimated / measured - 1) * 100, most=MOST_ERROR)


def compare(folder: Path, device: str, ranks: int, cases: list[str]) -> None:
    common = ["--device", device, "--ranks", str(ranks), "--length", "64"]
    words = [[str(folder / name), *common, *rest] for name, *rest in map(str.split, cases)]
    results = on_ranks("peak_memory.py", ranks, json.dumps(words), emulation=emulation_of(device))
    for case, by_rank in zip(cases, results, strict=True):
        report(f"{device}: {case}", [(peak, estimate) for _, peak, _, estimate in by_rank])


def compare_finetune(folder: Path, options: str) -> None:
    """The whole command, from the load of published weights to its last checkpoint."""
    command, data = [sys.executable, "-m", "vendor_layers"], folder / "text.txt"
    data.write_text(" ".join(map(str, range(1000))))
    shared = [*options.split(), "--emulate", "npu", "--length", "128", "--batch", "2"]
    own = ["--out", str(folder / "out"), "--restart", "--steps", "2", "--held-out", "0"]
    own += ["--no-merge"] * ("--full" not in shared)
    estimated, trained = (
        subprocess.run([*command, *words, *shared], capture_output=True, text=True, check=True)
        for words in (["memory", smollm2(), "--json"], ["finetune", smollm2(), str(data), *own])
    )
    peaks = sorted(re.findall(r"on npu:(\d+) \(emulated\): ([\d.]+) ([MG])iB", trained.stderr))
    measured = [float(size) * 2 ** {"M": 20, "G": 30}[unit] for _, size, unit in peaks]
    estimates = [rank["peak"] for rank in json.loads(estimated.stdout)["ranks"]]
    report(f"finetune SmolLM2-135M {options}", list(zip(measured, estimates, strict=True)))


def main() -> None:
    parts = sys.argv[1:] or ["families", "options", "devices", "published"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for family, own in FAMILIES.items():
            (folder / family).mkdir()
            config = SIZES | own | {"model_type": family}
            (folder / family / "config.json").write_text(json.dumps(config))
        if "families" in parts:
            cases = [f"{family} --full {mesh}" for family in [*FAMILIES][:3] for mesh in MESHES]
            compare(
                folder, "npu", 4, [*cases, "qwen2_moe --full --expert-parallel 2 --sharding os"]
            )
        if "options" in parts:
            compare(folder, "npu", 2, list(OPTIONS))
        for device in ("xpu", "mlu", "sdaa") * ("devices" in parts):
            compare(folder, device, 2, list(ON_DEVICES))
        for options in PUBLISHED * ("published" in parts):
            compare_finetune(folder, options)


if __name__ == "__main__":
    main()
