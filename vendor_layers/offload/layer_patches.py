"""Marks layers for offloading, and patches the places where Paddle saves tensors for backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle import nn
from paddle.utils import map_structure

from vendor_layers.errors import UsageError
from vendor_layers.offload import ledger
from vendor_layers.offload.layer_calls import Tracker
from vendor_layers.offload.saved_tensors import Saved
from vendor_layers.paddle_internals import autograd, offloading
from vendor_layers.paddle_internals.recorded import CALL
from vendor_layers.patching import engine
from vendor_layers.patching.wrappers import around, wrapping

Function = Callable[..., Any]
_IS_OFFLOADED, _PACKED = "vendor_is_offloaded", "vendor_packed"
_tracker = Tracker()


def activations(layers: Iterable[nn.Layer]) -> None:
    """From now on, these layers keep what they save for backward on the host.

    A layer's tensors leave while the next of them runs, and come back one layer ahead of backward.
    Under `mpu.checkpoint`, those are the layer's inputs. The gradients are the same bit for bit.
    On the CPU it changes nothing.

    Args:
        layers: Layers that run one after another, such as a transformer's blocks: a list, an
            `nn.LayerList` or an `nn.Sequential`.
    """
    chosen = _chosen(layers)
    if ledger.is_idle_on_cpu("activations"):
        return
    engine.install("recomputed graphs", autograd.context_patch)
    engine.install("offloaded activations", _patch_table)
    for layer in chosen:
        vars(layer)[_IS_OFFLOADED] = True
    meaning = "{} moved to the host in the latest forward"
    ledger.enter("activations", lambda: _tracker.moved_bytes, meaning)


def _chosen(layers: Any) -> list[nn.Layer]:
    is_container = isinstance(layers, nn.LayerList | nn.Sequential)
    if not is_container and (isinstance(layers, nn.Layer) or not isinstance(layers, Iterable)):
        raise UsageError(
            f"offload.activations takes a list of layers, and not one {type(layers).__name__}. A "
            "layer's tensors leave while the next runs, so pass the model's blocks."
        )
    chosen = list(layers)
    for layer in chosen:
        if not isinstance(layer, nn.Layer):
            raise UsageError(f"offload.activations takes layers, and not a {type(layer).__name__}.")
        if type(layer).forward is nn.Layer.forward and "forward" not in vars(layer):
            raise UsageError(
                f"offload.activations was given a {type(layer).__name__}, which is never called. "
                "Pass the layers in it."
            )
    return chosen


def _patch_table() -> dict[str, Any]:
    return wrapping(
        {
            CALL: call_wrapper,
            autograd.BACKWARD: backward_wrapper,
            autograd.PARTIAL_BACKWARD: grad_wrapper,
            offloading.SAVE_IN_CONTEXT: save_wrapper,
            offloading.READ_FROM_CONTEXT: saved_tensor_wrapper,
            offloading.ENTER_HOOKS: enter_hooks_wrapper,
            offloading.EXIT_HOOKS: exit_hooks_wrapper,
        }
    )


@around
def call_wrapper(call: Function, self: nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
    if _IS_OFFLOADED not in vars(self) or _tracker.is_busy or not paddle.in_dynamic_mode():
        return call(self, *args, **kwargs)
    with _tracker.calling(self, (args, kwargs)):
        return call(self, *args, **kwargs)


def backward_wrapper(backward: Function) -> Function:
    def run(roots: Any, grads: Any, retain_graph: bool, *rest: Any) -> None:
        with _tracker.in_backward(bool(retain_graph)):
            backward(roots, grads, retain_graph, *rest)

    return run


def grad_wrapper(grad: Function) -> Function:
    """`paddle.grad` works on a copy of the graph, and the original may still be used."""

    def run(*args: Any) -> Any:
        with _tracker.in_backward(retains_graph=True):
            return grad(*args)

    return run


@around
def save_wrapper(save: Function, self: Any, *tensors: Any) -> None:
    """Paddle's hooks would cut a PyLayer's tensors off from their graph, and crash on a list."""
    vars(self).pop(_PACKED, None)
    if (packed := _tracker.packed(self, tensors)) is None:
        save(self, *tensors)
    else:
        vars(self)[_PACKED] = packed


@around
def saved_tensor_wrapper(read: Function, self: Any) -> Any:
    if (packed := vars(self).get(_PACKED)) is None:
        return read(self)
    return map_structure(lambda x: x.for_pylayer() if isinstance(x, Saved) else x, packed)


@around
def enter_hooks_wrapper(enter: Function, self: Any) -> None:
    _tracker.make_room_for_hooks()
    enter(self)


@around
def exit_hooks_wrapper(leave: Function, self: Any, *failure: Any) -> None:
    leave(self, *failure)
    _tracker.take_hooks_back()
