"""When the saved tensors of each call of an offloaded layer leave the device, and come back.

A call's tensors begin to leave when the next call begins, and their memory is freed when that ends.
So the copy has a whole layer's time, and the last call's tensors, which backward needs first, stay.
When backward reaches a call, those of the call before it begin to come back.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.utils import map_structure

from vendor_layers.backend import Refusal
from vendor_layers.errors import UsageError
from vendor_layers.offload.saved_tensors import Call, Saved, blocks_under
from vendor_layers.offload.transfers import Transfer, size_in_bytes
from vendor_layers.paddle_internals import autograd, offloading
from vendor_layers.resolver import resolve

_UNDER_OTHER_HOOKS = Refusal(
    "the layer runs under saved_tensors_hooks, as in recompute(use_reentrant=False), and those "
    "decide what it keeps",
    "To offload a recomputed layer's inputs, use mpu.checkpoint or use_reentrant=True.",
)
Reference = weakref.ref[Call] | None


def _call_at(reference: Reference) -> Call | None:
    return None if reference is None else reference()


class Tracker:
    """The calls of offloaded layers in this process, in the order in which they ran.

    Attributes:
        is_busy: Whether such a layer is running. One inside it is then an ordinary layer.
        moved_bytes: What went to the host in the latest forward, or run of them.
    """

    def __init__(self) -> None:
        self.is_busy, self.moved_bytes = False, 0
        self._is_reached = False  # by backward, since the latest forward
        self._open: Call | None = None  # which takes what is saved now
        self._latest: Reference = None
        self._waiting: Reference = None  # the latest, until it is sent or backward reaches it
        self._transfers: list[tuple[weakref.ref[Call], Transfer]] = []
        self._has_other_hooks = False
        self._unrecorded: tuple[int, set[int], set[int]] = 0, set(), set()
        self._depth, self._retains_graph = 0, True
        self._failure: UsageError | None = None

    @contextmanager
    def calling(self, layer: nn.Layer, arguments: Any) -> Iterator[None]:
        given, lasting = (
            blocks_under(arguments),
            blocks_under([layer.parameters(), layer.buffers()]),
        )
        leaving = self._send_waiting(given)
        if self._has_other_hooks:
            self._note_forward()
            resolve().fallbacks.record("offload.activations", _UNDER_OTHER_HOOKS)
        elif paddle.is_grad_enabled() and not autograd.is_discarding_graph():
            self._open = self._new_call(given, lasting)
            self._set_hooks()
        else:
            self._unrecorded = autograd.moment(), given, lasting
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False
            if self._open is not None:
                offloading.clear_saving_hooks()
                self._waiting, self._open = weakref.ref(self._open), None
            if leaving is not None:
                leaving.release()

    def _note_forward(self) -> None:
        """The count starts again after a backward, or after a graph that was dropped."""
        if not self._depth and (self._is_reached or _call_at(self._latest) is None):
            self._is_reached, self.moved_bytes = False, 0

    def _new_call(self, arguments: set[int], lasting: set[int]) -> Call:
        self._note_forward()
        call = Call(arguments, lasting, self)
        call.before, self._latest = self._latest, weakref.ref(call)
        return call

    def _send_waiting(self, next_arguments: set[int]) -> Call | None:
        self._finish_transfers(only_abandoned=True)
        call, self._waiting = _call_at(self._waiting), None
        if call is not None:
            # A mask or a rotary table that layer after layer is given would not be freed.
            transfer = call.send(call.arguments & next_arguments)
            self._transfers.append((weakref.ref(call), transfer))
            if not self._depth:  # as opposed to a recomputed run of several layers
                self.moved_bytes += sum(map(size_in_bytes, transfer.on_host))
        return call

    def _finish_transfers(self, only_abandoned: bool) -> None:
        """The host's memory must outlive a copy, even that of a graph which has been dropped."""
        running = []
        for call, transfer in self._transfers:
            if only_abandoned and call() is not None:
                running.append((call, transfer))
            else:
                transfer.wait_on_host()
        self._transfers = running

    def reach(self, call: Call) -> None:
        self._is_reached = True
        if _call_at(self._waiting) is call:
            self._waiting = None
        for needed in (call, _call_at(call.before)):
            if needed is not None and (transfer := needed.fetch()) is not None:
                self._transfers.append((weakref.ref(needed), transfer))

    @contextmanager
    def in_backward(self, retains_graph: bool) -> Iterator[None]:
        """Layers that are recomputed in it have an order of their own."""
        outer = self._latest, self._retains_graph
        self._latest, self._retains_graph = None, retains_graph
        self._depth += 1
        try:
            # When a hook raises, Paddle leaves gradients off, and reports an OSError of its own.
            with paddle.set_grad_enabled(paddle.is_grad_enabled()):
                yield
        except OSError:
            if (failure := self._failure) is None:
                raise
            self._failure = None
            raise failure from None
        finally:
            self._depth -= 1
            self._latest, self._retains_graph = outer
            # A chunked loss runs a backward of its own during forward, which must not wait.
            if self._is_reached and not self._depth:
                self._finish_transfers(only_abandoned=False)

    def _set_hooks(self) -> None:
        offloading.set_saving_hooks(self._pack, self._unpack)

    def _pack(self, x: Tensor) -> Saved:
        assert self._open is not None
        return Saved(x, self._open, is_operators=True)

    def _unpack(self, saved: Saved) -> Tensor:
        try:
            return saved.for_operator(is_last_use=not self._retains_graph)
        except UsageError as error:
            self._failure = error
            raise

    def make_room_for_hooks(self) -> None:
        """Paddle has room for one pair, and that of a recompute inside the layer comes first."""
        if self._open is not None and not self._has_other_hooks:
            offloading.clear_saving_hooks()
        self._has_other_hooks = True

    def take_hooks_back(self) -> None:
        self._has_other_hooks = False
        if self._open is not None:
            self._set_hooks()

    def packed(self, context: Any, tensors: tuple[Any, ...]) -> Any:
        """What a PyLayer saves, in the same nesting, or None if it is no concern of ours.

        A recompute runs its layer without a lasting graph, and then saves the layer's inputs.
        """
        if self._has_other_hooks:
            return None
        call, (ran_at, arguments, lasting) = self._open, self._unrecorded
        if call is None:
            is_recompute = bool(tensors) and autograd.began_before(context, ran_at)
            if self.is_busy or not is_recompute or autograd.is_discarding_graph():
                return None
            call = self._new_call(arguments, lasting)
            self._waiting = weakref.ref(call)
        return map_structure(
            lambda x: Saved(x, call, is_operators=False) if isinstance(x, Tensor) else x, tensors
        )
