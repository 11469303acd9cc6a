"""The ranks that save or load together. They talk through the store, so never wait on a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from vendor_layers.comm import rendezvous
from vendor_layers.errors import CheckpointError, UsageError


class Job:
    def __init__(self) -> None:
        self.size: int = paddle.distributed.get_world_size()
        self.rank: int = paddle.distributed.get_rank()
        if self.size > 1 and not paddle.distributed.is_initialized():
            raise UsageError(
                f"{self.size} ranks are running, but have no groups yet. Call "
                "mpu.initialize_model_parallel() before saving or loading a checkpoint."
            )

    def together(self, activity: str, step: Callable[[], Any]) -> list[Any]:
        """Every rank's result of `step`, as JSON data. If one rank fails, all raise."""
        if self.size == 1:
            return [step()]
        group = paddle.distributed.get_group()
        try:
            result = step()
        except Exception as error:
            rendezvous.exchange(group, activity, {"error": str(error) or repr(error)})
            raise
        replies = rendezvous.exchange(group, activity, {"result": result})
        for rank, reply in enumerate(replies):
            if "error" in reply:
                raise CheckpointError(f"On rank {rank}: {reply['error']}")
        return [reply["result"] for reply in replies]
