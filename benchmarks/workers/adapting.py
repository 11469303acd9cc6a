"""SmolLM2 in some form, "ours" or "peft": its memory, its perplexity, and a step of LoRA."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from timing import forget_peak, peak_bytes, resident_bytes, serve
from tokenizers import Tokenizer

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Tasks = dict[str, Callable[[], object]]


def passages(folder: Path) -> np.ndarray:
    """Eight of 513 tokens, from Python's own language reference."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    encoded = (tokenizer.encode(topics[name]).ids for name in sorted(topics))
    return np.array([ids[:513] for ids in encoded if len(ids) > 512][:8])


def perplexity(loss_of: Callable[[np.ndarray], float], rows: np.ndarray) -> float:
    return math.exp(np.mean([loss_of(row[None]) for row in rows]))


def ours(folder: Path, kind: str | None, rows: np.ndarray) -> Tasks:
    import paddle
    from paddle.nn.functional import cross_entropy

    from vendor_layers import checkpoint, lora, models, mpu, quantize
    from vendor_layers.models.whole_decoder import cached_texts

    first, second = (models.CausalLM(models.Config(259, 128, 352, 2, 4, 2)) for _ in range(2))
    checkpoint.load(first.state_dict(), quantize(second, "nf4"), transpose=False)  # imports
    before = resident_bytes()
    forget_peak()
    model = models.from_pretrained(folder, kind)
    memory = {"held": resident_bytes() - before, "loading": peak_bytes() - before}
    lora.attach(model, TARGETS, 8, 16)
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
    reducer = mpu.GradientReducer(model)

    def loss_of(batch: np.ndarray) -> paddle.Tensor:
        return model(batch, batch)

    def step() -> None:
        loss_of(rows[:1]).backward()
        reducer.step(optimizer, max_norm=1.0)
        optimizer.clear_grad()

    def in_generate() -> float:
        """On the logits that `generate` would choose from, a token at a time."""
        reader, losses = cached_texts(model.config, model.model, model.lm_head), []
        for end in range(1, rows.shape[1]):
            logits, _ = reader.next_logits(rows[:, :end].tolist(), range(len(rows)))
            losses.append(cross_entropy(logits, paddle.to_tensor(rows[:, end])).item())
        return math.exp(np.mean(losses))

    measure = paddle.no_grad()(lambda batch: loss_of(batch).item())
    tasks = {"perplexity": lambda: perplexity(measure, rows), "perplexity in generate": in_generate}
    return tasks | {"memory": lambda: memory, "step": step}


def peft(folder: Path, kind: str | None, rows: np.ndarray) -> Tasks:
    import torch
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in (weight for weight in model.parameters() if kind and weight.ndim == 2):
        weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type=kind))
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)

    def loss_of(batch: np.ndarray) -> torch.Tensor:
        ids = torch.tensor(batch)
        logits = model(ids[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    def step() -> None:
        loss_of(rows[:1]).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    measure = torch.no_grad()(lambda batch: loss_of(batch).item())
    return {"perplexity": lambda: perplexity(measure, rows), "step": step}


if __name__ == "__main__":
    build, source = {"ours": ours, "peft": peft}[sys.argv[1]], Path(sys.argv[2])
    serve(build(source, None if sys.argv[3] == "float32" else sys.argv[3], passages(source)))
