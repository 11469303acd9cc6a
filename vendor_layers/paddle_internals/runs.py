"""A parameter of which a rank keeps only a flat run, and whose own memory comes and goes."""

from __future__ import annotations

import paddle
from paddle import Tensor

from vendor_layers.paddle_internals.autograd import keep_node
from vendor_layers.paddle_internals.parameters import Parameter

_RUN = "fw_storage"  # Paddle's name, which its checkpoints look for
_SETTINGS = "optimize_attr", "regularizer", "need_clip", "stop_gradient"


def run_of(parameter: Tensor) -> Tensor | None:
    """A parameter of the same name, so that an optimizer's rules by name apply to it."""
    return vars(parameter).get(_RUN)


def give_run(parameter: Tensor, length: int) -> None:
    run = Parameter([length], parameter.dtype, name=parameter.name)
    paddle.zeros([length], parameter.dtype)._share_underline_tensor_to(run)
    setattr(keep_node(parameter), _RUN, run)


def as_updated(parameter: Tensor) -> Tensor:
    """Its run, with the settings that it has now. Or itself, if it has no run."""
    if (run := run_of(parameter)) is None:
        return parameter
    for name in _SETTINGS:
        setattr(run, name, getattr(parameter, name))
    return run


def release(parameter: Tensor) -> None:
    """Free its memory. It keeps its shape, and the graphs that have saved it see it return."""
    parameter._clear_data()


def restore(parameter: Tensor, flat: Tensor) -> None:
    """Give it the memory of `flat`, which may be longer."""
    flat._share_buffer_to(parameter)


def move_to_host(parameter: Tensor) -> None:
    if not parameter.place.is_cpu_place():
        parameter.detach().cpu()._share_buffer_to(parameter)
