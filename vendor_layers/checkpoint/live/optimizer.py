"""A live optimizer's state, keyed by the structured names of its parameters."""

from __future__ import annotations

import copy
import dataclasses
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from vendor_layers.checkpoint.formats.stored import COUNTERS, MASTER
from vendor_layers.checkpoint.live.model import Live
from vendor_layers.errors import CheckpointError, UnsupportedError, UsageError
from vendor_layers.layout import Layout, Shard


def _unwrap(optimizer: Any) -> tuple[Optimizer, Any]:
    """The optimizer inside fleet's wrappers, and the wrapper for `split_param` if there is one."""
    splitter = None
    while True:
        kind, fields = type(optimizer).__name__, getattr(optimizer, "__dict__", {})
        if "_slice_params" in fields:
            splitter = optimizer
        elif fields.get("tensor_fusion") or kind.startswith("GroupSharded"):
            raise UnsupportedError(
                f"{kind} joins the state of many parameters in buffers that cannot be saved or "
                "loaded. Use fleet's sharding_degree, without tensor_fusion."
            )
        if "_inner_opt" not in fields:
            break
        optimizer = optimizer._inner_opt
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"Expected a paddle.optimizer.Optimizer or None, not {kind}.")
    if "inner_optimizer" in fields or isinstance(optimizer, paddle.optimizer.LBFGS):
        raise UnsupportedError(
            f"{kind} keeps state that is not per parameter. Save the model without it."
        )
    return optimizer, splitter


def _slices(splitter: Any, model: Sequence[Live]) -> dict[int, Live | None]:
    """Under `split_param` the optimizer updates runs of flattened, padded parameters.

    Returns each run by its id, or None where this rank has none of that parameter.
    """
    splitter._collect_comm_buffers()
    views = {
        name: view
        for buffer in splitter._comm_buffer_list
        for name, view in buffer._sharding_param_grad_view.items()
    }
    found: dict[int, Live | None] = {}
    for live in model:
        run, view = splitter._slice_params.get(live.tensor.name), views.get(live.tensor.name)
        if run is None:
            continue
        found[id(run)] = None
        if view is not None and view._param_begin < view._param_end:
            if not run._is_initialized():
                view.fill_slice_param(run)  # gives it its shape, as the first step would
            size = math.prod(live.shard.shape)
            start, stop = (
                min(int(at - view._index), size) for at in (view._param_begin, view._param_end)
            )
            found[id(run)] = Live(live.names, run, live.shard, window=(start, stop))
    return found


class LiveOptimizer:
    """Under fleet's sharding, `parameters` are only those whose state this rank holds."""

    def __init__(self, optimizer: Any, model: Sequence[Live]) -> None:
        inner, splitter = _unwrap(optimizer)
        self._inner = inner
        listed = list(inner._param_groups or inner._parameter_list or [])
        grouped = bool(listed) and isinstance(listed[0], dict)
        self._groups: list[Any] = listed if grouped else [listed]
        known = _slices(splitter, model) if splitter else {id(live.tensor): live for live in model}
        self.parameters: list[Live] = []
        for group in self._groups:
            for parameter in group["params"] if grouped else group:
                if id(parameter) not in known:
                    raise UsageError(
                        f"The optimizer updates {parameter.name}, which is not in the model. Pass "
                        "a layer that holds all of the optimizer's parameters."
                    )
                if live := known[id(parameter)]:
                    self.parameters.append(live)

    def _key(self, parameter: Live) -> str:
        return self._masters.get(parameter.tensor.name, parameter.tensor).name

    @property
    def _masters(self) -> dict[str, Tensor]:
        return getattr(self._inner, "_master_weights", {})

    def slots(self, parameter: Live) -> dict[str, Live]:
        """The state that exists for a parameter. Paddle creates it at the first step."""
        key, prefix = self._key(parameter), f"{self._inner._name}_"
        found = {
            slot.removeprefix(prefix): tensors[key]
            for slot, tensors in self._inner._accumulators.items()
            if key in tensors
        }
        if parameter.tensor.name in self._masters:
            found[MASTER] = self._masters[parameter.tensor.name]
        return {slot: _describe(parameter, slot, tensor) for slot, tensor in found.items()}

    def state(self) -> list[Live]:
        # What set_state_dict was given waits in this holder until the first step.
        waiting = list(self._inner._accumulators_holder)
        self._create(
            [p for p in self.parameters if any(n.startswith(f"{self._key(p)}_") for n in waiting)]
        )
        found = (live for parameter in self.parameters for live in self.slots(parameter).values())
        return [live for live in found if live.window is None or live.shape != (0,)]

    def _create(self, parameters: Sequence[Live]) -> None:
        chosen = {id(parameter.tensor) for parameter in parameters}
        block = paddle.base.framework.default_main_program().global_block()
        with paddle.no_grad():
            for group in self._groups:
                members = group["params"] if isinstance(group, dict) else group
                if members := [parameter for parameter in members if id(parameter) in chosen]:
                    request = {**group, "params": members} if isinstance(group, dict) else members
                    self._inner._create_accumulators(block, request)

    @contextmanager
    def with_state_for(self, parameters: Sequence[Live]) -> Iterator[None]:
        """Give these parameters their slots and drop the others', unless the block fails."""
        inner = self._inner
        fields = ("_accumulators", "_master_weights", "_already_create_accumulator")
        before = {name: getattr(inner, name) for name in (*fields, "_accumulators_holder")}
        for name in fields:
            setattr(inner, name, copy.copy(before[name]))
        inner._accumulators.update({k: dict(v) for k, v in inner._accumulators.items()})
        inner._accumulators_holder = {}
        try:
            kept = {id(parameter) for parameter in parameters}
            for parameter in self.parameters:
                if id(parameter) not in kept:
                    for tensors in inner._accumulators.values():
                        tensors.pop(self._key(parameter), None)
                    self._masters.pop(parameter.tensor.name, None)
                    inner._already_create_accumulator.discard(parameter.tensor.name)
            self._create(parameters)
            yield
        except BaseException:
            vars(inner).update(before)
            raise
        if getattr(inner, "_use_multi_tensor", False):  # its lists may hold dropped slots
            for name, lists in vars(inner).items():
                if (
                    name.endswith("_dict")
                    and isinstance(lists, dict)
                    and "FP32_DenseTensor" in lists
                ):
                    lists.update({k: v and [[] for _ in v] for k, v in lists.items()})

    def settings(self) -> dict[str, Any]:
        """The class and the learning-rate state, as JSON data."""
        rate = self._inner._learning_rate
        scheduled = isinstance(rate, LRScheduler)
        state = rate.state_dict() if scheduled else rate
        return {
            "class": type(self._inner).__name__,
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
            self._inner.set_lr(stored["learning_rate"])
            return
        with warnings.catch_warnings():
            # LinearWarmup says this of its own inner schedule, and then does restore it.
            warnings.filterwarnings("ignore", "There are some unused values in state_dict")
            self._inner._learning_rate.set_state_dict(stored["learning_rate"])


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    raise UnsupportedError(
        f"The learning-rate scheduler's state holds a {type(value).__name__}. Only numbers, "
        "strings, lists and dicts can be saved."
    )


def _describe(parameter: Live, slot: str, tensor: Tensor) -> Live:
    names = [f"{parameter.name}/{slot}"]
    if parameter.window is None or slot in COUNTERS:
        return Live(names, tensor, _shard(parameter, slot, tensor))
    if tensor.shape != parameter.tensor.shape:
        raise UnsupportedError(f"The layout of {names[0]} under split_param is unknown.")
    return Live(names, tensor, parameter.shard, window=parameter.window)


def _shard(parameter: Live, slot: str, tensor: Tensor) -> Shard:
    shape, shard = tuple(tensor.shape), parameter.shard
    if shard.layout.axis is None or (slot in COUNTERS and shape == (1,)):
        return Shard(Layout(shape))
    if shape == shard.shape:
        return shard
    if shape[1:] == shard.shape:  # a history, as in ASGD
        whole = (shape[0], *shard.layout.shape)
        layout = dataclasses.replace(shard.layout, shape=whole, axis=shard.layout.axis + 1)
        return Shard(layout, shard.degree, shard.rank)
    if shape in ((), (1,)):
        return Shard(Layout(shape))
    raise UnsupportedError(
        f"The optimizer's {slot} of {parameter.name} has shape {list(shape)}, and the parameter "
        f"{list(shard.shape)}, so its layout is unknown. Save the model without this optimizer."
    )
