"""A run in which each rank has state of its own, and a way to compare what it saves."""

import json
import random
import re

import meshes
import numpy as np
import paddle
from paddle import nn

import vendor_layers as vl
from vendor_layers import checkpoint, mpu


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = vl.Linear(4, 6), nn.BatchNorm1D(6), nn.Linear(6, 1)
        self.register_buffer("seen", paddle.zeros([1]))
        self.register_buffer("queue", paddle.zeros([70_000]))  # too large to copy on suspicion
        self.register_buffer("average", paddle.zeros([1]))

    def forward(self, x):
        self.seen = self.seen + x.sum()
        self.queue[:4] = x[0]
        return self.last(nn.functional.dropout(self.norm(self.first(x)), 0.3)).square().mean()


class Run:
    """`at(moment, step)` is called before each step's backward, in its update, and after that."""

    def __init__(self, at=lambda moment, step: None):
        mpu.model_parallel_manual_seed(1, per_data_rank=True)
        random.seed(meshes.ME)
        np.random.seed(meshes.ME)
        self.model, self.at, self.steps, self.position = Net(), at, 0, 0
        self.schedule = paddle.optimizer.lr.ExponentialDecay(0.1, 0.7)
        self.optimizer = paddle.optimizer.AdamW(self.schedule, parameters=self.model.parameters())
        self.scaler = meshes.scaler(incr_every_n_steps=2)
        self.reducer = mpu.GradientReducer(self.model)

    def rescue(self, folder):
        return checkpoint.rescue(folder, self.model, self.optimizer, scaler=self.scaler)

    def save(self, folder, wait=True):
        options = {"scaler": self.scaler, "extra": [self.steps, self.position], "wait": wait}
        checkpoint.save(folder, self.model, self.optimizer, **options)

    def load(self, folder):
        saved = checkpoint.load(folder, self.model, self.optimizer, scaler=self.scaler)
        self.steps, self.position = saved

    def step(self, updating):
        self.steps += 1
        self.position += random.randint(1, 9)
        loss = self.model(paddle.randn([3, 4]) + np.random.rand() + self.position / 10)
        self.at("forward", self.steps)
        self.scaler.scale(loss).backward()
        with updating([self.steps, self.position]):
            self.reducer.step(self.optimizer, max_norm=1.0, scaler=self.scaler)
            self.at("update", self.steps)
            self.schedule.step()
            self.model.average.add_(self.model.last.bias.detach())
        self.optimizer.clear_grad()
        self.at("end", self.steps)


def contents(folder):
    """Every byte of a checkpoint, without the random name of its subfolder."""
    manifest = json.loads(re.sub(r"shards-\w+/", "", (folder / "manifest.json").read_text()))
    (shards,) = folder.glob("shards-*")
    files = {path.name: path.read_bytes() for path in shards.iterdir()}
    return files | {"manifest": manifest | {"crc32": None}}
