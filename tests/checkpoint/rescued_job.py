"""Goes on from the checkpoint in a folder, until a rank is killed at the given moment."""

import os
import signal
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

from meshes import ME
from rescued_runs import Run

from vendor_layers import checkpoint, mpu
from vendor_layers.checkpoint.live.saving import Plan

folder, victim, fatal = Path(sys.argv[1]), int(sys.argv[2]), (sys.argv[3], int(sys.argv[4]))
mpu.initialize_model_parallel(1)
unbroken = Run()
while unbroken.steps < fatal[1]:
    unbroken.step(nullcontext)
unbroken.save(folder / "expected")


def at(moment, step):
    if (ME, moment, step) == (victim, *fatal):
        os.kill(os.getpid(), signal.SIGKILL)


run, write = Run(at), Plan.write


def write_slowly(*arguments):
    """Or a rescue would be over before the launcher has noticed the death."""
    at("save", run.steps)
    if threading.current_thread() is not threading.main_thread() and victim == 0:
        time.sleep(0.5)
    return write(*arguments)


Plan.write = write_slowly
if checkpoint.exists(folder / "run"):
    run.load(folder / "run")
with run.rescue(folder / "run") as rescue:
    while True:
        run.step(rescue.updating)
        if run.steps % 4 == 1:
            run.save(folder / "run")
