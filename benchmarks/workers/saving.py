"""How long a save of SmolLM2 with AdamW holds training up: blocking, and in the background."""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import paddle

from vendor_layers import checkpoint, models, mpu

ROUNDS = 5


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main(source: Path, folder: Path) -> None:
    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    model = models.from_pretrained(source)
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())
    reducer, ids = mpu.GradientReducer(model), paddle.arange(256).reshape([1, -1])

    def step() -> None:
        model(ids, ids).backward()
        reducer.step(optimizer)
        optimizer.clear_grad()

    step()
    checkpoint.save(folder, model, optimizer)
    times = defaultdict(list)
    for _ in range(ROUNDS):
        times["blocking save"].append(seconds(lambda: checkpoint.save(folder, model, optimizer)))
        times["a step alone"].append(seconds(step))
        times["background save, until it returns"].append(
            seconds(lambda: checkpoint.save(folder, model, optimizer, wait=False))
        )
        times["a step beside it"].append(seconds(step))
        assert checkpoint.exists(folder)  # which waits for it
    print(json.dumps({name: statistics.median(values) for name, values in times.items()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
