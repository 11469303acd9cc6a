"""A data-parallel run for benchmarks/kills.py. Its last start compares it with an unbroken one."""

import json
import os
import random
import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import paddle
from paddle import nn

import vendor_layers as vl
from vendor_layers import checkpoint, mpu

FOLDER, KILLS = Path(sys.argv[1]), int(sys.argv[2])
START, RANK = int(os.environ["VENDOR_LAYERS_RESTART"]), paddle.distributed.get_rank()
WIDTH, SAVE_EVERY = 256, 12
LOG = os.open(FOLDER / f"{START}-{RANK}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def note(*event):
    os.write(LOG, json.dumps(event).encode() + b"\n")


class Run:
    """Each rank has its own dropout masks, batch-norm statistics and position in the data."""

    def __init__(self):
        mpu.model_parallel_manual_seed(0, per_data_rank=True)
        random.seed(RANK)
        layers = vl.Linear(WIDTH, WIDTH), nn.BatchNorm1D(WIDTH), nn.Tanh(), nn.Dropout(0.1)
        self.model = nn.Sequential(*layers, vl.Linear(WIDTH, WIDTH))
        self.schedule = paddle.optimizer.lr.ExponentialDecay(0.01, 0.99)
        self.optimizer = paddle.optimizer.AdamW(self.schedule, parameters=self.model.parameters())
        self.steps = self.position = 0

    def step(self, updating=nullcontext, note=lambda *_: None):
        note("forward or backward", self.steps)
        self.position += random.randint(1, 9)
        x = paddle.randn([64, WIDTH])
        (self.model(x) - paddle.sin(x + self.position)).square().mean().backward()
        note("the update", self.steps)
        with updating([self.steps + 1, self.position]):
            self.optimizer.step()
            self.schedule.step()
        self.steps += 1
        note("between steps", self.steps)
        self.optimizer.clear_grad()

    def bits(self):
        tensors = self.model.state_dict().values()
        return [x.numpy().tobytes() for x in tensors], self.position, self.schedule()


def cost_of_a_step(rescue):
    times = []
    for _ in range(200):
        began = time.perf_counter()
        with rescue.updating([0, 0]):
            pass
        times.append(time.perf_counter() - began)
    return statistics.median(times)


mpu.initialize_model_parallel(1)
run, path = Run(), FOLDER / "checkpoint"
if checkpoint.exists(path):
    run.steps, run.position = checkpoint.load(path, run.model, run.optimizer)
last = run.steps + 5
with checkpoint.rescue(path, run.model, run.optimizer) as rescue:
    note("the start", run.steps, os.getpid())
    while START < KILLS or run.steps < last:
        run.step(rescue.updating, note)
        if run.steps % SAVE_EVERY == 0:
            note("a save", run.steps)
            extra, waits = [run.steps, run.position], run.steps % (2 * SAVE_EVERY) == 0
            checkpoint.save(path, run.model, run.optimizer, extra=extra, wait=waits)
    cost = cost_of_a_step(rescue)
unbroken = Run()
while unbroken.steps < last:
    unbroken.step()
note("the end", last, unbroken.bits() == run.bits(), cost)
