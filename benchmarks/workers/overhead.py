"""Our layers beside Paddle's own on the emulated device, on tiny inputs."""

from __future__ import annotations

import functools
import json
import os
import statistics
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace

import paddle
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils

import vendor_layers as vl
from vendor_layers import toolkit

COLUMN, ROW = {"has_bias": True, "gather_output": False}, {"input_is_parallel": True}
LAYERS = {
    "Linear": (paddle.nn, {}),
    "ColumnParallelLinear": (meta_parallel, COLUMN),
    "RowParallelLinear": (meta_parallel, ROW),
    "ColumnSequenceParallelLinear": (sequence_parallel_utils, COLUMN),
    "RowSequenceParallelLinear": (sequence_parallel_utils, ROW),
}
ROUNDS, CALLS = 25, 12


def both_ways(layer: paddle.nn.Layer, x: paddle.Tensor, grad: paddle.Tensor) -> None:
    layer(x).backward(grad)


def skip_collectives() -> None:
    """An emulated one takes milliseconds, whose scatter would drown the Python on both sides."""
    library = type(vl.mpu.get_tensor_model_parallel_group().process_group)
    task = SimpleNamespace(wait=lambda: None)
    for name in dir(library):
        if name.startswith(("all_reduce", "all_gather", "reduce_scatter")):
            setattr(library, name, lambda *_, **__: task)


def median_seconds(functions: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """They take short turns, which the ranks begin together. Each call is timed on its own, so an
    interruption spoils one sample and not a whole turn."""
    comm = toolkit.active_backend().communicator(vl.mpu.get_tensor_model_parallel_group())
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUNDS):
        for name, function in functions.items():
            comm.gather_integers(0)
            function()
            for _ in range(CALLS):
                start = time.perf_counter()
                function()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    vl.mpu.initialize_model_parallel(2)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[paddle.distributed.get_rank() % len(cores)]])
    vl.mpu.model_parallel_manual_seed(1)
    skip_collectives()
    times = {}
    for name, (module, options) in LAYERS.items():
        functions = {}
        for owner, home in (("ours", vl), ("Paddle's", module)):
            layer = getattr(home, name)(8, 8, **options)
            x = paddle.ones([4, 2, layer.weight.shape[0]])
            x.stop_gradient = False
            functions[f"{owner} forward"] = functools.partial(layer, x)
            grad = paddle.ones(layer(x).shape)
            functions[f"{owner} both"] = functools.partial(both_ways, layer, x, grad)
        times[name] = median_seconds(functions)
    print(json.dumps(times))


if __name__ == "__main__":
    main()
