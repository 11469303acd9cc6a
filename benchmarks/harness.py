"""Starts the workers and prints their figures. A worker's last line of output is JSON."""

from __future__ import annotations

import functools
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from vendor_layers.launch import launch
from vendor_layers.models import folder_of

WORKERS = Path(__file__).parent / "workers"
CORES = 2
SECONDS = 1800


@functools.cache
def smollm2() -> str:
    return str(folder_of("HuggingFaceTB/SmolLM2-135M-Instruct"))


def use_two_cores() -> str:
    """Keep this process and its children to the same two cores, and describe them."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    text = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", text)
    features = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in text]
    return f"{name[1] if name else platform.machine()} ({', '.join(features)}), {CORES} cores"


def variables(threads: int) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(WORKERS), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}


def on_ranks(worker: str, ranks: int, *arguments: object, **options: Any) -> Any:
    environment = variables(max(1, CORES // ranks))
    command = [WORKERS / worker, *arguments]
    outcome = launch(command, ranks, variables=environment, timeout=SECONDS, **options)
    if outcome.status:
        sys.exit(f"{worker}: {outcome.failure}\n{outcome.stderr[0]}")
    return json.loads(outcome.stdout[0].splitlines()[-1])


def in_process(worker: str, *arguments: object, threads: int = CORES) -> Any:
    command = [sys.executable, *map(str, (WORKERS / worker, *arguments))]
    environment = os.environ | variables(threads)
    done = subprocess.run(command, env=environment, capture_output=True, timeout=SECONDS)
    if done.returncode:
        sys.exit(f"{worker}: {done.stderr.decode()}")
    return json.loads(done.stdout.splitlines()[-1])


def show(title: str, figures: dict[str, float], unit: str) -> None:
    print(f"\n{title}")
    for name, value in figures.items():
        print(f"  {name:<50}{value:>10.1f} {unit}")


def verdict(what: str, value: float, *, least: float = 0, most: float = 0) -> None:
    line = f"  {what:<50}{value:>10.2f}"
    if least or most:
        met = value >= least if least else value <= most
        line += (
            f"  target {'>=' if least else '<='} {least or most:g}: {'met' if met else 'MISSED'}"
        )
    print(line, flush=True)
