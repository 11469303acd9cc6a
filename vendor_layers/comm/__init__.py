"""The default communicators, over paddle.distributed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vendor_layers.comm.base import Communicator
from vendor_layers.comm.gloo import GlooCommunicator

if TYPE_CHECKING:
    from paddle.distributed.communication.group import Group

__all__ = ["Communicator", "default_communicator"]


def default_communicator(group: Group) -> Communicator:
    """Paddle's own collectives, made whole where the group runs on gloo."""
    if group.process_group.name().lower() == "gloo":
        return GlooCommunicator(group)
    return Communicator(group)
