"""The environment of a job: the user's own, without what would describe another job."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, MutableMapping

from vendor_layers.launch.cores import usable_cores

# Paddle's launcher prefers these to its arguments, and its ranks to what the launcher tells them.
_OF_ANOTHER_JOB = re.compile(
    r"PADDLE_(MASTER|DEVICES|NNODES|RUN_MODE|LOG_(DIR|LEVEL|OVERWRITE)|SORT_IP|NPROC_PER_NODE|JOB_ID"
    r"|RANK(_IN_NODE)?|MAX_RESTART|ELASTIC_.*|P?SERVERS?_.*|TRAINERS?(_.*)?|TRAINING_ROLE|GLOO_.*"
    r"|WITH_GLOO|(START_)?PORT|IPS|CURRENT_ENDPOINT|(GLOBAL|LOCAL)_(SIZE|RANK)|.*_DEVICE_IDS"
    r"|AUTO_(CLUSTER|PARALLEL)_.*|XCCL_BACKEND)"
    r"|POD_(IP|NAME)|TRAINING_ROLE|DISTRIBUTED_TRAINER_ENDPOINTS|FLAGS_FIXED_PORT|FLAGS_selected_.*s"
)
# Below the ports that the system hands out, one of which could be taken before rank 0 listens.
_PORTS = "20000:32000"
_PROXIES = ("http_proxy", "https_proxy")
_HIDDEN = "VENDOR_LAYERS_INHERITED_"
_FOR_THE_SCRIPT = ("POD_IP", "POD_NAME")  # a cluster's facts, which only the launcher misreads
# From a job's variables and its number of devices, those that put it on an emulated device.
Emulation = Callable[[Mapping[str, str], int], Mapping[str, str]]


def for_launcher(
    given: Mapping[str, str], ranks: int, emulation: Emulation | None, device_count: int
) -> dict[str, str]:
    found = {name: value for name, value in given.items() if not _OF_ANOTHER_JOB.fullmatch(name)}
    found |= {
        _HIDDEN + name: given[name] for name in (*_PROXIES, *_FOR_THE_SCRIPT) if name in given
    }
    if found.get("PADDLE_DISTRI_BACKEND") != "flagcx":  # the others follow from the device
        found.pop("PADDLE_DISTRI_BACKEND", None)
    if emulation is not None:
        found |= emulation(found, device_count)
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // ranks)),
        "GLOG_minloglevel": "1",
        "PYTHONUNBUFFERED": "1",
        "PORT_RANGE": _PORTS,
    }
    found |= {name: value for name, value in defaults.items() if not found.get(name)}
    return found | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def restore_in_rank(variables: MutableMapping[str, str]) -> None:
    """Give back what Paddle's launcher dropped, and make an outer `torchrun`'s variables true."""
    for name in [name for name in variables if name.startswith(_HIDDEN)]:
        variables[name.removeprefix(_HIDDEN)] = variables.pop(name)
    for name in _PROXIES:
        variables.pop(f"{name}_original", None)
    host, _, port = variables["PADDLE_MASTER"].rpartition(":")
    rank, ranks = variables["PADDLE_TRAINER_ID"], variables["PADDLE_TRAINERS_NUM"]
    truth = {"MASTER_ADDR": host, "MASTER_PORT": port, "RANK": rank, "LOCAL_RANK": rank}
    truth |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    variables.update({name: value for name, value in truth.items() if name in variables})
