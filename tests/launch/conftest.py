import os
import signal
import subprocess
import sys

import pytest

PRELUDE = "import json, os, signal, sys, time\nrank = int(os.environ['PADDLE_TRAINER_ID'])\n"


@pytest.fixture
def start(tmp_path):
    """Starts a script on two ranks, and afterwards checks that nothing is left of the job."""
    work, scratch, started = tmp_path / "work", tmp_path / "scratch", []
    work.mkdir()
    scratch.mkdir()

    def start_job(code, *arguments, options=(), **variables):
        (tmp_path / "job.py").write_text(PRELUDE + code)
        command = [sys.executable, "-m", "vendor_layers", "run", "--ranks", "2", *options]
        environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
        started.append(
            subprocess.Popen(
                [*command, tmp_path / "job.py", *arguments],
                cwd=work,
                env=environment | variables | {"TMPDIR": str(scratch)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        return started[-1]

    yield start_job
    started[-1].kill()
    assert not [*work.iterdir(), *scratch.glob("vendor-layers*")]
