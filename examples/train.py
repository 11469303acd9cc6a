"""Train a small Llama from scratch on the bytes of a text file.

    vendor-layers run --ranks 2 examples/train.py book.txt --steps 200 --sequence-parallel
    vendor-layers run --ranks 4 examples/train.py book.txt --pipeline 2 --context 2

Without --dropout, the losses are the same on every mesh, for one --seed and --batch (and with
--experts, one --micro-batches). With `--save run --save-every 50 --resume`, the same command
carries a stopped or killed run on.
"""

from __future__ import annotations

import argparse
import json
import signal
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import paddle
from tqdm import tqdm

from vendor_layers import VendorLayersError, checkpoint, matmul_precision, models, mpu


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="the file to learn")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step, over all ranks")
    parser.add_argument("--length", type=int, default=64, help="bytes in a sequence")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument(
        "--experts", type=int, default=0, help="in each layer (default: a plain MLP)"
    )
    parser.add_argument("--micro-batches", type=int, default=1, help="parts of a step's batch")
    mesh = parser.add_argument_group("the mesh", "Ranks that these leave over are data-parallel.")
    mesh.add_argument("--tensor", type=int, help="default: the ranks that the other axes leave")
    mesh.add_argument("--tp-x", type=int, help="2-D layers; --tensor is --tp-x times --tp-y")
    mesh.add_argument("--tp-y", type=int)
    mesh.add_argument("--pipeline", type=int, default=1, help="stages")
    mesh.add_argument("--virtual-stages", type=int, default=1, help="interleaved, on each rank")
    mesh.add_argument("--context", type=int, default=1, help="ranks that share a sequence")
    mesh.add_argument("--expert-parallel", type=int, default=1, help="ranks that share the experts")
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
    arguments = parser.parse_args(words)
    for name, value in vars(arguments).items():
        least = 0 if name in ("seed", "experts", "save_every") else 1
        if type(value) is int and value < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}.")
    if (arguments.resume or arguments.save_every) and not arguments.save:
        parser.error("--resume and --save-every need --save.")
    if arguments.precision == "float16" and paddle.get_device() == "cpu":
        parser.error("--precision float16 needs an accelerator. Use bfloat16 on a CPU.")
    if not arguments.text.is_file() or arguments.text.stat().st_size <= arguments.length:
        parser.error(f"{arguments.text} must be a file of more than {arguments.length} bytes.")
    if arguments.experts < 2 and (arguments.experts or arguments.expert_parallel > 1):
        parser.error("A token goes to two experts, so give --experts 2 or more.")
    if arguments.sequence_parallel and (arguments.tp_x or arguments.tp_y):
        parser.error("The 2-D layers split the sequence already. Leave --sequence-parallel out.")
    if arguments.length < max(2, arguments.context * (arguments.tp_y or 1)):
        parser.error("--length must be 2 or more, and at least --context times --tp-y.")
    if arguments.pipeline * arguments.virtual_stages > arguments.layers + 2:
        parser.error(f"{arguments.layers} --layers make {arguments.layers + 2} stages at most.")
    try:
        start_mesh(arguments)
    except VendorLayersError as error:
        parser.error(str(error))
    if arguments.batch % (arguments.micro_batches * mpu.get_data_parallel_world_size()):
        data = mpu.get_data_parallel_world_size()
        parser.error(f"--micro-batches times the {data} data rank(s) must divide --batch.")
    return arguments


def start_mesh(arguments: argparse.Namespace) -> None:
    others = arguments.pipeline * arguments.context * arguments.expert_parallel
    x, y, left = arguments.tp_x, arguments.tp_y, paddle.distributed.get_world_size() // others
    mpu.initialize_model_parallel(
        arguments.tensor or (x * y if x and y else max(left, x or y or 1)),
        arguments.pipeline,
        arguments.virtual_stages,
        context_parallel_size=arguments.context,
        expert_parallel_size=arguments.expert_parallel,
        tp_x=x,
        tp_y=y,
    )


def batch(text: np.ndarray, arguments: argparse.Namespace, order: np.random.Generator) -> list:
    """This data rank's rows of each micro-batch, as ids and as labels, which the model shifts."""
    starts = order.integers(0, len(text) - arguments.length, arguments.batch)
    starts = starts.reshape(arguments.micro_batches, mpu.get_data_parallel_world_size(), -1)
    mine = starts[:, mpu.get_data_parallel_rank(), :, None]
    return [(ids, ids) for ids in text[mine + np.arange(arguments.length)]]


def on_any_rank(condition: bool) -> bool:
    """A signal reaches the ranks at different moments, and all must stop after the same step."""
    count = paddle.full([1], condition, "float32")
    groups = mpu.get_model_parallel_group(), mpu.get_context_parallel_group()
    for group in (*groups, mpu.get_data_parallel_group()):
        count = mpu.reduce_from_tensor_model_parallel_region(count, group)
    return bool(count)


def main(words: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(words)
    told_to_stop = threading.Event()
    if arguments.save:
        signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
    mpu.model_parallel_manual_seed(arguments.seed)
    config = models.Config(
        vocab_size=259,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=arguments.layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        residual_dropout=arguments.dropout,
        num_experts=arguments.experts,
        router_aux_loss_coef=0.005,
    )
    model = models.CausalLM(
        config, sequence_parallel=arguments.sequence_parallel, recompute=arguments.recompute
    )
    optimizer = paddle.optimizer.AdamW(2e-3, epsilon=1e-6, parameters=model.parameters())
    is_half = arguments.precision == "float16"
    scaler = paddle.amp.GradScaler(enable=is_half)
    text = np.fromfile(arguments.text, np.uint8)
    order, losses = np.random.default_rng(arguments.seed), []

    if arguments.resume and checkpoint.exists(arguments.save):
        saved = checkpoint.load(arguments.save, model, optimizer, scaler=scaler)
        order.bit_generator.state, losses = saved["order"], saved["losses"]
    elif arguments.load:
        checkpoint.load(arguments.load, model, optimizer)
    reducer = mpu.GradientReducer(model)

    def extra() -> dict:
        return {"order": order.bit_generator.state, "losses": losses}

    def save(wait: bool) -> None:
        checkpoint.save(arguments.save, model, optimizer, scaler=scaler, extra=extra(), wait=wait)

    is_first, steps = paddle.distributed.get_rank() == 0, range(len(losses), arguments.steps)
    progress = tqdm(steps, total=steps.stop, initial=steps.start, unit="step", disable=not is_first)
    # If a rank dies, the others save the last finished step.
    rescue = arguments.save and checkpoint.rescue(arguments.save, model, optimizer, scaler=scaler)
    with rescue or nullcontext():
        for _ in progress:
            rows = batch(text, arguments, order)
            with paddle.amp.auto_cast() if is_half else matmul_precision(arguments.precision):
                losses.append(model.forward_backward(rows, scaler).item())
            with rescue.updating(extra()) if rescue else nullcontext():
                reducer.step(optimizer, max_norm=1.0, scaler=scaler)
            optimizer.clear_grad()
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
