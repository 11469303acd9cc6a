"""Times `vendor-layers reshard` against `cp -r` with a sync, and measures its peak memory.

    python benchmarks/reshard.py [--gigabytes 2] [--repeats 5] [--folder DIR]

The checkpoint is a Llama's weights and AdamW moments at degree 2, saved by `checkpoint.save` and
split by `reshard`. Both commands are timed as whole processes, in turns, with the source in the
page cache. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

MB = 1e6
HIDDEN, INNER, HEAD = 1280, 3456, 80
QKV = (HIDDEN, 4 * HEAD, 4 * HEAD)
LAYER_BYTES = 3 * 4 * HIDDEN * (sum(QKV) + HIDDEN + 3 * INNER)  # three float32s a weight
COMMAND = (sys.executable, "-m", "vendor_layers")


def save(folder: Path, layers: int) -> None:
    warnings.filterwarnings("ignore", "No ccache found")
    import paddle

    import vendor_layers as vl

    def block() -> paddle.nn.Layer:
        heads = {"granularity": HEAD, "kv_heads": 4, "has_bias": False}
        return paddle.nn.LayerList(
            [
                vl.ColumnParallelLinear(HIDDEN, sum(QKV), output_sizes=QKV, **heads),
                vl.RowParallelLinear(HIDDEN, HIDDEN, **heads),
                vl.ColumnParallelLinear(
                    HIDDEN, 2 * INNER, has_bias=False, output_sizes=[INNER] * 2
                ),
                vl.RowParallelLinear(INNER, HIDDEN, has_bias=False),
            ]
        )

    model = paddle.nn.LayerList([block() for _ in range(layers)])
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    sum((parameter * parameter).sum() for parameter in model.parameters()).backward()
    optimizer.step()
    vl.checkpoint.save(folder, model, optimizer)


def run(*command: object) -> tuple[float, float]:
    """Seconds, and peak resident bytes."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} failed with status {process.returncode}.")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reshard(source: Path, target: Path, degree: int) -> tuple[float, float]:
    return run(*COMMAND, "reshard", source, target, "--degree", degree, "--quiet")


def discard(folder: Path) -> None:
    shutil.rmtree(folder)
    os.sync()


def prepare(folder: Path, layers: int) -> list[int]:
    """Write the checkpoint, and return the size of each tensor."""
    whole = folder.with_name("whole")
    # In a process of its own, because a child's peak memory starts at its parent's size.
    child = multiprocessing.get_context("spawn").Process(target=save, args=(whole, layers))
    child.start()
    child.join()
    reshard(whole, folder, 2)
    discard(whole)
    report = json.loads(subprocess.check_output([*COMMAND, "inspect", folder, "--json"]))
    return [tensor["bytes"] for tensor in report["tensors"]]


def measure(folder: Path, layers: int, repeats: int) -> bool:
    source, small, target = folder / "source", folder / "small", folder / "target"
    sizes, few = prepare(source, 10 * layers), prepare(small, layers)
    print(f"{sum(sizes) / MB:.0f} MB in {len(sizes)} tensors; largest {max(sizes) / MB:.0f} MB")
    seconds: dict[object, list[float]] = {"cp": [], 1: [], 3: [], 4: []}
    peak = small_peak = 0.0
    for _ in range(repeats):
        for case, times in seconds.items():
            run("sh", "-c", 'cat "$0"/*', source)
            if isinstance(case, int):
                took, memory = reshard(source, target, case)
                peak = max(peak, memory)
            else:
                took, _ = run("sh", "-c", 'cp -r "$0" "$1" && sync', source, target)
            times.append(took)
            discard(target)
    for degree in (1, 3, 4):
        small_peak = max(small_peak, reshard(small, target, degree)[1])
        discard(target)
    medians = {case: statistics.median(times) for case, times in seconds.items()}
    for case, times in seconds.items():
        label = "cp -r, sync" if case == "cp" else f"degree 2 to {case}"
        print(
            f"{label:<14} {medians[case]:5.2f} s ({min(times):.2f} to {max(times):.2f})  "
            f"ratio {medians[case] / medians['cp']:.2f}"
        )
    limit = 2 * max(sizes) + 200 * MB
    print(f"peak memory    {peak / MB:.1f} MB; limit {limit / MB:.0f} MB; ratio {peak / limit:.2f}")
    print(f"{len(few)} tensors     {small_peak / MB:.1f} MB")
    print(f"{len(sizes)} tensors    {peak / MB:.1f} MB; ratio {peak / small_peak:.3f}")
    # Resident sizes vary a little between runs, and the manifest is in memory: allow 5%.
    return max(medians.values()) <= 2 * medians["cp"] and peak < limit and peak <= 1.05 * small_peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2, help="the least size to reshard")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="where to write (default: a temporary folder)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        met = measure(
            Path(name), math.ceil(arguments.gigabytes * 1e8 / LAYER_BYTES), arguments.repeats
        )
    print("Every target is met." if met else "A target is missed.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
