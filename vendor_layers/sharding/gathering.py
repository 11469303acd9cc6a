"""At the last level: when a block's parameters are gathered, and when they are freed again.

A *block* is a layer in a `LayerList`, `Sequential` or `LayerDict`. Its parameters are whole during
its forward, and from when backward reaches its outputs until it has passed its inputs. The others,
such as an embedding that is also the head, are whole from their first use to the end of backward.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.paddle_internals import autograd
from vendor_layers.paddle_internals.storage import has_value
from vendor_layers.training import portions

_LISTS = nn.LayerList, nn.LayerDict  # which are never called
_CONTAINERS = *_LISTS, nn.Sequential


@dataclass(eq=False)
class _Call:
    """One forward of a block. `waiting` counts the inputs that have yet to get a gradient."""

    input_nodes: set[int | None]
    waiting: int
    is_reached: bool = False


@dataclass(eq=False)
class _Unit:
    """Parameters that are gathered together.

    Attributes:
        calls: Its forwards that are running.
        in_backward: Its calls that backward has entered and not left.
        added: The `id` of each parameter that has had a gradient since backward last entered one.
        is_kept: Whether it stays to the end of backward, since no one knows when its use ends.
        next: The unit that came after it last time, in forward (False) and in backward (True).
    """

    parameters: list[Tensor]
    calls: list[_Call] = field(default_factory=list)
    in_backward: set[_Call] = field(default_factory=set)
    added: set[int] = field(default_factory=set)
    is_kept: bool = False
    next: dict[bool, weakref.ref[_Unit]] = field(default_factory=dict)


def _blocks(layer: nn.Layer) -> Iterator[nn.Layer]:
    for child in layer.children():
        is_block = isinstance(layer, _CONTAINERS) and not isinstance(child, _LISTS)
        yield from [child] if is_block else _blocks(child)


def _tensors(value: Any) -> Iterator[Tensor]:
    """Those that want a gradient."""
    if isinstance(value, Tensor):
        if not value.stop_gradient:
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _tensors([getattr(value, f.name, None) for f in dataclasses.fields(value)])


class Gatherer:
    """`fetch(now, soon)` gathers the first parameters, and may begin with the second.

    `put_away` leaves a parameter only its run.

    Attributes:
        is_pinned: Whether the parameters stay whole until the next update.
    """

    def __init__(
        self,
        model: nn.Layer,
        parameters: Sequence[Tensor],
        fetch: Callable[[Sequence[Tensor], Sequence[Tensor]], None],
        put_away: Callable[[Tensor], None],
    ) -> None:
        self._fetch, self._put_away = fetch, put_away
        self.is_pinned = self.is_in_backward = False
        self._depth, self._leaf_hooks = 0, list[Callable[[], object]]()
        self._latest: _Unit | None = None
        self._was_reached = False
        self._unreached = weakref.WeakSet[_Call]()  # their graphs keep them alive
        blocks = list(dict.fromkeys(_blocks(model))) or list(model.children())
        inside = {id(layer) for block in blocks for layer in block.sublayers(include_self=True)}
        users = Counter(id(p) for block in blocks for p in block.parameters())
        for layer in model.sublayers(include_self=True):
            if id(layer) not in inside:
                users.update(2 * [id(p) for p in layer.parameters(include_sublayers=False)])
        own = {id(p) for p in parameters if users[id(p)] == 1}
        self._units = [_Unit([p for p in parameters if id(p) not in own])]
        for block in blocks:
            if members := [p for p in block.parameters() if id(p) in own]:
                self._units.append(unit := _Unit(members))
                enter = functools.partial(self._enter, unit)
                block.register_forward_pre_hook(enter, with_kwargs=True)
                block.register_forward_post_hook(functools.partial(self._leave, unit))
        self._unit_of = {id(p): unit for unit in self._units for p in unit.parameters}
        for layer in model.sublayers(include_self=True):
            if any(id(p) in self._unit_of for p in layer.parameters(include_sublayers=False)):
                layer.register_forward_pre_hook(self._before_layer)
                after = self._after_inner_layer if id(layer) in inside else self._after_layer
                layer.register_forward_post_hook(after)
        model.register_forward_pre_hook(self._enter_model)
        model.register_forward_post_hook(self._leave_model)

    def _gather(self, unit: _Unit) -> None:
        for parameter in unit.parameters:
            if portions.is_parked(parameter):
                self._put_away(parameter)
        if missing := [p for p in unit.parameters if not has_value(p)]:
            if self._latest is not None:
                self._latest.next[self.is_in_backward] = weakref.ref(unit)
            self._latest, following = unit, unit.next.get(self.is_in_backward, lambda: None)()
            self._fetch(missing, following.parameters if following else [])

    def _keep(self, unit: _Unit) -> None:
        unit.is_kept |= not unit.calls and not unit.in_backward
        self._gather(unit)

    def before_read(self, parameter: Tensor) -> None:
        """The model's code has fetched a parameter from a layer that is not running."""
        if self._depth or self.is_in_backward:
            self._keep(self._unit_of[id(parameter)])

    def _before_layer(self, layer: nn.Layer, inputs: Any) -> None:
        for parameter in layer.parameters(include_sublayers=False):
            if (unit := self._unit_of.get(id(parameter))) is not None and not unit.calls:
                self._keep(unit)

    def _after_layer(self, layer: nn.Layer, inputs: Any, outputs: Any) -> None:
        self._await_backward(_Call(set(), 0), list(_tensors(outputs)))

    def _after_inner_layer(self, layer: nn.Layer, inputs: Any, outputs: Any) -> None:
        """Backward may get here before the block's outputs, as from a loss that a router keeps."""
        if not paddle.is_grad_enabled():
            return
        units = {self._unit_of.get(id(p)) for p in layer.parameters(include_sublayers=False)}
        for unit in (unit for unit in units if unit is not None and unit.calls):
            reached = functools.partial(self._reached_inside, unit, unit.calls[-1])
            for x in (x for x in _tensors(outputs) if not x.is_leaf):
                autograd.watch_gradient(x, reached)

    def _await_backward(self, call: _Call, outputs: Sequence[Tensor]) -> None:
        for x in outputs if not self.is_in_backward else ():
            if not x.is_leaf:
                self._unreached.add(call)
                autograd.watch_gradient(x, functools.partial(self._arrived, call))

    def _enter_model(self, model: nn.Layer, inputs: Any) -> None:
        self._depth += 1
        self._keep(self._units[0])

    def _leave_model(self, model: nn.Layer, inputs: Any, outputs: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        self._after_layer(model, inputs, outputs)

    def _enter(self, unit: _Unit, block: nn.Layer, args: Any, kwargs: Any) -> None:
        inputs = list(_tensors((args, kwargs))) if paddle.is_grad_enabled() else []
        unit.calls.append(call := _Call(set(map(autograd.node_of, inputs)), len(inputs)))
        self._depth += 1
        for x in inputs:
            remove = autograd.watch_gradient(x, functools.partial(self._passed, unit, call))
            if x.is_leaf:  # which may be used again
                self._leaf_hooks.append(remove)
        self._gather(unit)

    def _leave(self, unit: _Unit, block: nn.Layer, inputs: Any, outputs: Any) -> None:
        call, self._depth = unit.calls.pop(), max(self._depth - 1, 0)
        if not paddle.is_grad_enabled():
            self._release(unit)
            return
        made = [x for x in _tensors(outputs) if autograd.node_of(x) not in call.input_nodes]
        for x in made:
            autograd.watch_gradient(x, functools.partial(self._reached, unit, call))
        self._await_backward(call, made)
        is_trained = call.waiting or not all(p.stop_gradient for p in unit.parameters)
        unit.is_kept |= bool(is_trained and not made)
        if not self.is_in_backward:  # else it has been recomputed, and its backward comes next
            self._release(unit)

    def _arrived(self, call: _Call) -> None:
        self._was_reached = True
        self._unreached.discard(call)

    def _reached_inside(self, unit: _Unit, call: _Call) -> None:
        if not call.is_reached:
            self._reached(unit, call)

    def _reached(self, unit: _Unit, call: _Call) -> None:
        self._was_reached = call.is_reached = True
        unit.is_kept |= not self.is_in_backward  # `paddle.grad` may make a graph that needs it
        unit.added.clear()
        if call.waiting:
            unit.in_backward.add(call)
        self._gather(unit)

    def _passed(self, unit: _Unit, call: _Call) -> None:
        call.waiting -= 1
        if call.waiting <= 0:
            unit.in_backward.discard(call)
            self._release_if_done(unit)

    def after_addition(self, parameter: Tensor) -> None:
        unit, self._was_reached = self._unit_of[id(parameter)], True
        unit.added.add(id(parameter))
        self._release_if_done(unit)

    def _release_if_done(self, unit: _Unit) -> None:
        if all(p.stop_gradient or id(p) in unit.added for p in unit.parameters):
            self._release(unit)

    def _release(self, unit: _Unit) -> None:
        if not (self.is_pinned or unit.is_kept or unit.calls or unit.in_backward):
            for parameter in unit.parameters:
                self._put_away(parameter)

    def begin_backward(self) -> None:
        self.is_in_backward, self._was_reached = True, False

    def end_backward(self) -> None:
        """What is kept stays, if the backward of another forward is still to come."""
        self.is_in_backward = False
        if self._was_reached:  # as it is not by the backward inside a fused loss
            self._release_idle()

    def _release_idle(self) -> None:
        self._latest = None
        for unit in self._units:
            unit.in_backward.clear()
            unit.is_kept &= bool(self._unreached)
            self._release(unit)

    def release_all(self) -> None:
        """No backward is to come. It also forgets the calls that an error has cut short."""
        self.is_pinned, self._depth = False, 0
        self._unreached.clear()
        for unit in self._units:
            unit.calls.clear()
        while self._leaf_hooks:
            self._leaf_hooks.pop()()
        self._release_idle()
