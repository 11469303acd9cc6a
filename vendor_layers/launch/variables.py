"""The environment of a job: the user's own, without what would describe another job."""

from __future__ import annotations

import random
import re
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress

from vendor_layers.errors import UsageError
from vendor_layers.launch.cores import usable_cores

# A rank would take these for facts about its own job.
_OF_ANOTHER_JOB = re.compile(
    r"PADDLE_(MASTER|DEVICES|NNODES|RUN_MODE|LOG_(DIR|LEVEL|OVERWRITE)|SORT_IP|NPROC_PER_NODE|JOB_ID"
    r"|RANK(_IN_NODE)?|MAX_RESTART|ELASTIC_.*|P?SERVERS?_.*|TRAINERS?(_.*)?|TRAINING_ROLE|GLOO_.*"
    r"|WITH_GLOO|(START_)?PORT|IPS|CURRENT_ENDPOINT|(GLOBAL|LOCAL)_(SIZE|RANK)|.*_DEVICE_IDS"
    r"|AUTO_(CLUSTER|PARALLEL)_.*|XCCL_BACKEND)"
    r"|TRAINING_ROLE|DISTRIBUTED_TRAINER_ENDPOINTS|FLAGS_FIXED_PORT|FLAGS_selected_.*s"
)
# Below the ports that the system hands out, one of which could be taken before rank 0 listens.
_PORTS = "20000:32000"
_HOST = "127.0.0.1"
# From a job's variables and its number of devices, those that put it on an emulated device.
Emulation = Callable[[Mapping[str, str], int], Mapping[str, str]]


def for_launcher(
    given: Mapping[str, str], ranks: int, emulation: Emulation | None, device_count: int
) -> dict[str, str]:
    found = {name: value for name, value in given.items() if not _OF_ANOTHER_JOB.fullmatch(name)}
    if found.get("PADDLE_DISTRI_BACKEND") != "flagcx":  # the others follow from the device
        found.pop("PADDLE_DISTRI_BACKEND", None)
    if emulation is not None:
        found |= emulation(found, device_count)
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // ranks)),
        "GLOG_minloglevel": "1",
        "PYTHONUNBUFFERED": "1",
    }
    found |= {name: value for name, value in defaults.items() if not found.get(name)}
    return found | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def for_ranks(given: Mapping[str, str], ranks: int) -> list[dict[str, str]]:
    """With the variables that Paddle's launcher sets, and an outer `torchrun`'s made true."""
    port, *others = _free_ports(ranks + 1, given.get("PORT_RANGE") or _PORTS)
    endpoints = [f"{_HOST}:{other}" for other in others]

    def of(rank: int) -> dict[str, str]:
        paddles = {
            "MASTER": f"{_HOST}:{port}",
            "TRAINER_ENDPOINTS": ",".join(endpoints),
            "CURRENT_ENDPOINT": endpoints[rank],
            "NNODES": 1,
            "AUTO_CLUSTER": 0,
            **dict.fromkeys(("TRAINERS_NUM", "GLOBAL_SIZE", "LOCAL_SIZE"), ranks),
            **dict.fromkeys(("TRAINER_ID", "GLOBAL_RANK", "LOCAL_RANK", "RANK_IN_NODE"), rank),
        }
        torchs = {"MASTER_ADDR": _HOST, "MASTER_PORT": port, "RANK": rank, "LOCAL_RANK": rank}
        torchs |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        return {
            **given,
            **{f"PADDLE_{name}": str(value) for name, value in paddles.items()},
            **{name: str(value) for name, value in torchs.items() if name in given},
        }

    return [of(rank) for rank in range(ranks)]


def _free_ports(count: int, span: str) -> list[int]:
    bounds = re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", span)
    candidates = range(max(1, int(bounds[1])), min(int(bounds[2]) + 1, 2**16)) if bounds else ()
    free: list[int] = []
    for port in random.sample(candidates, len(candidates)):
        with socket.socket() as probe, suppress(OSError):
            probe.bind((_HOST, port))
            free.append(port)
        if len(free) == count:
            return free
    raise UsageError(
        f"The job needs {count} free ports, and found {len(free)} in {span!r}. "
        f"Set PORT_RANGE to another range, such as {_PORTS}."
    )
