"""Train the example Llama on the bytes of a text file.

    vendor-layers run --ranks 2 examples/train.py book.txt --steps 200 --sequence-parallel

The losses are the same at every degree, for one --seed and --batch.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import paddle
from llama import Config, Llama
from tqdm import tqdm

from vendor_layers import checkpoint, matmul_precision, mpu


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="the file to learn")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step, over all ranks")
    parser.add_argument("--length", type=int, default=64, help="bytes in a sequence")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tensor", type=int, help="the tensor degree (default: all the ranks)")
    parser.add_argument("--sequence-parallel", action="store_true")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--load", type=Path, metavar="FOLDER", help="start from this checkpoint")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write a checkpoint at the end")
    parser.add_argument("--losses", type=Path, metavar="FILE", help="write the losses as JSON")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1.")
    if not arguments.text.is_file() or arguments.text.stat().st_size <= arguments.length:
        parser.error(f"{arguments.text} must be a file of more than {arguments.length} bytes.")
    ranks = paddle.distributed.get_world_size()
    arguments.tensor = arguments.tensor or ranks
    if arguments.batch * arguments.tensor % ranks:
        parser.error(f"The data ranks, {ranks} / --tensor, must divide --batch.")
    return arguments


def batches(text: bytes, size: int, length: int, seed: int) -> Iterator[paddle.Tensor]:
    """This data rank's share of each batch, with one more byte in a row for the last target."""
    data, random = np.frombuffer(text, np.uint8), np.random.default_rng(seed)
    while True:
        starts = random.integers(0, len(data) - length, size)
        mine = np.split(starts, mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()]
        yield paddle.to_tensor(data[mine[:, None] + np.arange(length + 1)].astype("int64"))


def main() -> None:
    arguments = parse_arguments()
    mpu.initialize_model_parallel(arguments.tensor)
    mpu.model_parallel_manual_seed(arguments.seed, per_data_rank=True)
    model = Llama(
        Config(sequence_parallel=arguments.sequence_parallel, recompute=arguments.recompute)
    )
    optimizer = paddle.optimizer.AdamW(2e-3, epsilon=1e-6, parameters=model.parameters())
    if arguments.load:
        checkpoint.load(arguments.load, model, optimizer)
    reducer = mpu.GradientReducer(model)

    is_first = paddle.distributed.get_rank() == 0
    data = batches(arguments.text.read_bytes(), arguments.batch, arguments.length, arguments.seed)
    losses = []
    for _ in (progress := tqdm(range(arguments.steps), unit="step", disable=not is_first)):
        rows = next(data)
        with matmul_precision(arguments.precision):
            loss = model(rows[:, :-1], rows[:, 1:])
        loss.backward()
        reducer.step(optimizer, max_norm=1.0)
        optimizer.clear_grad()
        replicas = mpu.get_data_parallel_group()
        total = mpu.reduce_from_tensor_model_parallel_region(loss.detach(), replicas)
        losses.append(float(total) / replicas.nranks)
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)

    if arguments.save:
        checkpoint.save(arguments.save, model, optimizer)
    if arguments.losses and is_first:
        arguments.losses.write_text(json.dumps(losses))


if __name__ == "__main__":
    main()
