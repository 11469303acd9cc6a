"""Train the example Llama on the bytes of a text file.

    vendor-layers run --ranks 2 examples/train.py book.txt --steps 200 --sequence-parallel

Without --dropout, the losses are the same at every degree, for one --seed and --batch. With
`--save run --save-every 50 --resume`, the same command carries a stopped or killed run on.
"""

from __future__ import annotations

import argparse
import json
import signal
import threading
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
    parser.add_argument("--dropout", type=float, default=0.0, metavar="P")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="float16 needs an accelerator, and uses a loss scaler",
    )
    parser.add_argument("--load", type=Path, metavar="FOLDER", help="start from this checkpoint")
    parser.add_argument(
        "--save", type=Path, metavar="FOLDER", help="save at the end and on SIGTERM"
    )
    parser.add_argument("--save-every", type=int, metavar="N", help="save after every N steps too")
    parser.add_argument("--resume", action="store_true", help="go on from --save, if it is there")
    parser.add_argument("--losses", type=Path, metavar="FILE", help="write the losses as JSON")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1.")
    if (arguments.resume or arguments.save_every) and not arguments.save:
        parser.error("--resume and --save-every need --save.")
    if arguments.precision == "float16" and paddle.get_device() == "cpu":
        parser.error("--precision float16 needs an accelerator. Use bfloat16 on a CPU.")
    if not arguments.text.is_file() or arguments.text.stat().st_size <= arguments.length:
        parser.error(f"{arguments.text} must be a file of more than {arguments.length} bytes.")
    ranks = paddle.distributed.get_world_size()
    arguments.tensor = arguments.tensor or ranks
    if arguments.batch * arguments.tensor % ranks:
        parser.error(f"The data ranks, {ranks} / --tensor, must divide --batch.")
    return arguments


def batch(text: np.ndarray, size: int, length: int, order: np.random.Generator) -> paddle.Tensor:
    """This data rank's share of a batch, with one more byte in a row for the last target."""
    starts = order.integers(0, len(text) - length, size)
    mine = np.split(starts, mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()]
    return paddle.to_tensor(text[mine[:, None] + np.arange(length + 1)].astype("int64"))


def mean_over_data_ranks(loss: paddle.Tensor) -> float:
    replicas = mpu.get_data_parallel_group()
    total = mpu.reduce_from_tensor_model_parallel_region(loss.detach(), replicas)
    return float(total) / replicas.nranks


def on_any_rank(condition: bool) -> bool:
    """A signal reaches the ranks at different moments, and all must stop after the same step."""
    count = paddle.full([1], condition, "float32")
    for group in (mpu.get_tensor_model_parallel_group(), mpu.get_data_parallel_group()):
        count = mpu.reduce_from_tensor_model_parallel_region(count, group)
    return bool(count)


def main() -> None:
    arguments = parse_arguments()
    told_to_stop = threading.Event()
    if arguments.save:
        signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
    mpu.initialize_model_parallel(arguments.tensor)
    mpu.model_parallel_manual_seed(arguments.seed, per_data_rank=True)
    choices = ("sequence_parallel", "recompute", "dropout")
    model = Llama(Config(**{name: getattr(arguments, name) for name in choices}))
    optimizer = paddle.optimizer.AdamW(2e-3, epsilon=1e-6, parameters=model.parameters())
    is_half = arguments.precision == "float16"
    scaler = paddle.amp.GradScaler(enable=is_half)
    text = np.fromfile(arguments.text, np.uint8)
    order, losses = np.random.default_rng(arguments.seed), []

    if arguments.resume and checkpoint.exists(arguments.save):
        saved = checkpoint.load(
            arguments.save, model, optimizer, scaler=scaler, restore_random=True
        )
        order.bit_generator.state, losses = saved["order"], saved["losses"]
    elif arguments.load:
        checkpoint.load(arguments.load, model, optimizer)
    reducer = mpu.GradientReducer(model)

    def save(wait: bool) -> None:
        extra = {"order": order.bit_generator.state, "losses": losses}
        checkpoint.save(arguments.save, model, optimizer, scaler=scaler, extra=extra, wait=wait)

    is_first, steps = paddle.distributed.get_rank() == 0, range(len(losses), arguments.steps)
    progress = tqdm(steps, total=steps.stop, initial=steps.start, unit="step", disable=not is_first)
    for _ in progress:
        rows = batch(text, arguments.batch, arguments.length, order)
        with paddle.amp.auto_cast() if is_half else matmul_precision(arguments.precision):
            loss = model(rows[:, :-1], rows[:, 1:])
        scaler.scale(loss).backward()
        reducer.step(optimizer, max_norm=1.0, scaler=scaler)
        optimizer.clear_grad()
        losses.append(mean_over_data_ranks(loss))
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
        if arguments.save and on_any_rank(told_to_stop.is_set()):
            break
        if arguments.save_every and len(losses) % arguments.save_every == 0:
            save(wait=False)

    if arguments.save:
        save(wait=True)
    if arguments.losses and is_first:
        arguments.losses.write_text(json.dumps(losses))


if __name__ == "__main__":
    main()
