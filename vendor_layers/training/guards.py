"""Keeps Paddle's optimizers, clips and scalers, which take a shard for the whole, right.

A loop may call them itself, where no argument of ours would see it. So in a job of several ranks
they are patched. They do as before on parameters that are neither split nor under a reducer. On an
accelerator they also read the verdicts of deferred checks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers import patching
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import EXPERT, TENSOR_X, current_mesh
from vendor_layers.mesh.records import record_of
from vendor_layers.mesh.team import Team
from vendor_layers.paddle_internals import amp, optimizers
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.tensors import deferred
from vendor_layers.training.clipping import WholeTensorClip, spread_of
from vendor_layers.training.watch import listener_of

Function = Callable[..., Any]
_OVERFLOW = "a GradScaler's check for overflow"
_NORM_CLIPS = (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm)


def install() -> None:
    if paddle.distributed.get_world_size() > 1 or paddle.get_device() != "cpu":
        _install()


@functools.cache
def _install() -> None:
    def patch(wrapper: str, copies: object = False) -> list[dict[str, object]]:
        return [{"patch_import": f"{__name__}.{wrapper}", "copies": copies}]

    patching.apply(
        {
            optimizers.UPDATE: patch("update_wrapper"),
            **dict.fromkeys(optimizers.LBFGS_STEPS, patch("step_wrapper")),
            amp.UNSCALE: patch("unscale_wrapper"),
            optimizers.CLIP_CALL: patch("clip_call_wrapper"),
            optimizers.CLIP_FUNCTION: patch("clip_function_wrapper", copies=True),
            optimizers.FLEET_REDUCTION: patch("fleet_reduction_wrapper", copies=["paddle"]),
            optimizers.FLEET_CLIP: patch("fleet_clip_wrapper"),
        }
    )
    deferred.attend()


def _first_split(parameters: Iterable[Tensor]) -> Tensor | None:
    return next((p for p in parameters if not p.stop_gradient and record_of(p).real_splits), None)


def refuse_statistics(taker: Any, parameters: Iterable[Tensor]) -> None:
    """If this optimizer or clip needs whole tensors, and one of these is split."""
    kind = optimizers.statistical_class(taker)
    if kind and (split := _first_split(parameters)) is not None:
        raise UnsupportedError(
            f"{kind} takes norms over whole tensors, and this rank has only a shard of "
            f"{split.name}. Give split parameters to an elementwise optimizer such as AdamW, "
            "with ClipGradByGlobalNorm or ClipGradByNorm, or use a tensor degree of 1."
        )


def _refuse_without_reducer(parameter: Tensor) -> None:
    """Fleet would average different experts, and nothing else sums a gradient over x."""
    mesh = current_mesh()
    if mesh.size(EXPERT) == mesh.size(TENSOR_X) == 1:
        return
    record = record_of(parameter)
    if EXPERT in record.axes or (TENSOR_X in record.summed and mesh.size(TENSOR_X) > 1):
        raise UsageError(
            f"{parameter.name} belongs to experts or to a 2-D norm, whose gradients only "
            "mpu.GradientReducer completes. Build one, and update with reducer.step(optimizer)."
        )


def _prepare(optimizer: Any, parameters: list[Tensor], clip: Any) -> Any:
    deferred.settle()
    for taker in (optimizer, clip):
        refuse_statistics(taker, parameters)
    for parameter in parameters:
        if (listener := listener_of(parameter)) is not None:
            listener.before_update(parameter)
        elif not parameter.stop_gradient:
            _refuse_without_reducer(parameter)
    return _for_whole_tensors(clip, parameters)


def _for_whole_tensors(clip: Any, parameters: list[Tensor]) -> Any:
    takes_norms = any(optimizers.is_plain(clip, kind) for kind in _NORM_CLIPS)
    return WholeTensorClip(clip, parameters) if takes_norms and _spread(parameters) else clip


def _spread(parameters: Iterable[Tensor]) -> list[Group | None]:
    trained = (record_of(parameter) for parameter in parameters if not parameter.stop_gradient)
    return list(dict.fromkeys(group for record in trained for group in spread_of(record)))


update_wrapper = optimizers.update_wrapper_for(_prepare)


def step_wrapper(step: Function) -> Function:
    @functools.wraps(step)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        for group in optimizers.parameter_groups(self):
            refuse_statistics(self, group)
        return step(self, *args, **kwargs)

    return checked


def unscale_wrapper(unscale: Function) -> Function:
    """An overflow in one shard must make all the ranks that share the tensor skip the step."""

    @functools.wraps(unscale)
    def unscale_alike(self: Any, optimizer: Any) -> None:
        deferred.settle()  # or a wrong id's NaN would pass for an overflow
        unscale(self, optimizer)
        own = (p for group in optimizers.parameter_groups(optimizer) for p in group)
        for group in _spread(own) if self.is_enable() else ():
            amp.revise_overflow(self, functools.partial(Team(group).on_any_rank, doing=_OVERFLOW))

    return unscale_alike


def clip_call_wrapper(call: Function) -> Function:
    @functools.wraps(call)
    def on_whole_tensors(self: Any, params_grads: optimizers.Pairs) -> Any:
        if not paddle.in_dynamic_mode():
            return call(self, params_grads)
        pairs = list(params_grads)
        refuse_statistics(self, parameters := [parameter for parameter, _ in pairs])
        clip = _for_whole_tensors(self, parameters)
        return call(self, pairs) if clip is self else clip(pairs)

    return on_whole_tensors


def clip_function_wrapper(clip: Function) -> Function:
    @functools.wraps(clip)
    def checked(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if (split := _first_split(parameters)) is not None:
            raise UnsupportedError(
                f"clip_grad_norm_ would see only this rank's shard of {split.name}. Use "
                "reducer.clip_grad_norm(max_norm), or reducer.step(optimizer, max_norm=...)."
            )
        return clip(parameters, *args, **kwargs)

    return checked


def fleet_reduction_wrapper(reduce: Function) -> Function:
    """Fleet's optimizer would sum over `sep_degree` a second time, and average experts."""

    def is_left(parameter: Tensor) -> bool:
        listener = listener_of(parameter)
        return listener is None or not listener.has_finished()

    @functools.wraps(reduce)
    def reduce_the_rest(parameter_list: Sequence[Tensor], hcg: Any) -> None:
        if rest := list(filter(is_left, parameter_list)):
            for parameter in (p for p in rest if not p.stop_gradient):
                _refuse_without_reducer(parameter)
            reduce(rest, hcg)

    return reduce_the_rest


def fleet_clip_wrapper(construct: Function) -> Function:
    """Unless it sums axis by axis, fleet's clip counts each shard once for every context rank."""

    @functools.wraps(construct)
    def __init__(self: Any, clip: Any, hcg: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, clip, hcg, *args, **kwargs)
        self.split_norm_comm |= hcg.get_sep_parallel_world_size() > 1

    return __init__
