"""The recipes of the manual's table, and what one rank of the unpatched library makes of them.

Run as a script, it writes those results to a folder. They use no mask, no `Trainer` and no fused
kernel: each document or answer goes through the model alone, in float32.
"""

import functools
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import formers_models as tiny
import numpy as np
import paddle
import ranks

STEPS, RATE, EPSILON, CLIP, BETA = 3, 0.02, 1e-3, 0.5, 0.02
ASCEND = {"FLAGS_NPU_MC2": "1", "FLAGS_npu_jit_compile": "0", "FLAGS_use_stride_kernel": "0"}
ASCEND |= {"VENDOR_LAYERS_NPU_CHIP": "a2", "VENDOR_LAYERS_EMULATED_CHIP": "a2"}
# A column of the table, and the arguments of the mark `ranks` that give its device.
DEVICES = {
    "CPU": {},
    "NPU (emulated)": {"emulate": "npu", "env": ASCEND},
    "XPU (emulated)": {"emulate": "xpu", "env": ranks.EXACT_ON_XPU},
}


@dataclass(frozen=True)
class Recipe:
    """`resumed` holds the arguments that change when a run resumes after its second step."""

    arguments: dict
    config: dict = field(default_factory=dict)
    family: str = "Llama"
    data: str = "plain"
    dense: bool = False
    lora: bool = False
    resumed: dict | None = None

    @property
    def problem(self):
        return self.family, self.data, self.lora


TENSOR = {"tensor_model_parallel_size": 2}
SEQUENCE = TENSOR | {"sequence_parallel": True}
PIPELINE = {"pipeline_model_parallel_size": 2}
STAGE_1 = {"sharding": "stage1", "sharding_parallel_size": 2}
STAGE_2 = STAGE_1 | {"sharding": "stage2"}
STAGE_3 = STAGE_1 | {"sharding": "stage3"}
BF16 = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
FP16 = {"fp16": True, "fp16_opt_level": "O2", "amp_master_grad": True, "scale_loss": 256}
SPLIT = STAGE_1 | BF16 | {"split_param": True, "stage1_overlap": True}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}
FLEX, UNIFIED = (
    dict.fromkeys(["save_checkpoint_format", "load_checkpoint_format"], f"{name}_checkpoint")
    for name in ("flex", "unified")
)
SDPA, FLASHMASK = ({"_attn_implementation": name} for name in ("sdpa", "flashmask"))
FUSED_LOSS = {"use_fused_head_and_loss_fn": True, "use_filtered_label_loss": True}
FUSED_LOSS |= {"loss_subbatch_sequence_length": 8}
FUSED_ROTARY = FLASHMASK | {"apply_rope_fusion": True, "fuse_swiglu": True}

RECIPES = {
    "Data parallel": Recipe({}),
    "Tensor and sequence parallel, recompute": Recipe(SEQUENCE | RECOMPUTE),
    "bfloat16 O2, master gradients": Recipe(SEQUENCE | BF16, FLASHMASK, data="packed"),
    "float16 O2": Recipe(TENSOR | FP16),
    "Sharding stage 1": Recipe(STAGE_1),
    "Sharding stage 2": Recipe(STAGE_2 | BF16, FLASHMASK, data="packed"),
    "Sharding stage 3, with flex resume": Recipe(STAGE_3 | BF16 | FLEX, resumed={}),
    "`split_param`, stage 1 overlap": Recipe(SPLIT),
    "Pipeline": Recipe(PIPELINE),
    "Pipeline with padding": Recipe(PIPELINE, SDPA, data="padded"),
    "Pipeline in bfloat16, packed, with a tied head": Recipe(
        PIPELINE | BF16 | RECOMPUTE, FUSED_ROTARY, "Gemma3", "packed"
    ),
    "LoRA, unfused": Recipe(SEQUENCE, lora=True),
    "LoRA on fused layers, saved whole (flex)": Recipe(TENSOR | FLEX, family="Phi3", lora=True),
    "LoRA on fused layers, saved whole (unified)": Recipe(
        TENSOR | UNIFIED, family="Phi3", lora=True
    ),
    "`sdpa` with padding": Recipe(TENSOR, SDPA | {"use_filtered_label_loss": True}, data="padded"),
    "`flashmask` with padding": Recipe(TENSOR | BF16, FLASHMASK, data="padded"),
    "Packing, dense mask": Recipe(TENSOR, data="packed", dense=True),
    "Packing, `flashmask`": Recipe(TENSOR, FLASHMASK, "Gemma3", "packed"),
    "Fused head and loss": Recipe(SEQUENCE, FUSED_LOSS, data="padded"),
    "DPO, dense mask": Recipe(TENSOR, family="Ernie4_5", data="preferences", dense=True),
    "DPO, `flashmask` and fused rotary": Recipe(SEQUENCE, FUSED_ROTARY, "Ernie4_5", "preferences"),
    "DPO in a pipeline": Recipe(PIPELINE, FUSED_ROTARY, "Ernie4_5", "preferences"),
    "Resume, unified": Recipe(TENSOR | UNIFIED, family="Phi3", resumed={}),
    "Resume, unified, with `split_param`": Recipe(SPLIT | UNIFIED, resumed={}),
    "Resume, flex": Recipe(TENSOR | FLEX, family="GptOss", resumed={}),
    "Resume, flex, with `split_param`": Recipe(SPLIT | FLEX, resumed={}),
    "Resume, flex, with sharding stage 2": Recipe(STAGE_2 | BF16 | FLEX, resumed={}),
    "Resume, flex, at another tensor degree": Recipe(
        TENSOR | FLEX, family="Phi3", resumed=STAGE_1 | {"tensor_model_parallel_size": 1}
    ),
}


def log_probabilities(model, ids, labels):
    logits = model(paddle.to_tensor(ids), return_dict=True).logits
    chosen = paddle.nn.functional.one_hot(paddle.to_tensor(labels), tiny.VOCABULARY)
    return (paddle.nn.functional.log_softmax(logits) * chosen).sum(-1)


def preference(model):
    def answer(start, stop):
        columns = np.r_[: tiny.PROMPT, start:stop]
        scores = log_probabilities(model, tiny.IDS[:, columns], tiny.IDS[:, columns + 1])
        return scores[:, tiny.PROMPT :].sum(-1)

    return answer(tiny.PROMPT, tiny.CHOSEN) - answer(tiny.CHOSEN, tiny.LENGTH)


def token_loss(model, data):
    return -paddle.concat([log_probabilities(model, *x) for x in tiny.pieces(data)], 1).mean()


def plain_model(family, lora=False):
    model = tiny.class_of(family)(tiny.configure(family, fuse_rms_norm=False))
    return tiny.fill(family, tiny.adapted(model) if lora else model)


def trained(family, data, lora):
    model, losses, norms = plain_model(family, lora), [], []
    trainable = [p for p in model.parameters() if not p.stop_gradient]
    options = {"epsilon": EPSILON, "weight_decay": 0.0}
    clip = paddle.nn.ClipGradByGlobalNorm(CLIP)
    optimizer = paddle.optimizer.AdamW(RATE, parameters=trainable, grad_clip=clip, **options)
    before = preference(model).detach() if data == "preferences" else None
    for _ in range(STEPS):
        if before is None:
            loss = token_loss(model, data)
        else:
            loss = -paddle.nn.functional.log_sigmoid(BETA * (preference(model) - before)).mean()
        loss.backward()
        losses.append(loss.item())
        norms.append(sum((p.grad**2).sum().item() for p in trainable) ** 0.5)
        optimizer.step()
        optimizer.clear_grad()
    assert norms[0] > CLIP
    return losses, norms, {name: tiny.values(p) for name, p in tiny.named(model).items()}


def one_step(family, data):
    model = plain_model(family)
    loss = token_loss(model, data)
    loss.backward()
    return loss.item(), {name: tiny.values(p.grad) for name, p in tiny.named(model).items()}


def main(folder):
    problems = {r.problem for r in RECIPES.values()} | {(f, "packed", False) for f in tiny.FAMILIES}
    found = {problem: trained(*problem) for problem in problems}
    for family in tiny.FAMILIES:
        found |= {(family, data): one_step(family, data) for data in ("plain", "padded", "packed")}
    Path(folder, "results").write_bytes(pickle.dumps(found))


def _run(folder):
    environment = os.environ | ranks.variables()
    subprocess.run([sys.executable, __file__, folder], check=True, timeout=300, env=environment)


folder = ranks.once(ranks.SHARED / "plain-formers", _run)


@functools.cache
def plain():
    return pickle.loads((folder() / "results").read_bytes())


if __name__ == "__main__":
    main(sys.argv[1])
