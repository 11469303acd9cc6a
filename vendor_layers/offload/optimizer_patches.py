"""Sets an optimizer up for offloading, and patches the places where Paddle touches its state.

The patches are below `_apply_optimize`, so reducers, clips, scalers and sharding have done their
work by then. They leave every other optimizer alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.core.layout import whole_number
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.offload import ledger, masters
from vendor_layers.offload.transfers import host_copy, size_in_bytes
from vendor_layers.offload.updates import Residence, Update, is_worth_moving
from vendor_layers.paddle_internals import offloading, optimizers
from vendor_layers.paddle_internals.offloading import MASTERS_KEY
from vendor_layers.paddle_internals.recorded import APPLY_GRADIENTS
from vendor_layers.paddle_internals.storage import is_on_host
from vendor_layers.patching import engine
from vendor_layers.patching.wrappers import around, wrapping

Function = Callable[..., Any]
_RESIDENCE = "vendor_residence"
_optimizers: WeakSet[Any] = WeakSet()


def optimizer_state(optimizer: Any, buckets: int = 32) -> None:
    """Keep this optimizer's state, such as Adam's moments and the master weights, on the host.

    Each step brings it to the device in buckets, and updates one while the next arrives and the
    one before leaves. The results are the same bit for bit. On the CPU it changes nothing.

    Args:
        optimizer: One of Paddle's optimizers, before or after its first step, bare or wrapped.
        buckets: In about how many parts the state moves. Three are on the device at a time, and a
            parameter's state is never divided.
    """
    inner = _updater(optimizer, "optimizer_state")
    buckets = whole_number("buckets", buckets, 1)
    if ledger.is_idle_on_cpu("optimizer_state"):
        return
    residence = _residence_for(inner)
    residence.buckets = buckets
    residence.settle(_state_of(inner))
    ledger.enter("optimizer_state", _bytes_on_host, "{} on the host between steps")


def master_remainders(optimizer: Any) -> None:
    """Of each bfloat16 parameter's master weight, keep only the bits that the parameter lacks.

    That is 17 bits in place of 32. The results are the same bit for bit, and `state_dict()` and
    checkpoints still hold whole master weights. On the CPU it changes nothing.

    Args:
        optimizer: One of Paddle's optimizers, with `multi_precision=True` or after
            `paddle.amp.decorate`, bare or wrapped.
    """
    inner = _updater(optimizer, "master_remainders")
    if not offloading.has_master_weights(inner):
        raise UsageError(
            f"This {type(inner).__name__} keeps no master weights. Build it with "
            'multi_precision=True, or first call paddle.amp.decorate with level="O2".'
        )
    parameters = _parameters(optimizer)
    if halves := [parameter.name for parameter in parameters if parameter.dtype == paddle.float16]:
        raise UnsupportedError(
            f"{halves[0]} is float16, which is not the upper half of a float32. Train in "
            "bfloat16, or use offload.optimizer_state alone."
        )
    if ledger.is_idle_on_cpu("master_remainders", "whose optimizers update no master weights"):
        return
    residence = _residence_for(inner)
    residence.splits_masters = True
    residence.most_values = residence.most_values or sum(math.prod(p.shape) for p in parameters)
    entries = residence.master_entries(inner)
    for name, entry in entries.items():  # they are split after their next update
        if isinstance(entry, Tensor) and not is_on_host(entry):
            entries[name] = host_copy(entry)
    ledger.enter("master_remainders", _bytes_dropped, "{} less than whole master weights")


def _parameters(optimizer: Any) -> list[Tensor]:
    groups = optimizers.parameter_groups(optimizer)
    return [parameter for group in groups for parameter in group if not parameter.stop_gradient]


def _updater(optimizer: Any, function: str) -> Any:
    """The optimizer inside any wrappers. It is refused alike on every device."""
    layers = optimizers.nesting(optimizer)
    if not isinstance(layers[-1], paddle.optimizer.Optimizer):
        raise UsageError(
            f"offload.{function} takes one paddle.optimizer.Optimizer, and not a "
            f"{type(optimizer).__name__}."
        )
    for layer in layers:
        if obstacle := offloading.obstacle_to_single_updates(layer):
            raise UnsupportedError(
                f"offload.{function} cannot serve this {type(layer).__name__}, which {obstacle}."
            )
    if any(parameter.is_dist() for parameter in _parameters(optimizer)):
        raise UnsupportedError(
            f"offload.{function} cannot serve the distributed tensors of Paddle's auto-parallel "
            "mode. Split the model with vendor_layers.parallelize."
        )
    return layers[-1]


def _residence_for(optimizer: Any) -> Residence:
    engine.install("offloaded optimizers", _patch_table)
    _optimizers.add(optimizer)
    return vars(optimizer).setdefault(_RESIDENCE, Residence())


def _entries(optimizer: Any) -> list[masters.Entry]:
    return list(masters.entries_of(offloading.masters_of(optimizer)).values())


def _state_of(optimizer: Any) -> list[Tensor]:
    parts = (x for entry in _entries(optimizer) for x in masters.tensors_of(entry))
    return [*offloading.all_slots(optimizer), *parts]


def _bytes_on_host() -> int:
    moving = (optimizer for optimizer in _optimizers if vars(optimizer)[_RESIDENCE].buckets)
    state = (x for optimizer in moving for x in _state_of(optimizer))
    return sum(size_in_bytes(x) for x in state if is_worth_moving(x) and is_on_host(x))


def _bytes_dropped() -> int:
    return sum(
        4 * entry.remainder.size - sum(map(size_in_bytes, masters.tensors_of(entry)))
        for optimizer in _optimizers
        for entry in _entries(optimizer)
        if isinstance(entry, masters.SplitMaster)
    )


def _patch_table() -> dict[str, Any]:
    return wrapping(
        {
            APPLY_GRADIENTS: update_wrapper,
            offloading.NEW_SLOT: new_slot_wrapper,
            offloading.NEW_MASTER: new_master_wrapper,
            offloading.REGULARIZATION: regularization_wrapper,
            offloading.STATE_DICT: state_dict_wrapper,
            **dict.fromkeys(offloading.SET_STATE_DICT, set_state_dict_wrapper),
        }
    )


def _if_offloaded(ours: Function) -> Callable[[Function], Function]:
    """Makes a wrapper of `ours(original, residence, optimizer, *arguments)`."""

    @functools.wraps(ours)
    def choose(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if (residence := vars(self).get(_RESIDENCE)) is None:
            return original(self, *args, **kwargs)
        return ours(original, residence, self, *args, **kwargs)

    return around(choose)


@_if_offloaded
def update_wrapper(
    apply: Function,
    residence: Residence,
    self: Any,
    parameters_and_grads: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if obstacle := offloading.obstacle_to_single_updates(self):  # a trainer may have changed it
        raise UnsupportedError(f"This offloaded {type(self).__name__} now {obstacle}.")
    if not paddle.in_dynamic_mode():
        raise UnsupportedError("An offloaded optimizer must step outside paddle.jit.to_static.")
    update = Update(self, residence, offloading.updated_parameters(parameters_and_grads))
    try:
        with offloading.around_each_update(self, update.of):
            return apply(self, parameters_and_grads, *args, **kwargs)
    finally:
        update.finish()


@_if_offloaded
def new_slot_wrapper(
    create: Function, residence: Residence, self: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Paddle creates all the state before the first update, which might not fit the device."""
    count = len(self.get_opti_var_name_list())
    slot = create(self, *args, **kwargs)
    if len(self.get_opti_var_name_list()) > count:
        residence.settle([slot])
    return slot


@_if_offloaded
def new_master_wrapper(create: Function, residence: Residence, self: Any, param: Tensor) -> Tensor:
    entries = residence.master_entries(self)
    is_new, master = param.name not in entries, create(self, param)
    if is_new:
        if residence.splits_masters and masters.can_split(param):
            entries[param.name] = masters.split(master, param, residence.run)
        residence.settle(masters.tensors_of(entries[param.name]))
    return master


@_if_offloaded
def regularization_wrapper(
    regularize: Function,
    residence: Residence,
    self: Any,
    param: Tensor,
    grad: Tensor | None,
    regularization: Any = None,
) -> Any:
    entries = residence.master_entries(self)
    if param.name not in entries or not offloading.regularizes_master(param, grad, regularization):
        return regularize(self, param, grad, regularization)
    with masters.whole_on_device(entries, param):
        return regularize(self, param, grad, regularization)


@_if_offloaded
def state_dict_wrapper(state_dict: Function, residence: Residence, self: Any) -> dict[str, Any]:
    state = state_dict(self)
    return state | {MASTERS_KEY: dict(state[MASTERS_KEY])} if MASTERS_KEY in state else state


@_if_offloaded
def set_state_dict_wrapper(
    load: Function, residence: Residence, self: Any, state_dict: dict[str, Any]
) -> None:
    """Paddle would move the state to the device, and keep what it is given until the next load."""
    state = dict(state_dict)
    for key, value in state_dict.items() if residence.buckets else ():
        if isinstance(value, np.ndarray | Tensor) and value.size > 1:
            is_there = isinstance(value, Tensor) and value.place.is_cpu_place()
            state[key] = value if is_there else _host_tensor(value)
    if MASTERS_KEY in state:
        state[MASTERS_KEY] = {name: _host_tensor(x) for name, x in state[MASTERS_KEY].items()}
        for name, value in state_dict[MASTERS_KEY].items():
            if isinstance(value, np.ndarray):
                state[MASTERS_KEY][name].name = offloading.master_name(state, name)
    load(self, state)


def _host_tensor(value: np.ndarray | Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return host_copy(value)
    return paddle.to_tensor(value, place=paddle.CPUPlace())
