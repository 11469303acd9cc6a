import contextlib
import os
import signal
import time

import psutil
from jobs import assert_gone, until_both_say

COUNTING = """
import subprocess
heard, child = [], subprocess.Popen(["sleep", "300"])
def note(number, frame):
    heard.append(signal.Signals(number).name)
    print("heard")
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, note)
print("up")
while "SIGTERM" not in heard:
    time.sleep(0.01)
time.sleep(0.5)
print(*heard, "child", child.poll())
"""
STUBBORN = """
signal.signal(signal.SIGTERM, lambda *_: print("heard"))
print("up")
time.sleep(300)
"""


def test_each_signal_reaches_each_rank_once_and_not_its_children(start):
    job = start(COUNTING, options=("--restarts", "1"))
    until_both_say(job, "up")
    family = psutil.Process(job.pid).children(recursive=True)
    job.send_signal(signal.SIGUSR2)  # which the script does not handle
    job.send_signal(signal.SIGUSR1)
    until_both_say(job, "heard")
    time.sleep(0.2)
    for process in (psutil.Process(job.pid), *family):  # as Slurm does
        if process.name() != "sleep":
            process.send_signal(signal.SIGUSR1)
    until_both_say(job, "heard")
    job.terminate()
    os.killpg(job.pid, signal.SIGTERM)  # as `timeout` does
    out, errors = job.communicate(timeout=60)
    assert out.count("SIGUSR1 SIGUSR1 SIGTERM child None") == 2, out
    assert job.returncode == 128 + signal.SIGTERM
    assert "restart" not in errors
    assert_gone(family)


def test_ctrl_c_is_a_keyboard_interrupt_in_the_script(start):
    job = start("try:\n    print('up')\n    time.sleep(300)\nfinally:\n    print('tidied')")
    until_both_say(job, "up")
    family = psutil.Process(job.pid).children(recursive=True)
    os.killpg(job.pid, signal.SIGINT)
    out, errors = job.communicate(timeout=60)
    assert (out.count("tidied"), job.returncode) == (2, 128 + signal.SIGINT)
    assert "Traceback" not in errors
    assert_gone(family)


def test_ranks_finish_although_the_reader_of_their_output_has_died(start, tmp_path):
    code = """
try:
    print("up")
    time.sleep(300)
finally:
    print("saving")
    time.sleep(0.5)
    open(f"{__file__}.{rank}.saved", "x").close()
"""
    job = start(code)
    until_both_say(job, "up")
    job.stdout.close()
    job.stderr.close()
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == 128 + signal.SIGINT
    assert len(list(tmp_path.glob("*.saved"))) == 2


def test_a_signal_to_every_process_is_not_lost_during_start_up(start):
    job, deadline = start("time.sleep(300)"), time.monotonic() + 60
    while len(family := psutil.Process(job.pid).children(recursive=True)) < 3:
        assert time.monotonic() < deadline
        time.sleep(0.005)
    for process in (job, *family):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    assert job.wait(60) == 128 + signal.SIGTERM


def test_a_second_signal_ends_the_job(start):
    job = start(STUBBORN)
    until_both_say(job, "up")
    family = psutil.Process(job.pid).children(recursive=True)
    job.terminate()
    until_both_say(job, "heard")
    job.terminate()
    assert "Rank(s) [0, 1] were killed at a second signal" in job.communicate(timeout=60)[1]
    assert_gone(family)


def test_the_grace_period_ends(start):
    job = start(STUBBORN, options=("--grace", "0.5"))
    until_both_say(job, "up")
    job.terminate()
    assert "killed at the end of --grace" in job.communicate(timeout=60)[1]
