"""Runs PaddleNLP's Trainer: five steps at degree 2, or the last two from a resharded checkpoint."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddlenlp import transformers
from paddlenlp.trainer import Trainer, TrainingArguments

from vendor_layers import checkpoint

FOLDER = Path(sys.argv[1])
DEGREE, RANK = paddle.distributed.get_world_size(), paddle.distributed.get_rank()
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
MODELS = {
    "llama-fused": ("Llama", FUSED),
    # Its embedding and head are split at degree 2, and whole at degree 4.
    "llama": ("Llama", {"vocab_size": 30}),
    "qwen2-fused": ("Qwen2", FUSED),
    "qwen2-tied": ("Qwen2", {"tie_word_embeddings": True}),
}
DATA = [
    {"input_ids": r[:-1], "labels": r[1:]}
    for r in np.random.default_rng(0).integers(1, 30, (16, 9))
]


class Recording(Trainer):
    def _get_train_sampler(self):
        # Trainer shuffles one way in one process, and another way in several.
        return paddle.io.BatchSampler(self.train_dataset, batch_size=2)

    def training_step(self, *arguments, **options):
        loss = super().training_step(*arguments, **options)
        self.losses.append(float(loss))
        return loss


def build(family, options):
    config = getattr(transformers, f"{family}Config")(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        initializer_range=0.2,
        tensor_parallel_degree=DEGREE,
        tensor_parallel_rank=RANK,
    )
    config.update(options)  # the constructor resets the fuse flags
    return getattr(transformers, f"{family}ForCausalLM")(config)


def first_loss(model):
    model.eval()
    return float(model(**{key: paddle.to_tensor(row[None]) for key, row in DATA[0].items()})[0])


arguments = TrainingArguments(
    output_dir=str(FOLDER / "output"),
    device="cpu",
    tensor_parallel_degree=DEGREE,
    max_steps=5,
    save_steps=3,
    learning_rate=0.02,
    adam_epsilon=1e-5,
    per_device_train_batch_size=2,
    report_to=[],
    disable_tqdm=True,
)
results = {}
for name, (family, options) in MODELS.items():
    arguments.output_dir = str(FOLDER / name / f"run-{DEGREE}")
    with paddle.utils.unique_name.guard():  # generated names start again, as in a new process
        model = build(family, options)
        trainer = Recording(model=model, args=arguments, train_dataset=DATA)
        trainer.losses = []
        trainer.train(None if DEGREE == 2 else str(FOLDER / name / f"resharded-{DEGREE}"))
    if DEGREE == 2:
        checkpoint.save(FOLDER / name / "ours", model)
    else:
        checkpoint.load(FOLDER / name / "ours", model := build(family, options))
    results[name] = {"trainer": trainer.losses, "ours": first_loss(model)}
if RANK == 0:
    (FOLDER / f"{DEGREE}.json").write_text(json.dumps(results))
