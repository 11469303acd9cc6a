"""Runs examples/train.py in this process. As a script, it saves the losses of both its models."""

import json
import sys
import tempfile
from pathlib import Path

import paddle
import ranks
import train

from vendor_layers import mpu

TEXT = ranks.EXAMPLES.parent / "LICENSE"
COMMON = "--batch 8 --length 7 --micro-batches 2"
DENSE, EXPERTS = "--experts 0", "--experts 5"
STEPS, RESUMED_TO = 10, 12
OF_ONE_RANK = ranks.SHARED / "losses-of-one-rank"
run_on_one_rank = ranks.once(OF_ONE_RANK, lambda folder: ranks.run(__file__, 1, folder / "losses"))


def losses_of(options, steps):
    """On the first rank."""
    mpu.destroy_model_parallel()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "losses.json")
        train.main([str(TEXT), *f"{COMMON} {options} --steps {steps} --losses {file}".split()])
        return json.loads(file.read_text()) if paddle.distributed.get_rank() == 0 else None


if __name__ == "__main__":
    losses = {model: losses_of(model, RESUMED_TO) for model in (DENSE, EXPERTS)}
    Path(sys.argv[1]).write_text(json.dumps(losses))
