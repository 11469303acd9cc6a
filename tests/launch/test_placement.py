"""Which devices, library and threads the ranks get."""

import os
import socket

import pytest
import ranks
from support import variables

import vendor_layers as vl
from vendor_layers.errors import BackendError, UsageError
from vendor_layers.launch import cores, launch, placement
from vendor_layers.launch.variables import for_launcher, for_ranks
from vendor_layers.testing import emulator

JOB = """
import paddle, vendor_layers as vl
from vendor_layers import mpu
mpu.initialize_model_parallel(paddle.distributed.get_world_size())
x = mpu.reduce_from_tensor_model_parallel_region(paddle.ones([1]))
print(paddle.get_device(), x.item())
"""


@pytest.mark.parametrize(
    ("count", "environment", "expected"),
    [
        (1, {"NPU_VISIBLE_DEVICES": "4,5", "VENDOR_LAYERS_DEVICE": "npu:1"}, "npu:1 1.0"),
        (2, {"NPU_VISIBLE_DEVICES": "4,5", "VENDOR_LAYERS_DEVICE": "cpu"}, "cpu 2.0"),
        (3, {"NPU_VISIBLE_DEVICES": "4,5", "VENDOR_LAYERS_DEVICE": "cpu"}, "cpu 3.0"),
    ],
)
@pytest.mark.exhaustive(where="^2-")
def test_beside_a_plugin_and_a_list_of_visible_devices(tmp_path, count, environment, expected):
    (tmp_path / "job.py").write_text(JOB)
    given = ranks.variables() | emulator.environment("npu", 2) | environment
    outcome = launch([tmp_path / "job.py"], count, variables=given, timeout=200)
    assert outcome.status == 0, outcome.failure
    assert all(expected in text for text in outcome.stdout)


@pytest.mark.ranks(2, emulate="npu")
def test_an_index_that_is_not_the_launchers_is_refused():
    own = int(os.environ["FLAGS_selected_npus"])  # noqa: SIM112
    with variables(VENDOR_LAYERS_DEVICE=f"npu:{own}"):
        assert vl.get_env_device() == "npu"
    with variables(VENDOR_LAYERS_DEVICE=f"npu:{1 - own}"), pytest.raises(BackendError) as failure:
        vl.get_env_device()
    assert "several ranks would share one" in str(failure.value)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/a", {"cpu,cpuacct/cpu.cfs_quota_us": "300000"}, 3),
        ("3:cpu,cpuacct:/\n2:cpuset:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_threads_follow_a_containers_quota(tmp_path, monkeypatch, membership, files, expected):
    files = {"own": membership, "cpu,cpuacct/cpu.cfs_period_us": "100000", **files}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert cores.usable_cores() == expected
    assert for_launcher({}, 1, None, 1)["OMP_NUM_THREADS"] == str(expected)


@pytest.mark.parametrize(("kind", "flag"), [("gpu", "gpus"), ("rocm", "gpus"), ("xpu", "xpus")])
def test_a_rank_gets_its_position_among_the_visible_devices(monkeypatch, kind, flag):
    found = placement._Accelerators(kind, ["4", "6", "7"], 3)
    monkeypatch.setattr(placement, "_find_accelerators", lambda: found)
    for asked, expected in ((None, "01"), ([7, 4], "20"), ([1, 2], "12")):
        assert placement.device_variables(2, asked) == [
            {f"FLAGS_selected_{flag}": index} for index in expected
        ]
    with pytest.raises(UsageError, match="4 ranks need as many devices, and there are 3"):
        placement.device_variables(4, None)


def test_a_port_that_is_taken_is_not_given_to_a_job():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        for span in (f"{port}:{port}", "any"):
            with pytest.raises(UsageError, match=r"found 0 in .* Set PORT_RANGE"):
                for_ranks({"PORT_RANGE": span}, 1)
