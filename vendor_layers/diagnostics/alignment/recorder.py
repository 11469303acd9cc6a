"""Follows one rank through a script's first steps, and fingerprints what it sees.

It only copies tensors to the host. So it runs no kernel, draws no random number and waits for no
other rank.
"""

from __future__ import annotations

import dataclasses
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from vendor_layers import resolver
from vendor_layers.core.precision import current_precision
from vendor_layers.diagnostics.alignment import contents, fingerprints, positions
from vendor_layers.diagnostics.alignment.contents import LayerFacts, RunRecord, StepRecord
from vendor_layers.diagnostics.alignment.fingerprints import Fingerprint, RowKeys
from vendor_layers.diagnostics.alignment.models import (
    FoundLayer,
    FoundModel,
    LayerKey,
    ModelIndex,
    name_of,
)
from vendor_layers.diagnostics.alignment.parameters import ParameterReader
from vendor_layers.paddle_internals import amp, recorded
from vendor_layers.tensors.dtypes import dtype_name

# How often one model is followed in a step, so that a long evaluation, or a script that never
# steps, does not stay slow.
MOST_PASSES = {"": 1024, contents.EVALUATION: 64}
_MOST_OUTPUTS, _MOST_INPUTS, _DEPTH = 3, 8, 3
_IGNORED_LABEL = -100


@dataclass
class _OpenStep:
    fingerprints: dict[tuple[str, LayerKey], list[Fingerprint]] = field(default_factory=dict)
    passes: Counter[tuple[str, LayerKey]] = field(default_factory=Counter)
    ending: str = contents.OPEN
    has_padding: bool = False
    has_backward: bool = False


@dataclass
class _SeenLayer:
    kind: str
    caller: LayerKey | None
    stage_order: tuple[int, int]
    ordered_in: int | None = None  # the pass that gave it its place


@dataclass
class _RunningLayer:
    found: FoundLayer
    keys: RowKeys | None = None
    inputs: set[int] = field(default_factory=set)


class Recorder:
    """`publish` is given the record so far after each step, and whether that is the last."""

    def __init__(
        self, header: RunRecord, steps: int, publish: Callable[[RunRecord, bool], None]
    ) -> None:
        self._header, self._wanted, self._publish = header, steps, publish
        self._index = ModelIndex()
        self._notes: dict[str, None] = {}
        self._parameters = ParameterReader(self._index, self._add, self.note)
        self._to_skip = header.first_step - 1
        self._step = _OpenStep()
        self._steps: list[_OpenStep] = []
        self._stack: list[_RunningLayer] = []
        self._phase = ""
        self._is_following = False
        self._layers: dict[LayerKey, _SeenLayer] = {}
        self._ran: defaultdict[LayerKey, dict[str, None]] = defaultdict(dict)
        self._order: list[LayerKey | None] = [None]
        self._latest: LayerKey | None = None
        self._stage_order, self._passes = (0, 0), 0
        self._pipelines: list[FoundModel | None] = []
        self._counts: Counter[str] = Counter()
        self._dtypes: set[str] = set()
        self.is_over = False

    def note(self, text: str) -> None:
        self._notes[text] = None

    def _add(self, kind: str, key: LayerKey, found: list[Fingerprint]) -> None:
        earlier = self._step.fingerprints.get((kind, key))
        if earlier and kind not in contents.OF_PARAMETERS:
            found = [x + y for x, y in zip(earlier, found, strict=False)]
        if found:
            self._step.fingerprints[kind, key] = found
        if kind.endswith((contents.OUTPUT, contents.WEIGHT)):
            self._dtypes.update(x.dtype for x in found if not x.is_integer)

    # Layers

    def enter(self, layer: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        caller = self._stack[-1] if self._stack else None
        if caller is None:
            self._end_step_if_due()
        found = self._index.layer(layer, caller.found if caller else None)
        running = _RunningLayer(found)
        if caller is None:
            self._begin_pass(layer, found, args, kwargs)
        self._credit_kernels(caller)
        self._stack.append(running)
        if self._is_following and (caller is None or caller.found.place is not None):
            self._move_to(found)
        if not self._is_following or found.is_glue:
            return
        if found.key not in self._layers:
            kind = f"{type(layer).__module__}.{type(layer).__qualname__}"
            above = None if caller is None or caller.found.is_glue else caller.found.key
            self._layers[found.key] = _SeenLayer(kind, above, self._stage_order)
        if narrow := amp.autocast_dtype():
            self._dtypes.add(dtype_name(narrow))
        if current_precision() != "float32":
            self._dtypes.add(current_precision())
        tensors = _arguments(args, kwargs)
        running.inputs = set(map(id, tensors))
        if tensors and (values := _rows_of(tensors[0], layer)) is not None:
            columns = positions.features(layer, found.weight, _width(values), is_input=True)
            first, running.keys = fingerprints.of_input(values, _dtype(tensors[0]), columns)
            self._add(self._phase + contents.INPUT, found.key, [first])

    def leave(self, layer: nn.Layer, result: Any) -> None:
        running = self._stack.pop()
        self._credit_kernels(running)
        if self._is_following and not self._stack:
            self._move_to(running.found)
        if not self._is_following or running.found.is_glue:
            return
        key, outputs = running.found.key, []
        floats = [x for x in _tensors_in(result) if _dtype(x).startswith(("float", "bfloat"))]
        # What is only passed on, such as a mask in a pipeline, is not this layer's work.
        floats[1:] = [x for x in floats[1:] if id(x) not in running.inputs]
        for tensor in floats[:_MOST_OUTPUTS]:
            if (values := _rows_of(tensor, layer)) is None:
                self.note(f"Some outputs of {type(layer).__name__} layers could not be read.")
                continue
            columns = positions.features(layer, running.found.weight, _width(values), False)
            outputs.append(
                fingerprints.of_activation(values, _dtype(tensor), columns, running.keys)
            )
        self._add(self._phase + contents.OUTPUT, key, outputs)
        self._place_in_order(key)

    def abandon(self) -> None:
        """The layer has raised, and the script may go on."""
        self._stack.pop()

    @property
    def is_following(self) -> bool:
        """Whether a layer that is called now is of interest."""
        return self._is_following or not self._stack

    def _begin_pass(
        self, layer: nn.Layer, found: FoundLayer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        is_training = paddle.is_grad_enabled() or _is_in_recompute()
        self._phase = phase = "" if is_training else contents.EVALUATION
        self._step.passes[phase, found.key] += 1
        is_wanted = not (self._to_skip or self.is_over)
        self._is_following = is_wanted and self._step.passes[phase, found.key] <= MOST_PASSES[phase]
        if is_wanted and not self._is_following:
            self.note(f"A step has only its first {MOST_PASSES[phase]} {phase}passes.")
        if not self._is_following:
            return
        self._passes += 1
        model = found.key.model
        self._parameters.read_initial_weights()
        self._step.has_padding |= is_training and _has_padding(args, kwargs)
        if model is not None:
            model.is_trained |= is_training
            model.entry = model.entry or found.key
            if model.takes_data and model.entry == found.key:
                self._read_data(layer, model, _arguments(args, kwargs))

    def _move_to(self, found: FoundLayer) -> None:
        """The order of the stages' layers, which no one rank sees, follows from their places."""
        if found.place is not None:
            model = found.key.model
            self._pipelines += [model] * (model not in self._pipelines)
            self._stage_order = self._pipelines.index(model), found.place

    def _read_data(self, layer: nn.Layer, model: FoundModel, tensors: list[Tensor]) -> None:
        """The first argument, and any further integers. A later model may be fed by an earlier."""
        found = []
        for number, tensor in enumerate(tensors[:_MOST_INPUTS]):
            is_first = number == 0 and model is self._index.models[0]
            values = _rows_of(tensor, layer) if is_first or "int" in _dtype(tensor) else None
            if values is not None:
                values = values[:, None] if values.ndim == 1 else values  # labels, in any order
                columns = fingerprints.Span.whole(_width(values))
                found.append(fingerprints.of_activation(values, _dtype(tensor), columns))
                found[-1].part = f"{type(layer).__name__} {number} of {len(tensors)}" * bool(number)
        self._add(self._phase + contents.DATA, LayerKey(model, ""), found)

    def _place_in_order(self, key: LayerKey) -> None:
        """A layer that runs several times in a pass comes where it last does."""
        seen = self._layers[key]
        if key != self._latest and seen.ordered_in in (None, self._passes):
            if seen.ordered_in is not None:
                self._order.remove(key)
            is_last = self._latest == self._order[-1]
            place = len(self._order) if is_last else self._order.index(self._latest) + 1
            self._order.insert(place, key)
            seen.ordered_in = self._passes
        self._latest = key

    def _credit_kernels(self, running: _RunningLayer | None) -> None:
        """What the backend has run, or declined, since the last layer began or ended."""
        if (dispatcher := resolver.latest()) is None:
            return
        counts = Counter(
            {
                f"{n} by {dispatcher.implementations.get(n) or n}": c
                for n, c in dispatcher.calls.items()
            }
        )
        for (subject, refusal), count in dispatcher.fallbacks.counts.items():
            counts[f"{subject} fell back ({refusal.reason})"] += count
        if running is not None:
            self._ran[running.found.key].update(dict.fromkeys(counts - self._counts))
        self._counts = counts

    def saw_dropout(self) -> None:
        if self._stack:
            self._ran[self._stack[-1].found.key][contents.DROPOUT] = None

    # Steps

    def after_backward(self) -> None:
        self._step.has_backward = True
        if not self.is_over:
            self._parameters.after_backward(is_recorded=not self._to_skip)

    def before_update(self, optimizer: Any, params_grads: Any) -> None:
        pairs = recorded.pairs_of(params_grads)
        if self._parameters.has_updated(pairs):  # a second step with no forward pass before it
            self._end_step()
        if recorded.has_overflowed(optimizer):
            self._step.ending = contents.SKIPPED
        else:
            self._step.ending = contents.UPDATED
            self._parameters.before_update(optimizer, pairs, not (self._to_skip or self.is_over))

    def after_update(self) -> None:
        self._parameters.after_update()

    def after_attempt(self, has_scaler: bool) -> None:
        """A scaler or a reducer has had its turn, whether or not it let the optimizer step."""
        if self._step.ending == contents.OPEN:
            self._step.ending = contents.SKIPPED
            if not (has_scaler or self._to_skip):
                self._parameters.read_present_gradients()

    def _end_step_if_due(self) -> None:
        """At the next forward pass, since several optimizers may step after one backward."""
        if self._step.ending == contents.OPEN and self._parameters.read_update_by_hand():
            self._step.ending = contents.UPDATED
        if self._step.ending != contents.OPEN:
            self._end_step()

    def _end_step(self) -> None:
        step, self._step = self._step, _OpenStep()
        self._parameters.begin_step()
        if self._to_skip:
            self._to_skip -= 1
        elif not self.is_over:
            self._steps.append(step)
            self.is_over = len(self._steps) == self._wanted
            ending = contents.FINISHED if self.is_over else contents.RUNNING
            self._publish(self._record(ending), self.is_over)

    def end(self, error: str = "") -> None:
        """The script has ended, or has raised `error`."""
        if not self.is_over:
            self._end_step_if_due()
        if self.is_over:
            return
        if self._step.has_backward and self._header.ranks == 1 and not (error or self._to_skip):
            self._parameters.read_present_gradients()
        self._steps += [self._step] * bool(self._step.fingerprints)
        self.give_up(error or contents.FINISHED)

    def give_up(self, ending: str) -> None:
        self.is_over = True
        self._publish(self._record(ending), True)

    def _record(self, ending: str) -> RunRecord:
        labels = self._index.labels()
        places = {key: number for number, key in enumerate(self._order)}
        layers = {
            key: LayerFacts(
                seen.kind,
                name_of(seen.caller, labels) if seen.caller else "",
                [*seen.stage_order, places.get(key, len(places))],
                list(self._ran[key]),
            )
            for key, seen in self._layers.items()
        }
        steps = []
        for step in self._steps:
            steps.append(StepRecord(step.ending, step.has_padding))
            for (kind, key), found in step.fingerprints.items():
                steps[-1].fingerprints.setdefault(kind, {})[name_of(key, labels)] = found
        return dataclasses.replace(
            self._header,
            ending=ending,
            mesh=positions.degrees(),
            coordinates=positions.coordinates(),
            dtypes=sorted(self._dtypes | ({"tfloat32"} if recorded.uses_tf32() else set())),
            notes=list(self._notes),
            layers={name_of(key, labels): facts for key, facts in layers.items()},
            parameters=self._parameters.facts(layers, labels),
            steps=steps,
        )


def _dtype(tensor: Tensor) -> str:
    return dtype_name(tensor.dtype)


def _width(values: np.ndarray) -> int:
    return values.shape[-1] if values.ndim else 1


def _rows_of(tensor: Tensor, layer: nn.Layer) -> np.ndarray | None:
    """An image is one row, so that its channels have positions too.

    A vector, such as the samples' losses, has a row for each value.
    """
    values = (
        None if _dtype(tensor).startswith(("complex", "float8")) else recorded.host_values(tensor)
    )
    if values is not None and values.ndim > 2 and values.size and recorded.is_channels_first(layer):
        return values.reshape(len(values), -1)
    if values is not None and values.ndim == 1 and "float" in _dtype(tensor):
        return values[:, None]
    return values


def _tensors_in(value: Any, depth: int = _DEPTH) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item, depth - 1)
    elif depth and dataclasses.is_dataclass(value):
        yield from _tensors_in(getattr(value, "__dict__", None), depth)


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The main one first, whatever the order of a collator's keys."""
    main = [kwargs[name] for name in ("input_ids", "hidden_states") if name in kwargs]
    return list({id(x): x for x in _tensors_in([*args, *main, *kwargs.values()])}.values())


def _has_padding(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the loss seems to leave some tokens out."""
    mask = kwargs.get("attention_mask")
    for tensor in _arguments(args, kwargs)[:_MOST_INPUTS]:
        is_mask = tensor.ndim == 2 and tensor is mask
        values = (
            recorded.host_values(tensor) if is_mask or _dtype(tensor).startswith("int") else None
        )
        if values is not None and (values == (0 if is_mask else np.int64(_IGNORED_LABEL))).any():
            return True
    return False


def _is_in_recompute() -> bool:
    """Its first pass has no gradients, and is part of training all the same."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any("recompute" in str(name).rpartition(".")[2] for name in modules if "." in str(name))
