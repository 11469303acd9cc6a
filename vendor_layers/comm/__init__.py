"""The default communicators, over paddle.distributed."""

from __future__ import annotations

from vendor_layers.comm.base import Communicator
from vendor_layers.comm.gloo import GlooCommunicator
from vendor_layers.comm.host_sockets import HostSockets, NotOneHost
from vendor_layers.comm.transfers import Transfer
from vendor_layers.paddle_internals.groups import Group, Library

__all__ = ["Communicator", "HostSockets", "NotOneHost", "Transfer", "default_communicator"]


def default_communicator(group: Group) -> Communicator:
    """Paddle's own collectives, made whole where the group runs on gloo."""
    if Library(group.process_group).is_gloo:
        return GlooCommunicator(group)
    return Communicator(group)
