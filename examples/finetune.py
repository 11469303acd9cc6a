"""Fine-tune a Hugging Face Llama on a text file with LoRA or QLoRA, split over all the ranks.

    vendor-layers run --ranks 3 examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt

It writes `adapter` for peft and `merged` for transformers. `sample.npz` has some `ids` and the
`logits` that follow them here, with which to check whatever serves the model.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import paddle
from llama import Config, Llama
from published import folder_of
from tokenizers import Tokenizer
from tqdm import tqdm

import vendor_layers as vl
from vendor_layers import checkpoint, lora, mpu

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def parse_arguments() -> tuple[argparse.Namespace, str]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("text", type=Path, help="the file to learn")
    parser.add_argument("--out", type=Path, default=Path("tuned"), metavar="FOLDER")
    parser.add_argument("--quantize", choices=["bfloat16", "int8", "nf4"], help="the frozen base")
    parser.add_argument("--targets", nargs="+", default=TARGETS, metavar="NAME")
    parser.add_argument("--rank", type=int, default=8, help="of the adapters")
    parser.add_argument("--alpha", type=float, default=16)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--encoding", default="utf-8-sig", help="of the text; UTF-8 by default")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1.")
    try:
        return arguments, arguments.text.read_text(arguments.encoding)
    except OSError as error:
        parser.error(f"Cannot read {arguments.text}: {error.strerror}.")
    except (UnicodeError, LookupError) as error:
        parser.error(f"Cannot read {arguments.text}: {error}. Name its encoding with --encoding.")


def load(folder: Path, kind: str | None) -> Llama:
    """Quantised weights are made as they are read, so the float32 ones are never all held."""
    with paddle.LazyGuard():
        model = Llama(Config.from_folder(folder))
    checkpoint.load(folder, vl.quantize(model, kind) if kind else model)
    return model


def main() -> None:
    arguments, text = parse_arguments()
    folder, out = folder_of(arguments.model), arguments.out
    tokens = np.array(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)
    if (length := min(arguments.length, len(tokens) - 1)) < 1:
        raise SystemExit(f"{arguments.text} must hold at least two tokens.")
    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    mpu.model_parallel_manual_seed(arguments.seed)
    model = load(folder, arguments.quantize)
    lora.attach(model, arguments.targets, arguments.rank, arguments.alpha)
    optimizer = paddle.optimizer.AdamW(arguments.learning_rate, parameters=model.parameters())
    reducer = mpu.GradientReducer(model)

    is_first, order = paddle.distributed.get_rank() == 0, np.random.default_rng(arguments.seed)
    for _ in (progress := tqdm(range(arguments.steps), unit="step", disable=not is_first)):
        starts = order.integers(0, len(tokens) - length, arguments.batch)
        rows = paddle.to_tensor(tokens[starts[:, None] + np.arange(length + 1)])
        loss = model(rows[:, :-1], rows[:, 1:])
        loss.backward()
        reducer.step(optimizer, max_norm=1.0)
        optimizer.clear_grad()
        progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)

    lora.save(out / "adapter", model, base_model=arguments.model, task_type="CAUSAL_LM")
    checkpoint.export(out / "merged", model, like=folder)
    ids = tokens[: min(length, 16)].tolist()
    logits = model.next_logits(ids, None)
    if is_first:
        np.savez(out / "sample.npz", ids=ids, logits=logits)
        print(f"Wrote {out / 'adapter'} and {out / 'merged'}.")


if __name__ == "__main__":
    main()
