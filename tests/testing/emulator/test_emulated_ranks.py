"""The emulator under a plain script, and under Paddle's own launcher."""

import json
import re
import subprocess
import sys

from vendor_layers.core import settings
from vendor_layers.launch import launch
from vendor_layers.testing.emulator import environment
from vendor_layers.testing.emulator.variables import emulation_of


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


def test_a_dead_peer_is_noticed(tmp_path):
    (tmp_path / "job.py").write_text("""
import paddle, paddle.distributed as dist
dist.init_parallel_env()
dist.all_reduce(paddle.ones([2]))
if dist.get_rank() == 0:
    try:
        dist.all_reduce(paddle.ones([2]))
    except (RuntimeError, OSError) as error:
        open("error", "w").write(str(error))
""")
    launcher = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--devices", "2,3"]
    run([*launcher, "job.py"], environment("npu", 4), tmp_path)
    assert "exited or failed" in (tmp_path / "error").read_text()


def test_our_launcher_sets_the_variables_that_paddles_does(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import json, os, sys\n"
        "with open(sys.argv[1] + os.environ['PADDLE_TRAINER_ID'], 'w') as file:\n"
        "    json.dump(dict(os.environ), file)"
    )

    def variables(name):
        found = json.loads((tmp_path / name).read_text())
        return {
            name: re.sub(r":\d+", ":port", value)
            for name, value in found.items()
            if name.startswith(("PADDLE_", "FLAGS_"))
            and name not in ("PADDLE_LOG_DIR", "PADDLE_BACKUP_ENV_PATH")  # the launcher's own files
        }

    launcher = ["-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--devices", "3,1"]
    run([*launcher, script, "paddles"], environment("npu", 4), tmp_path)
    ours = [script, tmp_path / "ours"]
    assert not launch(ours, 2, devices=[3, 1], emulation=emulation_of("npu"), timeout=120).status
    for rank in range(2):
        assert variables(f"ours{rank}") == variables(f"paddles{rank}")


def test_a_plain_script_gets_the_device_and_the_chosen_variants(tmp_path):
    script = """
import inspect, paddle
from paddle_custom_device import npu
from paddle_xpu.layers.nn import sequence_parallel
from vendor_layers import ops
print(paddle.get_device(), paddle.device.get_available_custom_device())
print(len(inspect.signature(npu.flash_attention_npu).parameters), "arguments")
print([name for name in dir(sequence_parallel) if name.endswith("Linear")])
x = paddle.ones([1, 2, 1, 8], "float16")
print("attention", ops.attention(x, x, x, causal=True).sum().item(), dict(npu.calls))
for _ in range(3):
    paddle.erf(paddle.ones([2]))
"""
    variables = environment("npu", 2) | {
        "PYTHONPATH": ":".join(environment(name, 1)["PYTHONPATH"] for name in ("npu", "xpu")),
        "VENDOR_LAYERS_EMULATED_ATTENTION": "2024",
        "VENDOR_LAYERS_EMULATED_SPELLING": " Plain",
    }
    log = run(["-c", script], variables, tmp_path)
    assert "npu:0 ['npu:0', 'npu:1']" in log
    assert "10 arguments" in log
    assert "['ColumnSequenceParallelLinear', 'RowSequenceParallelLinear']" in log
    assert "attention 16.0 {'flash_attention_npu': 1}" in log
    assert "  erf  float32  3x  <string>:12  falls back to the CPU" in log
