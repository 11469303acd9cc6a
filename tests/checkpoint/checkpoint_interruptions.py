"""Stops a save before each of its system calls in turn, and prints what could then be loaded."""

import errno
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import checkpoint_models as models

from vendor_layers import checkpoint
from vendor_layers.errors import CheckpointError

CHANGES = {"open", "mkdir", "pwrite", "fsync", "replace", "unlink", "rmdir"}
FINISHED, REFUSED = 0, 3


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def before_call(number, fault):
    calls = iter(range(10_000))

    def hook(frame, event, function):
        is_change = event == "c_call" and function.__name__ in CHANGES
        if is_change and next(calls) == number:
            fault()

    return lambda: sys.setprofile(hook)


def attempt(arrange):
    """Save `new` over `old` in a child process."""
    shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(start, path)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            arrange()
            checkpoint.save(path, *runs["new"])
            status = FINISHED if sys.getprofile() else REFUSED + 1  # a fault that did no harm
        except CheckpointError:
            status = REFUSED
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    checkpoint.load(path, *spare)
    found = {name: array.tobytes() for name, array in models.snapshot(*spare).items()}
    (loaded,) = (name for name, state in states.items() if state == found)
    folders = len(list(path.glob("shards-*")))
    checkpoint.save(path, *spare)
    assert len(list(path.glob("shards-*"))) == 1, "the next save must clear what this one left"
    return {"status": status, "loaded": loaded, "folders": folders}


def sweep(fault, stride):
    outcomes = []
    while not outcomes or outcomes[-1]["status"] != FINISHED:
        outcomes.append(attempt(before_call(len(outcomes) * stride, fault)))
    return outcomes


start, path = Path(sys.argv[1]) / "start", Path(sys.argv[1]) / "checkpoint"
runs = {"old": models.build("mlp", seed=1), "new": models.build("mlp", seed=2)}
spare, states = models.build("mlp"), {}
for label, run in runs.items():
    models.train(*run, range(1))
    states[label] = {name: array.tobytes() for name, array in models.snapshot(*run).items()}
checkpoint.save(start, *runs["old"])
limit = attempt(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)))
print(json.dumps({"kill": sweep(kill, 1), "full": sweep(fill_the_disk, 2), "limit": limit}))
