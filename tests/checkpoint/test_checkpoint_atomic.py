"""A save that is killed, or runs out of disk, leaves a whole checkpoint."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ranks

REFUSED = 3


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    script = Path(__file__).with_name("checkpoint_interruptions.py")
    done = subprocess.run(
        [sys.executable, script, tmp_path_factory.mktemp("interrupted")],
        env=os.environ | ranks.variables(OMP_NUM_THREADS="1"),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_kill_at_any_point_leaves_the_old_checkpoint_or_the_new(outcomes):
    *killed, finished = outcomes["kill"]
    assert {outcome["status"] for outcome in killed} == {-signal.SIGKILL}
    loaded = [outcome["loaded"] for outcome in killed]
    assert loaded == ["old"] * loaded.count("old") + ["new"] * loaded.count("new")
    assert loaded.count("old") >= 20 and "new" in loaded
    assert finished == {"status": 0, "loaded": "new", "folders": 1}


def test_a_full_disk_at_any_point_is_an_error_that_leaves_nothing_behind(outcomes):
    failed = [outcome for outcome in outcomes["full"] if outcome["loaded"] == "old"]
    assert len(failed) >= 15
    assert all(outcome == {"status": REFUSED, "loaded": "old", "folders": 1} for outcome in failed)
    assert 1 not in {outcome["status"] for outcome in outcomes["full"]}


def test_a_write_that_the_kernel_cuts_short_is_an_error(outcomes):
    assert outcomes["limit"] == {"status": REFUSED, "loaded": "old", "folders": 1}
