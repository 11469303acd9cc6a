"""Where Paddle creates and uses an optimizer's state, and where it saves tensors for backward."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.optimizer import Optimizer

from vendor_layers.core import settings
from vendor_layers.paddle_internals.optimizers import nesting
from vendor_layers.paddle_internals.storage import alias, has_value

_OPTIMIZER = "paddle.optimizer.optimizer.Optimizer"
NEW_SLOT, NEW_MASTER = f"{_OPTIMIZER}._add_accumulator", f"{_OPTIMIZER}._create_master_weight"
REGULARIZATION = f"{_OPTIMIZER}._create_regularization_of_grad"
STATE_DICT = f"{_OPTIMIZER}.state_dict"
SET_STATE_DICT = [
    f"{_OPTIMIZER}.{name}"
    for name in ("set_state_dict", "load_state_dict")
    if hasattr(Optimizer, name)
]
MASTERS_KEY = "master_weights"  # in a state dict
_UPDATE_ONE = "_append_optimize_op"
_AVERAGING = paddle.incubate.LookAhead, paddle.incubate.ModelAverage

SAVE_IN_CONTEXT = "paddle.autograd.PyLayerContext.save_for_backward"
READ_FROM_CONTEXT = "paddle.autograd.PyLayerContext.saved_tensor"
ENTER_HOOKS = "paddle.autograd.saved_tensors_hooks.__enter__"
EXIT_HOOKS = "paddle.autograd.saved_tensors_hooks.__exit__"
# Paddle has room for one pair. It keeps an operator's saved shape, strides and offset, takes only
# the block of memory from what `unpack` returns, and no longer checks for changes in place.
set_saving_hooks = core.eager.register_saved_tensors_hooks
clear_saving_hooks = core.eager.reset_saved_tensors_hooks


def obstacle_to_single_updates(optimizer: Any) -> str | None:
    """Why this optimizer's state cannot be handled parameter by parameter, and the remedy."""
    if len(nesting(optimizer)) > 1 and not isinstance(optimizer, _AVERAGING):
        return None  # a wrapper, which leaves the update to the one inside it
    has_no_update = getattr(type(optimizer), _UPDATE_ONE) is getattr(Optimizer, _UPDATE_ONE)
    if has_no_update or isinstance(optimizer, _AVERAGING):
        return "uses its state outside the update of one parameter. Use an optimizer such as AdamW"
    if getattr(optimizer, "_use_multi_tensor", False):
        return "updates all its parameters in one kernel. Leave out use_multi_tensor=True"
    if getattr(optimizer, "_use_fusion_storage", False):
        return "joins its state in one buffer. Leave out use_fusion_storage()"
    if core.is_compiled_with_xpu() and settings.text("xpu_adamw_moment_dtype") == "fp16":
        return "has moments with a scale that a copy would lose. Unset xpu_adamw_moment_dtype"
    return None


def has_master_weights(optimizer: Any) -> bool:
    """Whether it keeps them for its 16-bit parameters."""
    return bool(getattr(optimizer, "_multi_precision", False))


def masters_of(optimizer: Any) -> MutableMapping[str, Tensor]:
    """By the names of their parameters."""
    return optimizer._master_weights


def set_masters(optimizer: Any, masters: MutableMapping[str, Tensor]) -> None:
    optimizer._master_weights = masters


def slots_under(optimizer: Any, name: str) -> list[Tensor]:
    """`name` is that of a parameter's master weight if it has one, and otherwise its own."""
    return [slots[name] for slots in optimizer._accumulators.values() if name in slots]


def all_slots(optimizer: Any) -> list[Tensor]:
    return [slot for slots in optimizer._accumulators.values() for slot in slots.values()]


def master_name(state: dict[str, Any], parameter_name: str) -> str:
    """That under which a state dict has a master weight's slots. An array does not tell it."""
    pattern = re.compile(rf"{re.escape(parameter_name)}_fp32_master_\d+")
    names = (found[0] for key in state if (found := pattern.match(key)))
    return next(names, f"{parameter_name}_fp32_master_0")


def regularizes_master(parameter: Tensor, grad: Tensor | None, regularization: Any) -> bool:
    """Whether `REGULARIZATION` reads the master weight, before the update has begun."""
    is_asked = regularization is not None or getattr(parameter, "regularizer", None) is not None
    return is_asked and grad is not None and grad.dtype != parameter.dtype


def updated_parameters(params_grads: Any) -> list[Tensor]:
    """Those that one pass of an optimizer will update, in its order."""
    pairs = params_grads if isinstance(params_grads, list) else params_grads["params"]
    return [p for p, grad in pairs if grad is not None and has_value(p) and not p.stop_gradient]


@contextmanager
def around_each_update(optimizer: Any, surround: Callable[[Tensor], Any]) -> Iterator[None]:
    """This one optimizer updates each parameter inside the context `surround(parameter)`."""
    update, own = getattr(optimizer, _UPDATE_ONE), vars(optimizer).get(_UPDATE_ONE)

    def surrounded(block: Any, pair: Any) -> Any:
        with surround((pair["params"] if isinstance(pair, dict) else pair)[0]):
            return update(block, pair)

    setattr(optimizer, _UPDATE_ONE, surrounded)
    try:
        yield
    finally:
        delattr(optimizer, _UPDATE_ONE)
        if own is not None:
            setattr(optimizer, _UPDATE_ONE, own)


def alias_in_graph(x: Tensor) -> Tensor:
    """An `alias` that has the attributes of `x`, and its place in the graph, even a later one."""
    other = Tensor()
    other.reconstruct_from_(x)
    alias(x)._share_underline_tensor_to(other)
    vars(other).update(vars(x))
    return other


def page_locked_copy(x: Tensor) -> Tensor:
    """Starts a copy from a GPU on the current stream."""
    return x._copy_to(paddle.CUDAPinnedPlace(), False)
