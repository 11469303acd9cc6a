import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from vendor_layers.cli import main
from vendor_layers.launch.cores import usable_cores

PRELUDE = "import json, os, sys, time\nrank = int(os.environ['PADDLE_TRAINER_ID'])\n"


@pytest.fixture
def start(tmp_path):
    """Starts a script on two ranks, and afterwards checks that nothing is left of the job."""
    work, scratch, started = tmp_path / "work", tmp_path / "scratch", []
    work.mkdir()
    scratch.mkdir()

    def start_job(code, *arguments):
        (tmp_path / "job.py").write_text(PRELUDE + code)
        command = [sys.executable, "-m", "vendor_layers", "run", "--ranks", "2"]
        environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
        started.append(
            subprocess.Popen(
                [*command, tmp_path / "job.py", *arguments],
                cwd=work,
                env=environment | {"TMPDIR": str(scratch)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        return started[-1]

    yield start_job
    started[0].kill()
    assert not [*work.iterdir(), *scratch.glob("vendor-layers*")]


def assert_gone(processes):
    deadline = time.monotonic() + 10
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_ranks_get_their_arguments_loopback_and_a_share_of_the_cores(start):
    code = "print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    job = start(code, "--devices", "two words")
    first, second = sorted(job.communicate(timeout=120)[0].splitlines(), key=lambda s: s[1] == "r")
    assert job.returncode == 0
    assert second.startswith("[rank 1] ")
    arguments, environment = json.loads(first)
    assert arguments == ["--devices", "two words"]
    assert environment["OMP_NUM_THREADS"] == str(max(1, usable_cores() // 2))
    assert environment["PADDLE_CURRENT_ENDPOINT"].startswith("127.0.0.1:")


def test_a_failing_rank_gives_its_own_error_and_status(start):
    job = start(
        "if rank:\n    print('no data here', file=sys.stderr)\n    sys.exit(7)\ntime.sleep(300)"
    )
    errors = job.communicate(timeout=120)[1]
    assert job.returncode == 7
    assert "rank 1 failed first, with status 7. Its last lines:\nno data here" in errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process(start, number):
    job = start("print('up')\ntime.sleep(300)")
    assert all("up" in job.stdout.readline() for _ in range(2))
    family = psutil.Process(job.pid).children(recursive=True)
    job.send_signal(number)
    assert "Traceback" not in job.communicate(timeout=60)[1]
    assert job.returncode == 128 + number
    assert_gone(family)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "There is no script missing.py"),
        (["--ranks", "0", __file__], "at least 1"),
        (["--ranks", "3", "--devices", "0,1", __file__], "as many different devices"),
        (["--emulate", "gpu", __file__], "reserved"),
    ],
)
def test_a_mistake_is_one_message(capsys, arguments, message):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err
