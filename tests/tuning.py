"""A tiny published folder whose tokens are bytes, and `finetune` without a launch."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from vendor_layers import cli
from vendor_layers.cli import finetune
from vendor_layers.finetuning import losses, packing

tokenizers = pytest.importorskip("tokenizers")
SPECIAL = ["<s>", "</s>", "<|end|>"]
START, END = 0, 1
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "tie_word_embeddings": True,
    "vocab_size": 300,
    "hidden_size": 24,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
WORDS = ["the", "keeper", "lit", "a", "lamp", "über", "灯塔", "at", "dusk.\n", "  "]


def prose(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def write_tokenizer(folder, template=None):
    """With the truncation and padding that people leave in theirs."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = bytewise, tokenizers.decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": bytewise.alphabet()}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=290, show_progress=False, **options)
    tokenizer.train_from_iterator([prose(200)], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", START)]
    )
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_model(folder, template=None, **changes):
    folder.mkdir()
    write_tokenizer(folder, template)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    block = {"input_layernorm": [24], "post_attention_layernorm": [24], "mlp.down_proj": [24, 16]}
    block |= {f"mlp.{name}_proj": [16, 24] for name in ("gate", "up")}
    block |= {f"self_attn.{name}_proj": [24 if name in "qo" else 8, 24] for name in "qkvo"}
    shapes = {f"layers.{n}.{name}": shape for n in range(2) for name, shape in block.items()}
    shapes |= {"embed_tokens": [300, 24], "norm": [24]}
    draws = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": draws.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def job_of(model, data, out, options=""):
    words = ["finetune", str(model), str(data), "--out", str(out), *options.split()]
    job = finetune.job_of(cli._parse(words))
    job.check()
    return job


def packed(model, data, out, options=""):
    """The pieces of the training rows and of the held-out ones, as lists of ids and of labels."""
    job, found = job_of(model, data, out, options), []
    with job.output.opened():
        job.prepare(restart=False)
        for split in (packing.TRAINING, packing.HELD_OUT):
            rows, pieces = packing.Rows(job.output.rows, split), []
            for row in range(len(rows)):
                ((ids, labels, segments),) = rows.micro_batches([row], 1, 0, 1)
                assert (labels[segments == 0] == -100).all()
                masks = (segments == number for number in range(1, segments.max() + 1))
                pieces += [(ids[mask].tolist(), labels[mask].tolist()) for mask in masks]
            found.append(pieces)
    return found


def trained(model, data, out, options="", must_stop=bool):
    """In this process, on one rank. Returns the log, or None if the run was stopped."""
    from vendor_layers.finetuning.training import Training

    job = job_of(model, data, out, options)
    with job.output.opened():
        if not Training(job.prepare("--restart" in options)).run(must_stop):
            return None
        job.publish()
    return losses.read(out / "losses.jsonl")


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
