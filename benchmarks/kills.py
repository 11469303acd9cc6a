"""Kills a rank of a data-parallel run at random moments, and checks what each restart has lost.

    python benchmarks/kills.py [--kills 20] [--ranks 2] [--seed 0] [--emulate npu]

One `vendor-layers run --restarts` carries the run through all the kills. The exit status is 1 if a
restart loses more than one step, or if the run does not end with the bits of an unbroken one. It
also times what `checkpoint.rescue` adds to a step.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKER = Path(__file__).parent / "workers" / "killed_run.py"
MOST_STEPS, LONGEST_DELAY, STARTING_SECONDS = 12, 0.2, 600


def events(folder: Path, start: int, rank: int) -> list[list]:
    """Each has what the rank was about to do, and how many steps it had finished."""
    path = folder / f"{start}-{rank}.log"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def after_steps(job: subprocess.Popen, folder: Path, start: int, rank: int, steps: int) -> int:
    """The rank's process, once it has taken that many steps since it started."""
    deadline = time.monotonic() + STARTING_SECONDS
    while not (found := events(folder, start, rank)) or found[-1][1] < found[0][1] + steps:
        has_ended = job.poll() is not None or events(folder, start + 1, rank)
        if has_ended or time.monotonic() > deadline:
            sys.exit(f"Start {start} has failed:\n{(folder / 'errors').read_text()[-4000:]}")
        time.sleep(0.02)
    return found[0][2]


def report(folder: Path, victims: list[int], ranks: int) -> bool:
    print("Kill  Rank  During               Finished  Resumed from  Lost")
    losses = []
    for start, victim in enumerate(victims):
        finished = max(e[1] for rank in range(ranks) for e in events(folder, start, rank))
        doing, resumed = events(folder, start, victim)[-1][0], events(folder, start + 1, 0)[0][1]
        losses.append(finished - resumed)
        print(f"{start + 1:4}  {victim:4}  {doing:19}  {finished:8}  {resumed:12}  {losses[-1]:4}")
    ends = [events(folder, len(victims), rank)[-1] for rank in range(ranks)]
    is_same = all(end[2] for end in ends)
    print(f"After {ends[0][1]} steps, the weights {'equal' if is_same else 'DIFFER from'}", end=" ")
    print(f"an unbroken run's. A rescue adds {1000 * ends[0][3]:.1f} ms to each step.")
    return is_same and max(losses, default=0) <= 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--emulate", metavar="DEVICE")
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    victims = [chance.randrange(arguments.ranks) for _ in range(arguments.kills)]
    with tempfile.TemporaryDirectory() as name, Path(name, "errors").open("w") as errors:
        folder = Path(name)
        options = ["--ranks", arguments.ranks, "--restarts", arguments.kills]
        options += ["--emulate", arguments.emulate] if arguments.emulate else []
        command = [sys.executable, "-m", "vendor_layers", "run", *options, WORKER]
        job = subprocess.Popen([*map(str, command), name, str(arguments.kills)], stderr=errors)
        try:
            for start, victim in enumerate(victims):
                process = after_steps(job, folder, start, victim, chance.randint(1, MOST_STEPS))
                time.sleep(chance.uniform(0, LONGEST_DELAY))
                os.kill(process, signal.SIGKILL)
            if job.wait(STARTING_SECONDS):
                sys.exit(f"The last start has failed:\n{(folder / 'errors').read_text()[-4000:]}")
        finally:
            job.kill()
        return 0 if report(folder, victims, arguments.ranks) else 1


if __name__ == "__main__":
    sys.exit(main())
