"""The ranks that save or load together. They talk from host to host, so never wait on a device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import paddle

from vendor_layers.comm import calls, mailboxes
from vendor_layers.errors import CheckpointError, UsageError
from vendor_layers.mesh.axes import AXES, DATA, current_mesh
from vendor_layers.paddle_internals.groups import all_ranks


class Coordinator:
    """`axes` has the size of each axis of the mesh, and `place` this rank's index along it."""

    def __init__(self) -> None:
        self.size: int = paddle.distributed.get_world_size()
        self.rank: int = paddle.distributed.get_rank()
        if self.size > 1 and not paddle.distributed.is_initialized():
            raise UsageError(
                f"{self.size} ranks are running, but have no groups yet. Call "
                "mpu.initialize_model_parallel() before saving or loading a checkpoint."
            )
        mesh = current_mesh()
        self.axes = {axis: mesh.size(axis) for axis in AXES}
        self.place = {axis: mesh.rank(axis) for axis in AXES}
        if math.prod(self.axes.values()) != self.size:  # as without fleet
            self.axes = dict.fromkeys(AXES, 1) | {DATA: self.size}
            self.place = dict.fromkeys(AXES, 0) | {DATA: self.rank}

    def together(self, activity: str, step: Callable[[], Any]) -> list[Any]:
        """Every rank's result of `step`, as JSON data. If one rank fails, all raise."""
        if self.size == 1:
            return [step()]
        mailboxes.mailbox()  # now, so that the others can tell if this rank dies in the step
        try:
            result = step()
        except Exception as error:
            self._exchange(activity, {"error": str(error) or repr(error)})
            raise
        replies = self._exchange(activity, {"result": result})
        for rank, reply in enumerate(replies):
            if "error" in reply:
                raise CheckpointError(f"On rank {rank}: {reply['error']}")
        return [reply["result"] for reply in replies]

    def on_first_rank(self, activity: str, step: Callable[[], Any]) -> Any:
        """As `together`, but only the first rank runs `step`, and all get its result."""
        return self.together(activity, lambda: None if self.rank else step())[0]

    def _exchange(self, activity: str, message: dict[str, Any]) -> list[dict[str, Any]]:
        mine = message | {"activity": activity}
        replies = mailboxes.exchange(all_ranks(), "checkpoint", mine, activity)
        activities = [reply["activity"] for reply in replies]
        if set(activities) != {activity}:
            raise calls.disagreement(range(self.size), activities)
        return replies
