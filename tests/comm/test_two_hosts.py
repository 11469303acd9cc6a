"""Two hosts, as network namespaces with a /dev/shm each, under Paddle's own launcher."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import ranks

from vendor_layers.paddle_internals import loopback

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for documentation, and seen only inside
OWN_SHM = [
    "unshare",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"',
    "sh",
]
TRAINING = [ranks.EXAMPLES.parent / "LICENSE", "--steps", "5", "--sequence-parallel"]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


@pytest.fixture
def hosts():
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("two hosts need iproute2 and util-linux")
    names = [f"vendor-layers-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip(
                "-n",
                names[0],
                "link",
                "add",
                "wire",
                "type",
                "veth",
                "peer",
                "wire",
                "netns",
                names[1],
            )
            ip("netns", "exec", names[0], *OWN_SHM, "true")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"no privilege for network namespaces: {error.stderr.decode().strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        yield names


def stop(launcher):
    if launcher.poll() is None:
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    launcher.wait(30)


def test_two_hosts_give_the_losses_of_one_process(hosts, tmp_path):
    environment = os.environ | ranks.variables(
        GLOO_SOCKET_IFNAME="wire", PADDLE_DISTRI_BACKEND="gloo"
    )
    with contextlib.ExitStack() as stack:
        launchers = []
        for index, name in enumerate(hosts):
            command = ["ip", "netns", "exec", name, *OWN_SHM, sys.executable]
            command += ["-m", "paddle.distributed.launch", "--nnodes", "2", "--nproc_per_node", "2"]
            command += ["--master", f"{ADDRESSES[0]}:8090", "--host", ADDRESSES[index]]
            command += ["--rank", str(index), "--log_dir", tmp_path / name]
            command += [Path(__file__).with_name("two_hosts_job.py"), tmp_path, *TRAINING]
            launchers.append(subprocess.Popen([*command, "--tensor", "2"], env=environment))
            stack.callback(stop, launchers[-1])
        assert [launcher.wait(200) for launcher in launchers] == [0, 0]
    for rank in range(4):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        transports = {tuple(entry["ranks"]): entry["transport"] for entry in report["collectives"]}
        assert transports[rank & 2, rank | 1] == "shared memory"
        assert transports[rank & 1, rank | 2] == "gloo"
        assert not report["fallbacks"]
        assert any("listen on every interface" in note for note in report["notes"])
    ranks.run(ranks.EXAMPLES / "train.py", 1, *TRAINING, "--losses", tmp_path / "alone.json")
    losses = [json.loads((tmp_path / f"{name}.json").read_text()) for name in ("losses", "alone")]
    np.testing.assert_allclose(*losses, rtol=0, atol=1e-5)


@pytest.mark.parametrize("first", ["ours", "fleet"])
def test_one_host_with_a_network_address_listens_on_loopback(hosts, tmp_path, first):
    command = ["ip", "netns", "exec", hosts[0], sys.executable, "-m", "paddle.distributed.launch"]
    command += ["--nproc_per_node", "2", "--host", ADDRESSES[0], "--log_dir", tmp_path / "log"]
    command += [Path(__file__).with_name("one_host_job.py"), tmp_path, first]
    variables = ranks.variables(GLOO_SOCKET_IFNAME="wire", PADDLE_DISTRI_BACKEND="gloo")
    launcher = subprocess.Popen(command, env=os.environ | variables)
    try:
        assert launcher.wait(200) == 0
    finally:
        stop(launcher)
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    started_before_us = ["0.0.0.0%lo"] * (first == "fleet")
    assert found == [[*started_before_us, "127.0.0.1"], ["127.0.0.1"]]


@pytest.mark.parametrize(
    ("endpoints", "master", "expected"),
    [
        ("127.0.0.1:1,localhost:2", "127.0.1.1:3", True),
        ("192.0.2.1:1,192.0.2.1:2", "192.0.2.1:3", True),
        ("192.0.2.1:1,192.0.2.2:1", "192.0.2.1:3", False),
        ("192.0.2.1:1,192.0.2.2:1", "localhost:3", False),
        ("127.0.0.1:1,127.0.0.1:2", "192.0.2.1:3", False),
        ("", "192.0.2.1:3", False),
    ],
)
def test_a_job_that_may_span_hosts_is_not_taken_for_one(monkeypatch, endpoints, master, expected):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", endpoints)
    monkeypatch.setenv("PADDLE_MASTER", master)
    assert loopback.is_one_host() == expected
