"""Show what this machine gets, then train one model at one rank and at two. Downloads nothing."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parent
LICENCE = EXAMPLES.parent / "LICENSE"
TEXT = LICENCE if LICENCE.is_file() else Path(__file__)  # this folder may be a lone copy
STEPS = 60
TOLERANCE = 1e-3
CHART_WIDTH = 40


def vendor_layers(*arguments: object) -> None:
    words = list(map(str, arguments))
    print(f"\n$ vendor-layers {' '.join(words)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "vendor_layers", *words]):
        sys.exit(status)


def train(ranks: int, *options: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        losses = Path(folder, "losses.json")
        script = EXAMPLES / "train.py", TEXT
        vendor_layers(
            "run", "--ranks", ranks, *script, "--steps", STEPS, "--losses", losses, *options
        )
        return json.loads(losses.read_text())


def main() -> None:
    vendor_layers("explain")
    alone, split = train(1), train(2, "--sequence-parallel")
    print("\nstep    1 rank   2 ranks  (o is one rank, x is two, * is both)")
    for step in [*range(0, STEPS, 5), STEPS - 1]:
        one, two = (round(CHART_WIDTH * run[step] / max(alone + split)) for run in (alone, split))
        marks = {one: "o", two: "x"} if one != two else {one: "*"}
        curve = "".join(marks.get(column, " ") for column in range(max(marks) + 1))
        print(f"{step + 1:4}  {alone[step]:8.5f}  {split[step]:8.5f}  {curve}")
    gap = max(abs(one - two) for one, two in zip(alone, split, strict=True))
    if not gap <= TOLERANCE:
        sys.exit(f"\nThe curves differ by up to {gap:.1e}. That is a bug: please report it.")
    print(f"\nThe curves agree: they differ by at most {gap:.1e} over {STEPS} steps.")


if __name__ == "__main__":
    main()
