import argparse
import json
import signal
from unittest import mock

import pytest

from vendor_layers.cli import main, run
from vendor_layers.launch.cores import usable_cores
from vendor_layers.launch.endings import Ending, failures

OF_AN_OUTER_JOB = {
    "PADDLE_TRAINER_ID": "5",
    "PADDLE_TRAINERS_NUM": "8",
    "PADDLE_NPROC_PER_NODE": "3",
    "PADDLE_NNODES": "4",
    "PADDLE_MASTER": "127.0.0.9:9",
    "PADDLE_DISTRI_BACKEND": "nccl",
    "FLAGS_selected_gpus": "6",
    "RANK": "5",
    "WORLD_SIZE": "8",
}
THE_USERS = {
    "POD_IP": "127.0.0.9",
    "http_proxy": "http://127.0.0.1:9",
    "CUDA_VISIBLE_DEVICES": "4",
    "MY_NOTE": "$(two) words",
}


def test_ranks_get_what_was_asked_for_whatever_they_inherit(start):
    code = """
print(json.dumps([sys.argv[1:], dict(os.environ)]))
import paddle, vendor_layers as vl
vl.mpu.initialize_model_parallel(2)
assert vl.mpu.reduce_from_tensor_model_parallel_region(paddle.ones([1])).item() == 2
"""
    given = ["--", "--devices", "two words", "--r", "-h", "", "-m", "x"]
    job = start(code, *given, **OF_AN_OUTER_JOB, **THE_USERS)
    out, errors = job.communicate(timeout=120)
    assert job.returncode == 0, errors
    lines = [line for line in out.splitlines() if "--devices" in line]
    first, second = sorted(lines, key=lambda line: line[1] == "r")
    assert second.startswith("[rank 1] ")
    arguments, environment = json.loads(first)
    assert arguments == given
    assert environment.items() >= (THE_USERS | {"RANK": "0", "WORLD_SIZE": "2"}).items()
    assert environment["OMP_NUM_THREADS"] == str(max(1, usable_cores() // 2))
    assert environment["PADDLE_CURRENT_ENDPOINT"].startswith("127.0.0.1:")


def test_a_killed_rank_is_named_before_its_survivor_and_restarts_are_counted(start):
    code = """
import paddle, vendor_layers as vl
vl.mpu.initialize_model_parallel(2)
for step in range(3):
    vl.mpu.reduce_from_tensor_model_parallel_region(paddle.ones([1]))
    if rank and os.environ["VENDOR_LAYERS_RESTART"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
"""
    job = start(code, options=("--restarts", "2"))
    errors = job.communicate(timeout=120)[1]
    assert job.returncode == 0, errors
    order = "rank 1 failed first, with SIGKILL (status 137)", "Then rank 0 ended", "restart 1 of 2"
    assert errors.index(order[0]) < errors.index(order[1]) < errors.index(order[2])
    assert "restart 2" not in errors


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Ending(2.0, -signal.SIGSEGV), Ending(1.0, 1, "CollectiveError: Lost rank 1")),
        (Ending(2.0, -signal.SIGKILL), Ending(1.0, -signal.SIGABRT)),
        (Ending(9.0, -signal.SIGKILL), Ending(1.0, -signal.SIGABRT)),
        (Ending(1.0, 1, "ValueError: a"), Ending(4.0, -signal.SIGKILL)),
        (Ending(2.0, 1, "No space left"), Ending(1.0, 1, "On rank 1: No space left")),
        (Ending(2.0, 3), Ending(1.0, 1, "Connection closed by peer")),
        (Ending(1.0, 1, "ValueError: a"), Ending(2.0, 1, "ValueError: b")),
    ],
)
def test_the_cause_comes_before_its_effects(first, second):
    assert failures({0: second, 1: first, 2: Ending(0.0, 0)}) == [1, 0]


def test_a_rank_that_raised_is_named_although_a_thread_keeps_it_alive(start):
    code = """
import pathlib, threading
raised = pathlib.Path(__file__).with_name("raised")
if rank:
    threading.Thread(target=time.sleep, args=[300]).start()
    raised.touch()
    raise ValueError("no data")
while not raised.exists():
    time.sleep(0.1)
time.sleep(1)
raise TimeoutError
"""
    assert "rank 1 failed first" in start(code).communicate(timeout=120)[1]


def test_a_failing_rank_gives_its_own_error_and_status(start):
    job = start(
        "if rank:\n    print('no data here', file=sys.stderr)\n    sys.exit(7)\ntime.sleep(300)"
    )
    errors = job.communicate(timeout=120)[1]
    assert job.returncode == 7
    assert "rank 1 failed first, with status 7. Its last lines:\nno data here" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "There is no script missing.py"),
        (["examples/missing.py"], "the repository and the source distribution"),
        (["--grace", "-1", __file__], "from 0 up"),
        (["--restarts", "-1", __file__], "at least 0"),
        (["--ranks", "0", __file__], "at least 1"),
        (["--ranks", "3", "--devices", "0,1", __file__], "as many different devices"),
        (["--emulate", "gpu", __file__], "reserved"),
        (["--emulate", "Ascend", __file__], "Did you mean npu?"),
    ],
)
def test_a_mistake_is_one_message(capsys, arguments, message):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "ours",
    [[], ["--"], ["--ranks", "2"], ["--ranks=2", "--retrofit"], ["--prof", "--trace", "t", "--"]],
)
@pytest.mark.parametrize(
    "given",
    [[], ["--r", "16"], ["--r=1"], ["--", "--", "a"], ["-h"], ["--version"], ["--=", "--ranks"]],
)
def test_all_that_follows_the_script_is_its_own(ours, given):
    with mock.patch.object(run, "launch", return_value=mock.Mock(status=0)) as launch:
        assert main(["run", *ours, __file__, *given]) == 0
    assert list(map(str, launch.call_args.args[0])) == [__file__, *given]


def test_the_script_is_found_after_every_option():
    run.add_arguments(parser := argparse.ArgumentParser())
    for name, action in parser._option_string_actions.items():
        ours = [name, *["1"] * (action.nargs != 0), "job.py"]
        assert run.split_at_script([*ours, "a", "b"]) == (ours, ["a", "b"])


@pytest.mark.parametrize("command", [["explain"], ["conform"], ["run", __file__]])
def test_every_command_refuses_a_vendors_name_and_a_misspelt_variable(command, capsys, monkeypatch):
    assert main([command[0], "--emulate", "huawei", *command[1:]]) == 2
    assert "Did you mean npu?" in capsys.readouterr().err
    monkeypatch.setenv("VENDOR_LAYERS_STRCIT", "1")
    assert main(command) == 2
    assert "Did you mean VENDOR_LAYERS_STRICT?" in capsys.readouterr().err


def test_a_leftover_choice_of_the_cpu_does_not_undo_the_emulator(capsys, monkeypatch):
    monkeypatch.setenv("VENDOR_LAYERS_DEVICE", " CPU")
    assert main(["run", "--emulate", "npu", __file__]) == 2
    assert "off the emulated npu" in capsys.readouterr().err
