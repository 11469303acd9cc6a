"""An optimizer's state: its slots for each parameter, and its learning rate."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.optimizer import Optimizer

from vendor_layers.core import settings
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.paddle_internals.autograd import all_objects
from vendor_layers.paddle_internals.optimizers import parameters_of
from vendor_layers.paddle_internals.runs import as_updated

_SLOT_FIELDS = ("_accumulators", "_master_weights", "_already_create_accumulator")


class OptimizerState:
    """Under fleet's sharding, `parameters` are only those whose state this rank holds."""

    def __init__(self, optimizer: Any) -> None:
        self._splitter: Any = None
        while True:
            kind, fields = type(optimizer).__name__, getattr(optimizer, "__dict__", {})
            if "_slice_params" in fields:
                self._splitter = optimizer
            elif fields.get("tensor_fusion"):
                raise UnsupportedError(
                    f"{kind} joins the state of many parameters in buffers that cannot be saved or "
                    "loaded. Use fleet's sharding_degree, without tensor_fusion."
                )
            inside = fields.get("_inner_opt", fields.get("_optim", optimizer))
            if inside is optimizer or inside is None:
                break
            optimizer = inside
        if not isinstance(optimizer, Optimizer):
            raise UsageError(f"Expected a paddle.optimizer.Optimizer or None, not {kind}.")
        if "inner_optimizer" in fields or isinstance(optimizer, paddle.optimizer.LBFGS):
            raise UnsupportedError(
                f"{kind} keeps state that is not per parameter. Save the model without it."
            )
        if core.is_compiled_with_xpu() and settings.text("xpu_adamw_moment_dtype") == "fp16":
            raise UnsupportedError(
                "Under xpu_adamw_moment_dtype=fp16 each rank scales its moments by a .SCALE_VALUE "
                "that a checkpoint cannot carry. Unset it, or save the model without the optimizer "
                "and each rank's optimizer.state_dict() with paddle.save."
            )
        self.inner = optimizer
        listed = list(optimizer._param_groups or optimizer._parameter_list or [])
        grouped = bool(listed) and isinstance(listed[0], dict)
        self._groups: list[Any] = listed if grouped else [listed]
        listed = [p for g in self._groups for p in (g["params"] if grouped else g)]
        self.parameters = list(map(as_updated, listed))

    def flattened_runs(self) -> dict[str, tuple[Tensor, int, int]] | None:
        """Under `split_param` the optimizer updates runs of flattened, padded parameters.

        Returns each run, and where it starts and stops, by the name of its parameter.
        """
        if self._splitter is None:
            return None
        self._splitter._collect_comm_buffers()
        runs = {name: (run, 0, 0) for name, run in self._splitter._slice_params.items()}
        for buffer in self._splitter._comm_buffer_list:
            for name, view in buffer._sharding_param_grad_view.items():
                if name in runs and view._param_begin < view._param_end:
                    run = runs[name][0]
                    if not run._is_initialized():
                        view.fill_slice_param(run)  # gives it its shape, as the first step would
                    start, stop = view._param_begin - view._index, view._param_end - view._index
                    runs[name] = run, int(start), int(stop)
        return runs

    @property
    def learning_rate(self) -> Any:
        """A number or a scheduler."""
        return self.inner._learning_rate

    @property
    def _masters(self) -> dict[str, Tensor]:
        return getattr(self.inner, "_master_weights", {})

    def master(self, parameter: Tensor) -> Tensor | None:
        return self._masters.get(parameter.name)

    def _key(self, parameter: Tensor) -> str:
        return self._masters.get(parameter.name, parameter).name

    def slots(self, parameter: Tensor) -> dict[str, Tensor]:
        """Those that exist. Paddle creates them at the first step."""
        key, prefix = self._key(parameter), f"{self.inner._name}_"
        slots = self.inner._accumulators.items()
        return {slot.removeprefix(prefix): found[key] for slot, found in slots if key in found}

    def create_queued_slots(self, parameters: Sequence[Tensor]) -> None:
        """What `set_state_dict` was given waits in a holder until the first step."""
        names = self.inner._accumulators_holder
        owners = {name[: gap.start()] for name in names for gap in re.finditer("_", name)}
        self._create([parameter for parameter in parameters if self._key(parameter) in owners])

    def _create(self, parameters: Sequence[Tensor]) -> None:
        chosen = set(map(id, parameters))
        block = paddle.base.framework.default_main_program().global_block()
        with paddle.no_grad():
            for group in self._groups:
                members = group["params"] if isinstance(group, dict) else group
                if members := [p for p in map(as_updated, members) if id(p) in chosen]:
                    request = {**group, "params": members} if isinstance(group, dict) else members
                    self.inner._create_accumulators(block, request)

    @contextmanager
    def with_slots_for(self, kept: Sequence[Tensor], dropped: Sequence[Tensor]) -> Iterator[None]:
        """Give the first their slots and drop the others', unless the block fails."""
        inner = self.inner
        before = {name: getattr(inner, name) for name in (*_SLOT_FIELDS, "_accumulators_holder")}
        for name in _SLOT_FIELDS:
            setattr(inner, name, copy.copy(before[name]))
        inner._accumulators.update({k: dict(v) for k, v in inner._accumulators.items()})
        inner._accumulators_holder = {}
        try:
            for parameter in dropped:
                for tensors in inner._accumulators.values():
                    tensors.pop(self._key(parameter), None)
                self._masters.pop(parameter.name, None)
                inner._already_create_accumulator.discard(parameter.name)
            self._create(kept)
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


def refresh_master_weights(parameters: Sequence[Tensor]) -> None:
    """After new values were put into 16-bit parameters, which the next update would overwrite."""
    narrow = {id(parameter) for parameter in parameters if parameter.element_size() == 2}
    for item in all_objects() if narrow else ():
        masters = vars(item).get("_master_weights", {}) if issubclass(type(item), Optimizer) else {}
        for parameter in parameters_of(item) if masters else ():
            if id(parameter) in narrow and parameter.name in masters:
                masters[parameter.name].copy_(
                    as_updated(parameter).detach().astype("float32"), True
                )
