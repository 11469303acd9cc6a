"""Recipes for PaddleNLP's trainers, with the options that upstream's configurations set.

As a script, this trains each recipe's plain form on one rank without vendor_layers, and writes the
starting weights and the results into the folder that it is given.
"""

import contextlib
import math
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import paddle
from paddlenlp import transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.trl import DPOTrainer
from paddlenlp.utils.log import logger

logger.set_level("ERROR")
STEPS, BATCH, LENGTH, VOCABULARY = 4, 4, 12, 32
# Heads of this width reach Ascend's rotary kernel.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "seq_length": LENGTH,
    "max_position_embeddings": 16,
    "initializer_range": 0.06,
    "use_cache": False,
    "tie_word_embeddings": False,
}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


@dataclass(frozen=True)
class Task:
    """What is trained. Every recipe for one task must give the same result."""

    family: str = "Llama"
    data: str = "plain"
    lora: bool = False
    fused: bool = False

    def __str__(self):
        return f"{self.family}-{self.data}" + "-lora" * self.lora + "-fused" * self.fused


@dataclass(frozen=True)
class Recipe:
    """How it is trained. With `row_indices`, documents are told apart by those and not a mask."""

    task: Task = Task()
    arguments: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    row_indices: bool = False
    resumes: bool = False

    @property
    def dtype(self):
        halves = {"bf16": "bfloat16", "fp16": "float16"}
        return next((dtype for key, dtype in halves.items() if key in self.arguments), "float32")


TENSOR, PIPELINE = {"tensor_parallel_degree": 2}, {"pipeline_parallel_degree": 2}
SEQUENCE = TENSOR | {"sequence_parallel": True}
STAGE_1 = {"sharding": "stage1", "sharding_parallel_degree": 2}
STAGE_2 = STAGE_1 | {"sharding": "stage2"}
STAGE_3 = STAGE_1 | {"sharding": "stage3"}
BF16 = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
FP16 = {"fp16": True, "fp16_opt_level": "O2", "amp_master_grad": True, "scale_loss": 256.0}
UNIFIED = {"unified_checkpoint": True}
OVERLAP = {"sharding_parallel_config": "split_param enable_stage1_overlap"}
FLASH = {"use_flash_attention": True}
FAST = FLASH | {"use_fused_rms_norm": True, "use_fused_rope": True}
PADDED, PACKED, DPO = (Task(data=data) for data in ("padded", "packed", "preferences"))
QWEN2, QWEN2_PADDED, QWEN2_PACKED = (Task("Qwen2", data) for data in ("plain", "padded", "packed"))
LORA, FUSED_LORA = Task(lora=True), Task(lora=True, fused=True)

RECIPES = {
    "Tensor and sequence parallel, recompute": [
        Recipe(task, SEQUENCE | {"recompute": True}) for task in (Task(), QWEN2)
    ],
    "Data parallel": [Recipe()],
    "bfloat16 O2, master gradients": [Recipe(Task(), SEQUENCE | BF16, FAST)],
    "float16 O2": [Recipe(Task(), TENSOR | FP16, FLASH)],
    "Sharding stage 1": [Recipe(Task(), STAGE_1)],
    "Sharding stage 2": [
        Recipe(Task(), STAGE_2),
        Recipe(Task(), STAGE_2 | BF16 | UNIFIED, resumes=True),
    ],
    "Sharding stage 3": [
        Recipe(Task(), STAGE_3 | BF16 | {"recompute": True}, resumes=True),
        Recipe(LORA, STAGE_3),
    ],
    "`split_param`, stage 1 overlap": [
        Recipe(Task(), STAGE_1 | OVERLAP | BF16 | UNIFIED, resumes=True),
        Recipe(Task(), STAGE_1 | {"sharding_parallel_config": "enable_stage1_tensor_fusion"}),
    ],
    "Pipeline": [
        Recipe(Task(), PIPELINE | BF16, FAST),
        Recipe(PADDED, PIPELINE),
        Recipe(PACKED, PIPELINE | {"recompute": True}, FLASH, row_indices=True),
        Recipe(QWEN2_PADDED, PIPELINE, FLASH),
    ],
    "`sep_parallel_degree` with padding or packing": [
        Recipe(PADDED, {"sep_parallel_degree": 2}),
        Recipe(PACKED, {"sep_parallel_degree": 2}, FLASH, row_indices=True),
    ],
    "LoRA, unfused": [Recipe(LORA, TENSOR | BF16)],
    "LoRA on fused layers, saved merged": [
        Recipe(FUSED_LORA, SEQUENCE),
        Recipe(FUSED_LORA, TENSOR | UNIFIED, resumes=True),
    ],
    "Flash attention with padding": [
        Recipe(task, TENSOR | BF16, FLASH) for task in (PADDED, QWEN2_PADDED)
    ],
    "Packing or DPO, dense mask": [Recipe(PACKED, TENSOR | BF16, FLASH), Recipe(DPO, TENSOR)],
    "`flash_mask`": [
        Recipe(task, TENSOR | BF16, FLASH, row_indices=True) for task in (PACKED, QWEN2_PACKED, DPO)
    ],
    "Fused rotary with DPO's positions": [Recipe(DPO, TENSOR, FAST, row_indices=True)],
    "Resume": [
        Recipe(Task(), TENSOR, resumes=True),
        Recipe(Task(), TENSOR | UNIFIED | BF16, resumes=True),
        Recipe(Task(), STAGE_1 | UNIFIED, resumes=True),
    ],
}


def row(number, kind, row_indices, is_flat):
    """Every row has as many labels as the others, so that each mean over rows is the same."""
    tokens = np.random.default_rng(number).integers(1, VOCABULARY, LENGTH + 1)
    ids, labels, order = tokens[:-1], tokens[1:].copy(), np.arange(LENGTH)
    if kind == "plain":
        return {"input_ids": ids, "labels": labels}
    cut = 3 + number % 3
    if kind == "padded":
        labels[:5] = -100
        return {
            "input_ids": ids,
            "labels": labels,
            "attention_mask": (order >= cut).astype("int64"),
        }
    if kind == "packed":
        ends, inputs = np.where(order < cut, cut, LENGTH), {"labels": labels}
        positions = np.where(order < cut, order, order - cut)
    else:  # a prompt, the chosen answer and the rejected one
        rejected = cut + 4
        is_chosen = (cut <= order) & (order < rejected)
        ends = np.where(is_chosen, rejected, LENGTH)
        positions = np.where(order < rejected, order, order - 4)
        inputs = {
            "chosen_labels": labels * is_chosen,
            "rejected_labels": labels * (order >= rejected),
            "response_indexs": np.array([0, cut, rejected, LENGTH]),
        }
    if row_indices:
        inputs["attn_mask_startend_row_indices"] = (ends if is_flat else ends[None]).astype("int32")
    else:
        inputs["attention_mask"] = ((order[:, None] >= order) & (order[:, None] < ends))[None]
    return inputs | {"input_ids": ids, "position_ids": positions}


def collate(rows):
    batch = {name: np.stack([each[name] for each in rows]) for name in rows[0]}
    if "response_indexs" in batch:
        batch["response_indexs"][:, 0] = range(len(rows))
    return batch


class Losses(TrainerCallback):
    def __init__(self):
        self.by_step = {}

    def on_log(self, args, state, control, logs=None, **_):
        if "loss" in logs:
            self.by_step[state.global_step] = logs["loss"]


def model_class(task, is_staged=False):
    return getattr(transformers, f"{task.family}ForCausalLM" + "Pipe" * is_staged)


def load(recipe, start, arguments):
    degree = max(arguments.tensor_parallel_degree, 1)
    config = model_class(recipe.task).config_class.from_pretrained(str(start / recipe.task.family))
    options = {
        "tensor_parallel_degree": degree,
        "tensor_parallel_rank": arguments.tensor_parallel_rank,
        "sep_parallel_degree": arguments.sep_parallel_degree,
        "sequence_parallel": arguments.sequence_parallel,
        "recompute": arguments.recompute,
        "dtype": recipe.dtype,
    }
    for name, value in (options | recipe.config | (FUSED if recipe.task.fused else {})).items():
        setattr(config, name, value)
    kind = model_class(recipe.task, arguments.pipeline_parallel_degree > 1)
    return kind.from_pretrained(str(start / recipe.task.family), config=config)


def train(recipe, start, output, device, resume=None, starting_fleet=contextlib.nullcontext):
    """Saves the trained weights in `output`, and returns the loss of each step."""
    axes = (f"{axis}_parallel_degree" for axis in ("tensor", "pipeline", "sep"))
    replicas = paddle.distributed.get_world_size() // math.prod(
        recipe.arguments.get(axis, 1) for axis in axes
    )
    with starting_fleet():
        arguments = TrainingArguments(
            str(output),
            device=device,
            do_train=True,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH // 2 // replicas,
            gradient_accumulation_steps=2,
            learning_rate=3e-3,
            adam_epsilon=1e-2,  # so that an update shows the size of its gradient
            max_grad_norm=1.0,
            logging_steps=1,
            save_strategy="steps" if recipe.resumes and not resume else "no",
            save_steps=STEPS // 2,
            remove_unused_columns=False,
            disable_tqdm=True,
            report_to=[],
            **recipe.arguments,
        )
    task, is_flat = recipe.task, arguments.sep_parallel_degree > 1
    # Each step takes all the rows, since each mesh shuffles them in another way.
    rows = [row(n, task.data, recipe.row_indices, is_flat) for n in range(BATCH)]
    losses = Losses()
    common = {"args": arguments, "train_dataset": rows, "data_collator": collate}
    with paddle.utils.unique_name.guard():
        model = load(recipe, start, arguments)
        if task.lora:
            settings = LoRAConfig.from_pretrained(str(start / str(task)))
            settings.dtype = recipe.dtype
            model = LoRAModel.from_pretrained(model, str(start / str(task)), lora_config=settings)
        if task.data == "preferences":
            preference = PreferenceOptions()
            reference = load(recipe, start, arguments)
            trainer = DPOTrainer(model, ref_model=reference, dpo_config=preference, **common)
        else:
            trainer = Trainer(model, **common)
        trainer.add_callback(losses)
        trainer.train(resume and str(resume))
        trainer.save_model(str(output / "final"), merge_tensor_parallel=True)
    return losses.by_step


@dataclass
class PreferenceOptions:
    beta: float = 0.1
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    pref_loss_ratio: float = 1.0
    sft_loss_ratio: float = 0.1
    ref_model_update_steps: int = -1
    reference_free: bool = False
    lora: bool = False


def saved_weights(folder):
    """Whole float32 arrays, read without PaddleNLP."""
    from safetensors.numpy import load_file

    found = {}
    for file in folder.glob("*.safetensors"):
        found |= load_file(file)
    for file in folder.glob("*.pdparams"):
        found |= paddle.load(str(file), return_numpy=True)
    found.pop("StructuredToParameterName@@", None)
    return {
        name: (x.astype("uint32") << 16).view("float32")
        if x.dtype == "uint16"
        else x.astype("float32")
        for name, x in found.items()
    }


def write_start(task, start):
    """The weights are exact in 16 bits, so that every dtype starts from the same ones."""
    paddle.seed(0)
    base, kind = start / task.family, model_class(task)
    if not base.exists():
        model = kind(kind.config_class(**SIZES))
        for parameter in model.parameters():
            parameter.set_value(parameter.astype("bfloat16").astype("float32"))
        model.save_pretrained(str(base))
    if task.lora:
        model = load(Recipe(task), start, TrainingArguments(str(start), device="cpu"))
        model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=4, lora_alpha=8))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.set_value(paddle.randint(-8, 8, parameter.shape).astype("float32") / 128)
        model.save_pretrained(str(start / str(task)))


def write_plain_results(start):
    results = {}
    DPOTrainer._wrap_ref_model = lambda self, model: model  # its own fails in one process
    for task in dict.fromkeys(recipe.task for group in RECIPES.values() for recipe in group):
        write_start(task, start)
        losses = train(Recipe(task), start, start / "plain" / str(task), "cpu")
        before = saved_weights(start / (str(task) if task.lora else task.family))
        results[str(task)] = losses, before, saved_weights(start / "plain" / str(task) / "final")
    (start / "results.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    write_plain_results(Path(sys.argv[1]))
    assert "vendor_layers.integrations" not in sys.modules
