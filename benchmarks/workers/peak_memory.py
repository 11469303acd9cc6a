"""The emulator's count of memory in the steps that `finetune` takes, on random weights.

Its argument is a JSON list of cases, each the words of a `vendor-layers memory` command.
tests/footprint uses `measure` too.
"""

import gc
import json
import sys
import warnings

import numpy as np
import paddle
from paddle.distributed import sharding

import vendor_layers as vl
from vendor_layers import cli, lora, models, mpu, offload
from vendor_layers.cli.memory import run_of
from vendor_layers.finetuning.training import start_mesh
from vendor_layers.footprint.ranks import Estimate
from vendor_layers.testing import emulator


def settled():
    paddle.device.synchronize()
    for _ in range(3):  # a sharded model's parameters outlive it by one collection
        gc.collect()
    paddle.ones([1])  # Paddle now frees what it held back for collectives
    return emulator.memory_allocated()


def build(run):
    recipe, execution = run.recipe, run.execution
    options = {"sequence_parallel": execution.sequence_parallel, "recompute": execution.recompute}
    model = models.CausalLM(run.config, **options)
    if recipe.quantize:
        vl.quantize(model, recipe.quantize)
    if not recipe.full:
        names = recipe.lora_targets
        targets = names.split(",") if "," in names else names
        lora.attach(model, targets, recipe.lora_r, dropout=recipe.lora_dropout)
    model.train()
    return model


def measure(run):
    """This rank's bytes between two steps, and its peak in the second."""
    mpu.destroy_model_parallel()
    start_mesh(run.execution)
    mpu.model_parallel_manual_seed(0)
    before = settled()
    paddle.set_default_dtype(run.precision)
    try:
        model = build(run)
        trained = [p for p in model.parameters() if not p.stop_gradient]
        optimizer = paddle.optimizer.AdamW(1e-5, parameters=trained, multi_precision=True)
        if level := run.execution.sharding:
            _, optimizer, _ = sharding.group_sharded_parallel(model, optimizer, level)
        if run.execution.offload_optimizer:
            offload.optimizer_state(optimizer)
        if run.execution.offload_activations:
            offload.activations(model.model.layers)
        reducer = mpu.GradientReducer(model, overlap=not level)
        draws = np.random.default_rng(mpu.get_data_parallel_rank())
        ids = draws.integers(0, run.config.vocab_size, [run.micro_batches, run.rows, run.length])
        for _ in range(2):
            resting = settled() - before
            emulator.reset_max_memory_allocated()
            model.forward_backward([(rows, rows, np.ones_like(rows)) for rows in ids])
            reducer.step(optimizer, max_norm=1e-3)
            optimizer.clear_grad()
    finally:
        paddle.set_default_dtype("float32")
    return resting, emulator.max_memory_allocated() - before


def main():
    warnings.simplefilter("ignore")
    results = []
    for words in json.loads(sys.argv[1]):
        run = run_of(cli._parse(["memory", *words]))
        own = measure(run)
        found = [own] if run.execution.world == 1 else []
        if not found:
            paddle.distributed.all_gather_object(found, own)
        pairs = zip(found, Estimate(run).ranks(), strict=True)
        results.append([[*measured, sum(each[:3]), each.peak] for measured, each in pairs])
        print(*words, results[-1], file=sys.stderr)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
