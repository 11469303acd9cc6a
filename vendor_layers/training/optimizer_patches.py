"""Makes Paddle's optimizers, clips and scalers do on a mesh what they do on one rank.

A loop may call them itself, where no argument of ours would see it. So in a job of several ranks
they are patched: they complete the gradients first, and take norms over whole tensors. On an
accelerator they also read the verdicts of deferred checks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import (
    BATCH_AXES,
    EXPERT,
    PIPELINE,
    SHARDING,
    TENSOR,
    Mesh,
    current_mesh,
)
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import has_reducer, portion_of, record_of, splits_gradient
from vendor_layers.paddle_internals import (
    COPY_PATCHES,
    amp,
    autograd,
    fleet,
    fused_buffers,
    leaf_hooks,
    optimizers,
)
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.main_grad import uses_main_grad
from vendor_layers.paddle_internals.owners import Owners
from vendor_layers.patching import engine
from vendor_layers.patching.wrappers import around, wrapping
from vendor_layers.tensors.deferred import pending_checks
from vendor_layers.training import clipping, dropout_patches, portions
from vendor_layers.training.automatic_sync import complete, sync_of
from vendor_layers.training.backward_patch import (
    BackwardObserver,
    buffer_wrapper,
    lone_backward_wrapper,
    wait_for_buffers,
)
from vendor_layers.training.clipping import Spread, other_stages
from vendor_layers.training.gradient_hooks import existing_hooks, tick
from vendor_layers.training.gradients import gradient_of

Function = Callable[..., Any]
_counted: WeakSet[Any] = WeakSet()  # optimizers whose groups the stages have compared
_OVERFLOW = "a GradScaler's check for overflow"


def install() -> None:
    if paddle.distributed.get_world_size() > 1 or paddle.get_device() != "cpu":
        engine.install("training", _patch_table)


def _patch_table() -> dict[str, Any]:
    pending_checks.attend()
    table = wrapping(
        {
            optimizers.UPDATE: update_wrapper,
            **dict.fromkeys(optimizers.LBFGS_STEPS, step_wrapper),
            amp.UNSCALE: unscale_wrapper,
            amp.UPDATE: amp.update_wrapper,
            leaf_hooks.MAIN_GRAD_HOOK: leaf_hooks.main_grad_hook_wrapper,
        }
    )
    if paddle.get_device() != "cpu":
        table |= COPY_PATCHES
    if paddle.distributed.get_world_size() == 1:
        return table | wrapping({autograd.BACKWARD: lone_backward_wrapper})
    observer = BackwardObserver()
    methods = {
        autograd.NEW_PARAMETER: observer.new_parameter_wrapper,
        autograd.BACKWARD: observer.backward_wrapper,
        fused_buffers.REDUCE: buffer_wrapper,
        optimizers.CLIP_CALL: clip_call_wrapper,
        optimizers.FLEET_CLIP: fleet_clip_wrapper,
        **dict.fromkeys(optimizers.SHARDED_REDUCTIONS, sharded_reduction_wrapper),
        optimizers.SHARDED_CLEARING: sharded_clearing_wrapper,
    }
    functions = {
        optimizers.CLIP_FUNCTION: clip_function_wrapper,
        optimizers.VALUE_CLIP_FUNCTION: value_clip_wrapper,
        optimizers.FLEET_REDUCTION: fleet_reduction_wrapper,
        **dropout_patches.WRAPPERS,
    }
    return table | wrapping(methods) | wrapping(functions, copies=True)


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


def _note_use(parameters: Iterable[Tensor]) -> None:
    for hooks in filter(None, map(existing_hooks, parameters)):
        hooks.used_at = tick()


@contextmanager
def _updating(optimizer: Any, parameters: list[Tensor], clip: Any) -> Iterator[Any]:
    with portions.updating(parameters, _prepare(optimizer, parameters, clip)) as own_clip:
        yield own_clip


def _prepare(optimizer: Any, parameters: list[Tensor], clip: Any) -> Any:
    if any(map(splits_gradient, parameters)):
        portions.require_known_clip(clip)
    for taker in (optimizer, clip):
        refuse_statistics(taker, parameters)
    everything = optimizers.parameters_of(optimizer)
    if any(not p.stop_gradient and not sync_of(p) for p in parameters):
        complete(everything, optimizer)  # one plan for all its groups
    else:
        complete(parameters, optimizer)
    pending_checks.settle()
    _note_use(parameters)
    if (stages := other_stages(everything)) and clip is not None and optimizer not in _counted:
        _counted.add(optimizer)
        clipping.require_as_many_norms(ParallelGroup(stages[0]), len(optimizers.clips(optimizer)))
    clip = _for_whole_tensors(clip, parameters, stages)
    return optimizers.unpatched_clip(clip) if any(map(sync_of, parameters)) else clip


def _for_whole_tensors(clip: Any, parameters: list[Tensor], stages: list[Group]) -> Any:
    mesh, report = current_mesh(), getattr(clip, "report_squared_norm", None)
    # Fleet's own counts replicated heads twice, and has no rule for experts.
    if (inner := optimizers.fleets_global_clip(clip)) and not _is_fleets_to_clip(mesh):
        clip, stages = inner, [mesh.groups[PIPELINE]] * mesh.is_running(PIPELINE)
    if optimizers.is_plain(clip, nn.ClipGradByGlobalNorm) and Spread(parameters, stages).groups:
        return functools.partial(
            clipping.clip_by_global_norm, clip.clip_norm, parameters, stages, report=report
        )
    is_split = _first_split(parameters) is not None or any(map(splits_gradient, parameters))
    if optimizers.is_plain(clip, nn.ClipGradByNorm) and is_split:
        return functools.partial(clipping.clip_by_norm, clip.clip_norm, parameters)
    return clip


def _is_fleets_to_clip(mesh: Mesh) -> bool:
    return mesh.hybrid is None or mesh.size(SHARDING) > 1 or bool(fleet.other_degrees(mesh.hybrid))


update_wrapper = optimizers.update_wrapper_for(_updating)


@around
def step_wrapper(step: Function, self: Any, closure: Function) -> Any:
    """LBFGS runs its closure many times in a step, and reads the gradients after each."""
    parameters = optimizers.parameters_of(self)
    refuse_statistics(self, parameters)
    if other_stages(parameters):
        raise UnsupportedError("LBFGS needs the whole model, not a pipeline stage. Use AdamW.")

    def on_all_data() -> Tensor:
        loss, mesh = closure(), current_mesh()
        complete(parameters, self)
        is_shared = any(map(sync_of, parameters))
        # Its line search must take the same turns on every data rank.
        for axis in filter(mesh.is_running, BATCH_AXES) if is_shared else ():
            total = ParallelGroup(axis=axis).comm.all_reduce(loss.detach())
            loss = total * (1 / mesh.size(axis))
        return loss

    return step(self, on_all_data)


@around
def unscale_wrapper(unscale: Function, self: Any, optimizer: Any) -> None:
    """An overflow in one shard or stage must make all the ranks skip the step."""
    if not self.is_enable():
        return unscale(self, optimizer)
    own = optimizers.parameters_of(optimizer)
    complete(own, optimizer)
    pending_checks.settle()  # or a wrong id's NaN would pass for an overflow
    unscale(self, optimizer)
    amp.unscale_main_gradients(self, own)
    portions.note_gradients(own)
    for group in Spread(own, other_stages(own)).groups:
        amp.revise_overflow(
            self, functools.partial(ParallelGroup(group).on_any_rank, doing=_OVERFLOW)
        )
    return None


@around
def clip_call_wrapper(call: Function, self: Any, params_grads: optimizers.Pairs) -> Any:
    if not paddle.in_dynamic_mode():
        return call(self, params_grads)
    pairs = list(params_grads)
    refuse_statistics(self, parameters := [parameter for parameter, _ in pairs])
    complete(parameters)
    clip = _for_whole_tensors(self, parameters, other_stages(parameters))
    return call(self, pairs) if clip is self else clip(pairs)


def _listed(parameters: Any) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


@around
def clip_function_wrapper(clip: Function, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    complete(parameters := _listed(parameters))
    is_spread = Spread(parameters, other_stages(parameters)).groups
    return (clipping.clip_grad_norm if is_spread else clip)(parameters, *args, **kwargs)


@around
def value_clip_wrapper(clip: Function, parameters: Any, *args: Any, **kwargs: Any) -> None:
    complete(parameters := _listed(parameters))
    clip(parameters, *args, **kwargs)
    portions.note_gradients(parameters)


def fleet_reduction_wrapper(reduce: Function) -> Function:
    """Fleet's optimizer would sum over `sep_degree` a second time, and average experts."""

    def is_ours(parameter: Tensor) -> bool:
        sync = sync_of(parameter)
        return sync is not None and sync.reduces_replicas

    @functools.wraps(reduce)
    def reduce_the_rest(parameter_list: Sequence[Tensor], hcg: Any) -> None:
        has_experts = any(EXPERT in record_of(parameter).axes for parameter in parameter_list)
        complete([p for p in parameter_list if has_experts or is_ours(p)])
        if rest := [parameter for parameter in parameter_list if not is_ours(parameter)]:
            reduce(rest, hcg)

    return reduce_the_rest


def _refuse_for_fleets_sharding(optimizer: Any, parameters: Sequence[Tensor]) -> None:
    if any(map(portion_of, parameters)):
        raise UsageError(
            "group_sharded_parallel has shared out this optimizer's state already. Leave "
            "fleet.distributed_optimizer out."
        )
    is_clipped = any(isinstance(c, nn.ClipGradByGlobalNorm) for c, _ in optimizers.clips(optimizer))
    for parameter in (p for p in parameters if not (p.stop_gradient or has_reducer(p))):
        splits = record_of(parameter).real_splits
        is_miscounted = any(s.axis != TENSOR or s.shard.has_replicas for s in splits)
        if any(s.axis == EXPERT for s in splits) or (is_clipped and is_miscounted):
            raise UnsupportedError(
                f"Fleet's sharded optimizer has no rule for how {Owners().name_of(parameter)} is "
                "split. Build an mpu.GradientReducer, and update with reducer.step(optimizer)."
            )


@around
def sharded_reduction_wrapper(
    reduce: Function, self: Any, parameter_list: Sequence[Tensor], hcg: Any
) -> None:
    """Sums over the tensor group must come while this rank still has every gradient."""
    _refuse_for_fleets_sharding(self, parameter_list)
    wait_for_buffers()
    complete(parameter_list, self, is_sharded=True)
    return reduce(self, parameter_list, hcg)


@around
def sharded_clearing_wrapper(clear: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """Under `split_param`, gradients are views of a buffer, which a cleared one would leave."""
    clear(self, *args, **kwargs)
    for parameter in optimizers.parameters_of(self):
        if not uses_main_grad(parameter) and gradient_of(parameter) is not None:
            autograd.keep_gradient(parameter)


@around
def fleet_clip_wrapper(
    construct: Function, self: Any, clip: Any, hcg: Any, *args: Any, **kwargs: Any
) -> None:
    """Unless it sums axis by axis, fleet's clip counts each shard once for every context rank."""
    construct(self, clip, hcg, *args, **kwargs)
    self.split_norm_comm |= hcg.get_sep_parallel_world_size() > 1
