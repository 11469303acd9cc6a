"""Launches real ranks once for each device, and reports each of their checks as a test."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vendor_layers import settings
from vendor_layers.testing.emulator import environment

HERE = Path(__file__).parent
RANKS = 2


def checks(*scripts):
    sources = "".join((HERE / f"emulated_{script}.py").read_text() for script in scripts)
    return re.findall(r"^def (check_\w+)", sources, re.MULTILINE)


def run(arguments, variables, folder):
    variables = settings.inherited() | variables | {"VENDOR_LAYERS_TIMEOUT": "60"}
    command = [sys.executable, *map(str, arguments)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=variables, cwd=folder, **output) as process:
        try:
            log, _ = process.communicate(timeout=300)
        finally:
            process.terminate()  # Unlike a kill, this lets the launcher stop its ranks.
    assert process.returncode == 0, log
    return log


def launch(device, folder):
    launcher = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--devices", "2,3"]
    run([*launcher, HERE / f"emulated_{device}.py", folder], environment(device, 4), folder)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.fixture(scope="module")
def npu_ranks(tmp_path_factory):
    return launch("npu", tmp_path_factory.mktemp("npu"))


@pytest.fixture(scope="module")
def xpu_ranks(tmp_path_factory):
    return launch("xpu", tmp_path_factory.mktemp("xpu"))


@pytest.mark.parametrize("check", checks("kernels", "collectives", "npu"))
def test_npu(npu_ranks, check):
    for failures in npu_ranks:
        assert failures[check] is None, failures[check]


@pytest.mark.parametrize("check", checks("xpu"))
def test_xpu(xpu_ranks, check):
    for failures in xpu_ranks:
        assert failures[check] is None, failures[check]


def test_a_plain_script_gets_the_device_and_the_chosen_variants(tmp_path):
    script = """
import inspect, paddle
from paddle_custom_device import npu
from paddle_xpu.layers.nn import sequence_parallel
print(paddle.get_device(), paddle.device.get_available_custom_device())
print(len(inspect.signature(npu.flash_attention_npu).parameters), "arguments")
print([name for name in dir(sequence_parallel) if name.endswith("Linear")])
"""
    variables = environment("mlu", 2) | {
        "PYTHONPATH": ":".join(environment(name, 1)["PYTHONPATH"] for name in ("npu", "xpu")),
        "VENDOR_LAYERS_EMULATED_ATTENTION": "2024",
        "VENDOR_LAYERS_EMULATED_SPELLING": " Plain",
    }
    log = run(["-c", script], variables, tmp_path)
    assert "mlu:0 ['mlu:0', 'mlu:1']" in log
    assert "10 arguments" in log
    assert "['ColumnSequenceParallelLinear', 'RowSequenceParallelLinear']" in log
