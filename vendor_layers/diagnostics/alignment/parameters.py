"""Fingerprints a rank's initial weights, and the gradients and updates of each step."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.diagnostics.alignment.contents import (
    GRADIENT,
    UPDATE,
    WEIGHT,
    LayerFacts,
    ParameterFacts,
)
from vendor_layers.diagnostics.alignment.fingerprints import Fingerprint, Region, of_parameter
from vendor_layers.diagnostics.alignment.models import (
    FoundLayer,
    FoundModel,
    FoundParameter,
    LayerKey,
    ModelIndex,
    name_of,
)
from vendor_layers.paddle_internals import recorded
from vendor_layers.paddle_internals.parameters import Parameter
from vendor_layers.paddle_internals.runs import run_of
from vendor_layers.tensors.dtypes import dtype_name

_UNKNOWN = "The optimizer updates tensors that could not be traced to any parameter."
_BY_HAND = (
    "No optimizer of Paddle's takes the gradients, so on several ranks they are missing: there is "
    "no telling when they are complete."
)


class _Member(NamedTuple):
    """A parameter, or a run of it, and where it lies in a tensor that an optimizer updates."""

    found: FoundParameter
    region: Region
    within: slice = slice(None)


class _Pending(NamedTuple):
    members: list[_Member]
    tensor: Tensor
    gradient: Tensor
    before: np.ndarray


def _is_float(tensor: Tensor) -> bool:
    return dtype_name(tensor.dtype) in ("float16", "bfloat16", "float32", "float64")


def _fits(values: np.ndarray, region: Region) -> bool:
    if region.run:
        return values.size >= region.run[1] - region.run[0]
    return values.size == math.prod(span.size for span in region.spans)


class ParameterReader:
    def __init__(
        self,
        index: ModelIndex,
        add: Callable[[str, LayerKey, list[Fingerprint]], None],
        note: Callable[[str], None],
    ) -> None:
        self._index, self._add, self._note = index, add, note
        self._has_weight: set[FoundParameter] = set()
        self._runs: dict[str, tuple[int, int]] | None = None
        self._optimizer: Any = None
        self._pending: list[_Pending] = []
        self._updated: set[str] = set()
        self._has_optimizer: bool | None = None
        # Where no optimizer is to be watched: the weights as of the step's first backward.
        self._before: dict[FoundParameter, np.ndarray] = {}
        self._gradients: dict[FoundParameter, np.ndarray] = {}

    def begin_step(self) -> None:
        self._updated, self._before, self._gradients = set(), {}, {}

    def _values(self, kind: str, tensor: Tensor, region: Region) -> np.ndarray | None:
        values = recorded.host_gradient(tensor, [span.size for span in region.spans])
        if values is None or not _is_float(tensor):
            self._note(f"Some {kind}s in {dtype_name(tensor.dtype)} could not be read.")
            return None
        return values

    def _put(self, kind: str, member: _Member, tensor: Tensor, *arrays: np.ndarray | None) -> None:
        """`arrays` are the tensor's values, and for an update those before it and the gradient."""
        values, *others = (None if x is None else x.ravel()[member.within] for x in arrays)
        if values is not None and _fits(values, member.region):
            found = of_parameter(values, dtype_name(tensor.dtype), member.region, *others)
            self._add(kind, member.found.key, [found])
        elif values is not None:
            self._note(f"Some {kind}s no longer have the shapes of their parameters.")

    def _read(
        self,
        kind: str,
        found: FoundParameter,
        region: Region,
        tensor: Tensor,
        *others: np.ndarray | None,
    ) -> np.ndarray | None:
        values = self._values(kind, tensor, region)
        self._put(kind, _Member(found, region), tensor, values, *others)
        return values

    def _region(self, found: FoundParameter, run_name: str) -> Region | None:
        if self._runs is None:
            self._runs = recorded.sharded_runs()
        if run_name not in self._runs:
            return None
        region, (start, stop) = found.place.region, self._runs[run_name]
        size = math.prod(span.size for span in region.spans)  # the last runs are padded
        start, stop = max(0, min(start, size)), min(stop, size)
        return region._replace(run=(start, max(start, stop)))

    def read_initial_weights(self) -> None:
        if len(self._has_weight) == len(self._index.parameters):
            return
        for found, tensor in self._index.living():
            if found not in self._has_weight:
                run = run_of(tensor)
                region = None if run is None else self._region(found, run.name)
                self._read(WEIGHT, found, region or found.place.region, run if region else tensor)
        self._has_weight = set(self._index.parameters.values())

    def has_updated(self, pairs: list[tuple[Tensor, Tensor]]) -> bool:
        return any(f"{id(p)} {p.name}" in self._updated for p, _ in pairs)

    def before_update(
        self, optimizer: Any, pairs: list[tuple[Tensor, Tensor]], is_recorded: bool
    ) -> None:
        self._updated.update(f"{id(p)} {p.name}" for p, _ in pairs)
        self._has_optimizer, self._optimizer, self._pending = True, optimizer, []
        by_name = {p.name: found for found, p in self._index.living()} if is_recorded else {}
        for tensor, gradient in pairs if is_recorded else ():
            members = self._members(tensor, by_name)
            before = recorded.host_values(recorded.updated_copy(optimizer, tensor))
            if members and before is not None:
                self._pending.append(_Pending(members, tensor, gradient, before))
            else:
                self._note(_UNKNOWN)

    def _members(self, tensor: Tensor, by_name: dict[str, FoundParameter]) -> list[_Member]:
        """It is a parameter, a run of one, or a buffer that holds several."""
        if found := self._index.parameter(tensor):
            return [_Member(found, found.place.region)]
        if found := by_name.get(tensor.name):
            region = self._region(found, tensor.name)
            return [] if region is None else [_Member(found, region)]
        places = ((found, recorded.place_in(tensor, p)) for found, p in self._index.living())
        members = [_Member(found, found.place.region, place) for found, place in places if place]
        if members or not isinstance(tensor, Parameter):
            return members
        if (layer := recorded.layer_of(tensor)) is not None:
            self._index.add(recorded.outermost_holder(layer))
        if (found := self._index.parameter(tensor)) is None:
            number = sum(key.model is None for key in self._index.parameters) + 1
            key = LayerKey(None, f"(parameter {number})")
            found = self._index.add_parameter(key, tensor, None, FoundLayer(key))
        self.read_initial_weights()
        return [_Member(found, found.place.region)]

    def after_update(self) -> None:
        """Only now are the gradients sure to be clipped: a fused kernel does that as it goes."""
        optimizer, self._optimizer = self._optimizer, None
        while self._pending:
            members, tensor, gradient, before = self._pending.pop()
            updated = recorded.updated_copy(optimizer, tensor)
            sizes = self._values(GRADIENT, gradient, members[0].region)
            after = self._values(UPDATE, updated, members[0].region)
            for member in members:
                self._put(GRADIENT, member, gradient, sizes)
                self._put(UPDATE, member, updated, after, before, sizes)

    def read_present_gradients(self) -> None:
        for found, tensor in self._index.living():
            gradient = getattr(tensor, "main_grad", None)
            gradient = tensor.grad if gradient is None else gradient
            if gradient is not None and recorded.holds_gradient(gradient):
                values = self._read(GRADIENT, found, found.place.region, gradient)
                if values is not None and self._before:
                    self._gradients[found] = values

    def after_backward(self, is_recorded: bool) -> None:
        """A script that has no optimizer may change the weights itself, and clear the gradients."""
        trained = [pair for pair in self._index.living() if not pair[1].stop_gradient]
        if self._has_optimizer is None and trained:
            self._has_optimizer = recorded.has_optimizer([p for _, p in trained])
        if self._has_optimizer:
            return
        if not self._before:
            copies = ((found, recorded.host_values(tensor)) for found, tensor in trained)
            self._before = {found: values for found, values in copies if values is not None}
        if paddle.distributed.get_world_size() > 1:
            self._note(_BY_HAND)
        elif is_recorded:
            self.read_present_gradients()

    def read_update_by_hand(self) -> bool:
        """Whether there has been one."""
        living = (
            [(f, p) for f, p in self._index.living() if f in self._before] if self._before else []
        )
        if all(_are_equal(recorded.host_values(p), self._before[found]) for found, p in living):
            return False
        for found, tensor in living:
            others = self._before[found], self._gradients.get(found)
            self._read(UPDATE, found, found.place.region, tensor, *others)
        return True

    def facts(
        self, layers: dict[LayerKey, LayerFacts], labels: dict[FoundModel | None, str]
    ) -> dict[str, ParameterFacts]:
        """One whose layer is never called, as with a fused norm, follows the one before it."""
        facts, order = {}, [0, 0, 0]
        for number, (key, found) in enumerate(self._index.parameters.items()):
            owner, place = found.owner.key, found.place
            order = layers[owner].order if owner in layers else order
            names = [
                name_of(LayerKey(key.model, path), labels) for path in (key.path, *found.aliases)
            ]
            facts[names[0]] = ParameterFacts(
                names,
                list(place.shape),
                name_of(owner, labels),
                [*order, number],
                bool(place.region.part),
                place.has_shape,
            )
        return facts


def _are_equal(now: np.ndarray | None, before: np.ndarray) -> bool:
    return now is None or now.tobytes() == before.tobytes()
