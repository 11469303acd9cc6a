"""The part of a rank's state that moves on between updates, and a watch on the part that must not.

Forward draws random numbers and changes buffers, so those are copied at each step. The other
tensors are too large for that. Of each we keep a *stamp*, which tells if it has been written to.
"""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import math
from typing import Any

from paddle import Tensor, nn

from vendor_layers.checkpoint.formats.copies import is_statistic
from vendor_layers.checkpoint.formats.dtypes import raw
from vendor_layers.checkpoint.formats.native import rank_files
from vendor_layers.checkpoint.live import changes, saving
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.live.model import Describe, LocalTensor, describe
from vendor_layers.checkpoint.live.optimizer import LiveOptimizer, has_share, require_scaler
from vendor_layers.checkpoint.rescuing import deposits
from vendor_layers.checkpoint.rescuing.deposits import Deposit, Holding, Values
from vendor_layers.errors import UsageError
from vendor_layers.mesh import random
from vendor_layers.mesh.axes import PIPELINE
from vendor_layers.mesh.records import record_of
from vendor_layers.paddle_internals import amp, optimizers
from vendor_layers.paddle_internals.optimizer_state import OptimizerState
from vendor_layers.paddle_internals.runs import run_of
from vendor_layers.paddle_internals.storage import UNVERSIONED_WRITES, has_value
from vendor_layers.patching import engine
from vendor_layers.patching.wrappers import Function, wrapping
from vendor_layers.training import portions

# A kernel may write to a buffer and leave no trace, so one up to this size is always copied.
_SMALL_ELEMENTS = 2**16
_Stamp = tuple[tuple[int, ...], int]  # the addresses through which it is written, and its version


class OwnState:
    """`describe` gives the tensors of `model` that are saved."""

    def __init__(
        self,
        coordinator: Coordinator,
        model: nn.Layer,
        describe: Describe,
        optimizer: Any,
        scaler: Any,
    ) -> None:
        self._coordinator, self._model, self._describe = coordinator, model, describe
        self._optimizer, self._scaler = optimizer, scaler if require_scaler(scaler) else None
        self._inner = OptimizerState(optimizer)
        self._copied: set[str] = set()
        self._written: set[int] = set()  # the addresses of tensors and of their values
        self._counts: dict[str, Any] = {}
        self._strays: dict[str, int] = {}  # the last step before which each changed out of turn
        self._list_tensors()
        self._stamps = {name: self._stamp(name) for name in self._buffers.keys() - self._copied}

    def _list_tensors(self) -> None:
        tensors = self._describe()
        self._live_optimizer = LiveOptimizer(self._optimizer, tensors)
        self._tensors = {local.name: local for local in changes.as_stored(tensors)[0]}
        self._trained = {id(p) for p in self._model.parameters() if not p.stop_gradient}
        self._trained |= {id(local.tensor) for local in tensors if not local.tensor.stop_gradient}
        owners = {
            id(buffer): (layer, name)
            for layer in self._model.sublayers(include_self=True)
            for name, buffer in layer.named_buffers(include_sublayers=False)
        }
        for local in tensors:
            for weight in (local.tensor, local.encoding.scales) if local.encoding else ():
                owners.pop(id(weight), None)
        self._buffers = {t.name: owners[id(t.tensor)] for t in tensors if id(t.tensor) in owners}
        for name, local in self._tensors.items():
            is_small = name in self._buffers and math.prod(local.shape) <= _SMALL_ELEMENTS
            if is_small or is_statistic(name):
                self._copied.add(name)

    def _list_holdings(self) -> None:
        self._list_tensors()
        coordinator, tags = self._coordinator, {}
        for name, local in self._tensors.items():
            apart = () if local.tensor.stop_gradient else record_of(local.tensor).distinct
            checksum = saving.line_of("model", local, coordinator.size)[-1]
            tags[name] = str([checksum, *(coordinator.place[axis] for axis in sorted(apart))])
        self._frozen, optimizer = self._frozen_now(), self._live_optimizer
        updated = [
            p for p in optimizer.parameters if p.name not in self._frozen or optimizer.slots(p)
        ]
        stage = coordinator.place[PIPELINE]
        self._holdings = [
            Holding(section, t.name, stage, t.place, tags[t.name], has_share(t))
            for section, tensors in (("model", self._tensors.values()), ("optimizer", updated))
            for t in tensors
        ]

    def _frozen_now(self) -> set[str]:
        return {name for name, local in self._tensors.items() if local.tensor.stop_gradient}

    def is_updated_by(self, optimizer: Any) -> bool:
        groups = optimizers.parameter_groups(optimizer)
        is_ours = optimizer is self._inner.inner
        return is_ours or any(id(p) in self._trained for group in groups for p in group)

    def watching_writes(self) -> engine.Handle:
        """Those that leave a tensor's version as it is, until the handle is undone."""

        def wrapper(original: Function) -> Function:
            @functools.wraps(original)
            def write(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
                self._written.update((id(tensor), tensor.data_ptr()))
                return original(tensor, *args, **kwargs)

            return write

        return engine.apply(wrapping({f"paddle.Tensor.{n}": wrapper for n in UNVERSIONED_WRITES}))

    def _tensor(self, name: str) -> Tensor:
        """A layer may have replaced its buffer."""
        owner = self._buffers.get(name)
        return getattr(*owner) if owner else self._tensors[name].tensor

    def _stamp(self, name: str) -> _Stamp:
        if (tensor := self._tensor(name)) is None:
            return (), 0
        # Under sharding its memory comes and goes, and is copied back to the run unchanged.
        if (run := run_of(tensor)) is not None:
            return (id(tensor), id(run)), tensor.inplace_version + run.inplace_version
        return (tensor.data_ptr(),) if has_value(tensor) else (), tensor.inplace_version

    def overwritten(self) -> list[str]:
        """The tensors of which there is no copy, and that have changed since the last update."""
        return [
            name
            for name, stamp in self._stamps.items()
            if name in self._tensors
            if self._stamp(name) != stamp or not self._written.isdisjoint(stamp[0])
        ]

    def _read_counts(self) -> dict[str, Any]:
        """They move with each call of the scheduler's `step` and the scaler's `update`."""
        scaler = self._scaler and amp.scaler_state(self._scaler)[1:]
        epoch = getattr(self._inner.learning_rate, "last_epoch", None)
        return {"The learning-rate scheduler": epoch, "The loss scaler": scaler}

    def _is_habit(self, name: str, step: int) -> bool:
        """Note a change between two updates. One may be an event, such as the end of an epoch."""
        earlier, self._strays[name] = self._strays.get(name), step
        return earlier == step - 1

    def check_counts(self, step: int) -> None:
        now = self._read_counts()
        for name, old in self._counts.items():
            if now[name] != old and self._is_habit(name, step):
                raise _out_of_turn(name)

    def before_update(self, step: int, extra: Any) -> Deposit:
        for name in self.overwritten():
            is_habit = self._is_habit(name, step)
            if is_habit and id(self._tensor(name)) in self._trained:
                raise _out_of_turn(name)
            if is_habit or name in self._buffers:  # one load must not make us copy frozen weights
                self._copied.add(name)
        # That reads all the weights, so as a rule only at powers of two.
        if step & (step - 1) == 0 or self._frozen != self._frozen_now():
            self._list_holdings()
        self._before = self._values(extra)
        return Deposit(step, self._coordinator.place, self._holdings, self._before)

    def after_update(self, extra: Any) -> Values:
        """The values that have changed since `before_update`."""
        for local in self._tensors.values():
            if run_of(local.tensor) is not None:  # the block may have set the whole parameter
                portions.held_values(local.tensor)
        self._written.clear()
        self._stamps = {n: self._stamp(n) for n in self._tensors if n not in self._copied}
        self._counts = self._read_counts()
        return {k: text for k, text in self._values(extra).items() if self._before.get(k) != text}

    def _values(self, extra: Any) -> Values:
        found = {deposits.STREAM + n: state for n, state in random.exported_streams().items()}
        found[deposits.OPTIMIZER] = self._live_optimizer.settings()
        found[deposits.SCALER] = saving.scaler_state(self._scaler)
        for name, local in self._tensors.items():
            if name in self._copied and (tensor := self._tensor(name)) is not None:
                found[deposits.TENSOR + name] = self._copy(local, tensor)
        texts = {key: json.dumps(value) for key, value in found.items()}
        return texts | {deposits.EXTRA: rank_files.encode({}, extra).decode()}

    def _copy(self, local: LocalTensor, tensor: Tensor) -> dict[str, Any]:
        if tensor is not local.tensor:
            local = dataclasses.replace(describe(local.name, tensor, None), names=local.names)
        return {
            "line": saving.line_of("model", local, self._coordinator.size),
            "shape": local.shape,
            "is_run": local.window is not None,
            "bytes": base64.b64encode(raw(local.peek())).decode(),
        }

    def survey(self) -> saving.Survey:
        return saving.Survey(self._coordinator, self._describe, self._optimizer)


def _out_of_turn(name: str) -> UsageError:
    return UsageError(
        f"{name} changes between the updates, so a rescue could not save a finished step. Change "
        "it inside `with rescue.updating():`, after the optimizer's step."
    )
