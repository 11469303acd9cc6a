"""A run that is stopped and killed again and again ends in the same bits as an unbroken one."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import ranks
from safetensors.numpy import load_file

TEXT = ranks.EXAMPLES.parent / "LICENSE"
SMALL = "--batch", 2, "--length", 16, "--dropout", 0.2
# Each costs a launch. After a change to saving or signals, run it with INTERRUPTIONS=20.
INTERRUPTIONS = int(os.environ.get("INTERRUPTIONS", 3))


def start(folder, options, training, steps):
    script = ranks.EXAMPLES / "train.py", TEXT, *SMALL, *training, "--steps", steps
    command = "run", "--ranks", 2, *options, *script, "--save", folder
    with folder.with_suffix(".log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "vendor_layers", *map(str, command)],
            env=os.environ | {"TMPDIR": str(folder.parent)},
            stderr=log,
        )


def finish(folder, *arguments):
    assert start(folder, *arguments).wait(300) == 0, folder.with_suffix(".log").read_text()


def manifest(folder):
    path = folder / "manifest.json"
    return json.loads(path.read_text()) if path.exists() else None


def everything(folder):
    """Read without our loader."""
    found = manifest(folder)
    state = {key: found[key] for key in ("optimizer", "scaler")}
    for name in found["files"]:
        path = folder / name
        is_json = name.endswith(".json")
        state[path.name] = json.loads(path.read_text()) if is_json else load_file(path)
    for rank in ("rank00000.json", "rank00001.json"):
        for unseeded in ("Python", "NumPy"):
            del state[rank]["streams"][unseeded]
    return state


def interrupt(job, how, choice):
    """Returns the status that the command must end with."""
    family = psutil.Process(job.pid).children(recursive=True)
    if how == "pre-emption":
        job.terminate()
        return 128 + signal.SIGTERM
    if how == "a rank is killed":
        choice([process for process in family if not process.children()]).kill()
        return 128 + signal.SIGKILL
    for process in (job, *reversed(family)):
        process.kill()
    psutil.wait_procs(family, 0.3)
    return -signal.SIGKILL


@pytest.mark.parametrize(
    ("moments", "options", "training"),
    [
        (INTERRUPTIONS, (), ("--sequence-parallel", "--recompute")),
        (3, ("--emulate", "npu"), ("--tensor", 1, "--precision", "float16")),
    ],
    ids=["cpu", "npu"],
)
@pytest.mark.exhaustive
def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, moments, options, training):
    chance, broken, unbroken = random.Random(12), tmp_path / "broken", tmp_path / "unbroken"
    resuming = *training, "--save-every", 2, "--resume"
    for moment in range(moments):
        earlier, deadline = manifest(broken), time.monotonic() + 120
        job = start(broken, options, resuming, 10**6)
        try:
            while manifest(broken) == earlier:
                assert job.poll() is None, broken.with_suffix(".log").read_text()
                assert time.monotonic() < deadline
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 0.15))
            how = ("pre-emption", "a rank is killed", "the host dies")[moment % 3]
            status = interrupt(job, how, chance.choice)
            assert job.wait(60) == status, broken.with_suffix(".log").read_text()
        finally:
            job.kill()
    steps = len(everything(broken)["rank00000.json"]["extra"]["losses"]) + 3
    assert steps > moments + 3
    finish(broken, options, resuming, steps)
    finish(unbroken, options, training, steps)
    expected = everything(unbroken)
    np.testing.assert_equal(everything(broken), expected)
    assert np.isfinite(expected["rank00000.json"]["extra"]["losses"]).all()
    assert bool(expected["scaler"]) == bool(options)
    assert len(list(broken.glob("shards-*"))) == 1
