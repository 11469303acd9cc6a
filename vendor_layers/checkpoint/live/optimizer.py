"""A live optimizer's state, keyed by the structured names of its parameters."""

from __future__ import annotations

import dataclasses
import json
import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.amp import AmpScaler
from paddle.optimizer.lr import CosineAnnealingWarmRestarts, LRScheduler

from vendor_layers.checkpoint.formats.stored import COUNTERS, MASTER
from vendor_layers.checkpoint.live.model import LocalTensor
from vendor_layers.core.layout import Layout, Shard
from vendor_layers.errors import CheckpointError, UnsupportedError, UsageError
from vendor_layers.mesh.records import portion_of
from vendor_layers.paddle_internals.optimizer_state import OptimizerState
from vendor_layers.paddle_internals.runs import as_updated


def _as_updated(local: LocalTensor) -> tuple[int, LocalTensor | None]:
    portion, updated = portion_of(local.tensor), as_updated(local.tensor)
    if portion is None or not portion.is_run:
        return id(updated), local if portion is None or portion.is_held else None
    return id(updated), LocalTensor(local.names, updated, local.shard, window=portion.window)


def _parameters_by_id(
    state: OptimizerState, model: Sequence[LocalTensor]
) -> dict[int, LocalTensor | None]:
    """Under sharding they may be runs, and None where this rank has none of that parameter."""
    if (runs := state.flattened_runs()) is None:
        return dict(map(_as_updated, model))
    found: dict[int, LocalTensor | None] = {}
    for local in model:
        if local.tensor.name in runs:
            run, start, stop = runs[local.tensor.name]
            size = math.prod(local.shard.shape)
            window = min(start, size), min(stop, size)
            found[id(run)] = (
                LocalTensor(local.names, run, local.shard, window=window) if stop else None
            )
    return found


class LiveOptimizer:
    """Under fleet's sharding, `parameters` are only those whose state this rank holds."""

    def __init__(self, optimizer: Any, model: Sequence[LocalTensor]) -> None:
        self._state = OptimizerState(optimizer)
        known = _parameters_by_id(self._state, model)
        self.parameters: list[LocalTensor] = []
        for parameter in self._state.parameters:
            if id(parameter) not in known:
                if parameter.stop_gradient and not self._state.slots(parameter):
                    continue  # such as the stand-in of a pipeline stage that trains nothing
                raise UsageError(
                    f"The optimizer updates {parameter.name}, which is not in the model. Pass "
                    "a layer that holds all of the optimizer's parameters."
                )
            if local := known[id(parameter)]:
                self.parameters.append(local)

    def slots(self, parameter: LocalTensor) -> dict[str, LocalTensor]:
        """The state that exists for a parameter. Paddle creates it at the first step."""
        found = self._state.slots(parameter.tensor)
        if (master := self._state.master(parameter.tensor)) is not None:
            found[MASTER] = master
        return {slot: _describe(parameter, slot, tensor) for slot, tensor in found.items()}

    def state(self) -> list[LocalTensor]:
        self._state.create_queued_slots([parameter.tensor for parameter in self.parameters])
        return [
            local
            for parameter in self.parameters
            for local in self.slots(parameter).values()
            # Paddle counts no steps for an empty shard, so the other ranks' count is the true one.
            if has_share(parameter) or (parameter.window is None and 0 in local.shape)
        ]

    def with_state_for(self, parameters: Sequence[LocalTensor]) -> AbstractContextManager[None]:
        """Give these parameters their slots and drop the others', unless the block fails."""
        kept = set(map(id, parameters))
        dropped = [parameter.tensor for parameter in self.parameters if id(parameter) not in kept]
        return self._state.with_slots_for([parameter.tensor for parameter in parameters], dropped)

    def settings(self) -> dict[str, Any]:
        """The class and the learning-rate state, as JSON data."""
        rate = self._state.learning_rate
        scheduled = isinstance(rate, LRScheduler)
        state = rate.state_dict() if scheduled else rate
        return {
            "class": type(self._state.inner).__name__,
            "scheduler": type(rate).__name__ if scheduled else None,
            "learning_rate": json.loads(json.dumps(state, default=_plain)),
        }

    def check_settings(self, stored: dict[str, Any]) -> None:
        mine = self.settings()
        if stored["class"] != mine["class"]:
            raise CheckpointError(
                f"The checkpoint's optimizer is {stored['class']}, not {mine['class']}. Build that "
                "one, or load the model without an optimizer."
            )
        if stored["scheduler"] != mine["scheduler"]:
            theirs, ours = (found["scheduler"] or "a constant" for found in (stored, mine))
            raise CheckpointError(
                f"The checkpoint's learning rate is {theirs}, but the optimizer's is {ours}. "
                "Load with the same kind, and then call set_lr_scheduler to change it."
            )
        if mine["scheduler"] and (
            lacking := set(mine["learning_rate"]) - set(stored["learning_rate"])
        ):
            raise CheckpointError(
                f"The checkpoint's {mine['scheduler']} has no {', '.join(sorted(lacking))}. "
                "Build the scheduler as it was built for the save."
            )

    def restore_settings(self, stored: dict[str, Any]) -> None:
        if stored["scheduler"] is None:
            self._state.inner.set_lr(stored["learning_rate"])
            return
        with warnings.catch_warnings():
            # LinearWarmup says this of its own inner schedule, and then does restore it.
            warnings.filterwarnings("ignore", "There are some unused values in state_dict")
            rate, state = self._state.learning_rate, stored["learning_rate"]
            if isinstance(rate, CosineAnnealingWarmRestarts):  # its state omits its cycle
                rate.step(state["last_epoch"])
            rate.set_state_dict(state)


def has_share(parameter: LocalTensor) -> bool:
    """False if this rank holds no element of it, and others do."""
    return 0 not in parameter.shape or 0 in parameter.shard.layout.shape


def require_scaler(scaler: Any) -> bool:
    """Whether there is one, and it is enabled."""
    if scaler is not None and not isinstance(scaler, AmpScaler):
        raise UsageError(f"scaler must be a paddle.amp.GradScaler, not {type(scaler).__name__}.")
    return scaler is not None and scaler.is_enable()


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    raise UnsupportedError(
        f"The learning-rate scheduler's state holds a {type(value).__name__}. Only numbers, "
        "strings, lists and dicts can be saved."
    )


def _describe(parameter: LocalTensor, slot: str, tensor: Tensor) -> LocalTensor:
    names = [f"{parameter.name}/{slot}"]
    if parameter.window is None or slot in COUNTERS:
        return LocalTensor(names, tensor, _shard(parameter, slot, tensor))
    if tensor.shape != parameter.tensor.shape:
        raise UnsupportedError(f"The layout of {names[0]} under sharding is unknown.")
    return LocalTensor(names, tensor, parameter.shard, window=parameter.window)


def _shard(parameter: LocalTensor, slot: str, tensor: Tensor) -> Shard:
    shape, shard = tuple(tensor.shape), parameter.shard
    if shard.layout.axis is None or (slot in COUNTERS and shape == (1,)):
        return Shard(Layout(shape))
    if shape == shard.shape:
        return shard
    if shape[1:] == shard.shape:  # a history, as in ASGD
        whole = (shape[0], *shard.layout.shape)
        return shard.with_layouts(
            lambda own: dataclasses.replace(own, shape=whole, axis=(own.axis or 0) + 1)
        )
    if shape in ((), (1,)):
        return Shard(Layout(shape))
    raise UnsupportedError(
        f"The optimizer's {slot} of {parameter.name} has shape {list(shape)}, and the parameter "
        f"{list(shard.shape)}, so its layout is unknown. Save the model without this optimizer."
    )
