"""Fleet's hybrid groups and its strategy."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology

from vendor_layers.errors import BackendError
from vendor_layers.paddle_internals.groups import Group

# Our name for each of fleet's axes: its name in the topology, and in its group's getter.
_AXES = {
    "data": ("data", "data"),
    "sharding": ("sharding", "sharding"),
    "pipeline": ("pipe", "pipe"),
    "context": ("sep", "sep"),
    "tensor": ("model", "model"),
}
MAKE_GROUPS = f"{topology.__name__}.HybridCommunicateGroup.__init__"
_KNOWN_DEGREES = ("dp_degree", "sharding_degree", "pp_degree", "sep_degree", "mp_degree")


# It gives fleet's HybridCommunicateGroup, or None before `fleet.init`.
hybrid_groups = functools.partial(getattr, topology, "_HYBRID_PARALLEL_GROUP")


def initialize(data: int, tensor: int, pipeline: int, context: int = 1, sharding: int = 1) -> None:
    fleet.set_log_level("WARNING")
    strategy = fleet.DistributedStrategy()
    if not hasattr(strategy, "hybrid_configs"):
        raise BackendError(
            f"The fleet of Paddle {paddle.__version__} does not work with the installed protobuf. "
            "Run `pip install 'protobuf<7'`."
        )
    degrees = {"dp": data, "mp": tensor, "pp": pipeline, "sep": context, "sharding": sharding}
    strategy.hybrid_configs = {f"{axis}_degree": size for axis, size in degrees.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Currently not a parallel execution environment")
        warnings.filterwarnings("ignore", "Current global rank .* is not in group")
        fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")


def forget() -> None:
    topology._HYBRID_PARALLEL_GROUP = None
    vars(fleet.fleet).pop("_hcg", None)  # PaddleNLP asks whether the attribute exists


def axis_groups(hybrid: Any) -> dict[str, Group]:
    """This rank's group along each axis. Fleet builds none for a `sep_degree` of 1."""
    return {
        axis: getattr(hybrid, f"get_{getter}_parallel_group")()
        for axis, (_, getter) in _AXES.items()
        if axis != "context" or hybrid.get_sep_parallel_world_size() > 1
    }


def all_groups(hybrid: Any) -> list[Group]:
    return [value for value in vars(hybrid).values() if isinstance(value, Group)]


def dimensions(hybrid: Any) -> dict[str, int]:
    """The size of each axis. Ranks are numbered with the last counting fastest."""
    shape, ours = hybrid.topology(), {name: axis for axis, (name, _) in _AXES.items()}
    return {
        ours.get(name, f"fleet's {name}"): shape.get_dim(name)
        for name in shape.get_hybrid_group_names()
    }


def _hybrid_configs() -> dict[str, Any]:
    """Empty if the groups were made without `fleet.init`."""
    strategy = fleet.fleet._user_defined_strategy if hybrid_groups() is not None else None
    return {} if strategy is None else strategy.hybrid_configs


def other_degrees(hybrid: Any) -> dict[str, int]:
    """The axes of more than one rank, built or only asked for, that `axis_groups` leaves out."""
    shape, known = hybrid.topology(), [name for name, _ in _AXES.values()]
    built = {n: shape.get_dim(n) for n in shape.get_hybrid_group_names() if n not in known}
    asked = {
        key: value
        for key, value in _hybrid_configs().items()
        if key.endswith("_degree") and key not in _KNOWN_DEGREES
    }
    return {name: size for name, size in (built | asked).items() if size > 1}


def tensor_option(name: str) -> bool:
    """A flag of `hybrid_configs["mp_configs"]`."""
    configs = _hybrid_configs()
    return bool(configs and getattr(configs["mp_configs"], name))
