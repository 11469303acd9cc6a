"""What an optimizer updates and how it clips, inside whatever wraps it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle import Tensor, nn

# Every optimizer but LBFGS updates through this, once for each parameter group.
UPDATE = "paddle.optimizer.optimizer.Optimizer._apply_optimize"
# Which calls this once it has clipped the gradients. Until then, it has changed no state.
FIRST_CHANGE = paddle.optimizer.Optimizer, "_create_optimization_pass"
LBFGS_STEPS = ("paddle.optimizer.lbfgs.LBFGS.step", "paddle.incubate.optimizer.lbfgs.LBFGS.step")
CLIP_FUNCTION = "paddle.nn.utils.clip_grad_norm_"
VALUE_CLIP_FUNCTION = "paddle.nn.utils.clip_grad_value_"
CLIP_CALL = "paddle.nn.clip.ClipGradBase.__call__"
# With which fleet's optimizer averages over its data ranks, and sums over `sep_degree`.
FLEET_REDUCTION = "paddle.distributed.fleet.utils.hybrid_parallel_util.fused_allreduce_gradients"
FLEET_CLIP = (
    "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer"
    ".HybridParallelClipGrad.__init__"
)

_SHARDING = (
    "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer"
    ".DygraphShardingOptimizer"
)
# The second class is that of `split_param`.
SHARDED_REDUCTIONS = f"{_SHARDING}.reduce_gradients", f"{_SHARDING}V2.reduce_gradients"
SHARDED_CLEARING = f"{_SHARDING}V2.clear_grad"

Pairs = list[tuple[Tensor, Tensor]]
Clip = Callable[[Pairs], Pairs]
# Paddle's classes that take a norm or an inner product over each tensor that they are given.
_STATISTICAL = {
    *("Lamb", "DistributedFusedLamb", "LarsMomentumOptimizer", "DGCMomentumOptimizer", "LBFGS"),
    *("Muon", "ClipGradForMOEByGlobalNorm"),
}
_next_groups: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def nesting(optimizer: Any) -> list[Any]:
    """The optimizer and each one inside it, outermost first."""
    fields = getattr(optimizer, "__dict__", {})
    inside = [
        fields[name] for name in ("_inner_opt", "inner_optimizer", "_optim") if name in fields
    ]
    is_wrapper = bool(inside) and inside[0] is not optimizer  # as it is under sharding's stage 3
    return [optimizer, *(nesting(inside[0]) if is_wrapper else [])]


def parameter_groups(optimizer: Any) -> list[list[Tensor]]:
    """As the outermost optimizer that has any lists them: under fleet's sharding, every rank's."""
    for layer in nesting(optimizer):
        fields = getattr(layer, "__dict__", {})
        listed = list(fields.get("_parameter_list") or fields.get("_param_groups") or ())
        if listed and isinstance(listed[0], dict):  # as typed: perhaps a tensor, or a generator
            return [list(group["params"]) for group in _group_options(layer) or listed]
        if listed:
            return [listed]
    return []


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in parameter_groups(optimizer) for parameter in group]


def statistical_class(thing: Any) -> str | None:
    """The name of Paddle's class, if this optimizer or clip is one that needs whole tensors."""
    bases = (base for base in type(thing).__mro__ if base.__module__.startswith("paddle."))
    return next((base.__name__ for base in bases if base.__name__ in _STATISTICAL), None)


def _group_options(inner: Any) -> list[dict[str, Any]]:
    return [group for group in getattr(inner, "_param_groups", None) or () if type(group) is dict]


def clips(optimizer: Any) -> list[tuple[Any, list[Tensor]]]:
    """Each parameter group with its clip, if it has one, without fleet's wrapper."""
    inner, groups = nesting(optimizer)[-1], parameter_groups(optimizer)
    shared = getattr(inner, "_grad_clip", None)
    own = [group.get("grad_clip", shared) for group in _group_options(inner)]
    own = own if len(own) == len(groups) else [shared] * len(groups)
    return [(_bare(clip), group) for clip, group in zip(own, groups, strict=True) if clip]


def fleets_global_clip(clip: Any) -> Any:
    """The `ClipGradByGlobalNorm` inside fleet's own wrapper, if `clip` is that."""
    is_fleets = type(clip).__name__ == "HybridParallelClipGrad" and type(
        clip
    ).__module__.startswith("paddle.")
    return _bare(clip) if is_fleets and is_plain(_bare(clip), nn.ClipGradByGlobalNorm) else None


def _bare(clip: Any) -> Any:
    return _bare(clip._clip) if hasattr(clip, "_clip") else clip


@contextmanager
def without_global_clips(optimizer: Any) -> Iterator[None]:
    """For a step whose `ClipGradByGlobalNorm` has been done already."""
    inner = nesting(optimizer)[-1]
    slots = [(vars(inner), "_grad_clip"), *((g, "grad_clip") for g in _group_options(inner))]
    held = [(owner, key, owner.get(key)) for owner, key in slots]
    held = [slot for slot in held if isinstance(_bare(slot[2]), nn.ClipGradByGlobalNorm)]
    for owner, key, _ in held:
        owner[key] = None
    try:
        yield
    finally:
        for owner, key, clip in held:
            owner[key] = clip


def unpatched_clip(clip: Any) -> Any:
    """What calling `clip` does in dynamic mode, without our patch of that call."""
    is_paddles = type(clip).__call__ is nn.clip.ClipGradBase.__call__
    return clip._dygraph_clip if is_paddles else clip


def is_plain(clip: Any, kind: type) -> bool:
    """Whether `clip` is of this class of Paddle's, with no arithmetic of a subclass's own."""
    return isinstance(clip, kind) and type(clip)._dygraph_clip is kind._dygraph_clip  # type: ignore[attr-defined]


def _present_gradient(parameter: Tensor) -> Tensor | None:
    main = getattr(parameter, "main_grad", None)
    return parameter._grad_ivar() if main is None else main


def _group_in_turn(
    optimizer: Any, groups: list[list[Tensor]], pairs: Pairs, stated: int
) -> list[Tensor]:
    """AdamW does not say which group it is updating, and this rank may have no gradient in it."""
    given = {id(parameter) for parameter, _ in pairs}
    holding = (n for n, group in enumerate(groups) if not given.isdisjoint(map(id, group)))
    index = next(holding, None) if given else stated or _next_groups.get(optimizer, 0)
    if index is None:
        return [parameter for group in groups for parameter in group]
    _next_groups[optimizer] = (index + 1) % len(groups)
    return groups[index]


def update_wrapper_for(
    prepare: Callable[[Any, list[Tensor], Any], AbstractContextManager[Any]],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a wrapper for `UPDATE`. `prepare(optimizer, parameters, clip)` surrounds each update in
    dynamic mode, with all the parameters of its group, and yields the clip to use. A parameter
    that it gives a gradient is updated too."""

    def wrapper(update: Callable[..., Any]) -> Callable[..., Any]:
        def _apply_optimize(
            self: Any, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
        ) -> Any:
            if not paddle.in_dynamic_mode():
                return update(self, loss, startup_program, params_grads, param_group_idx)
            is_group, groups = not isinstance(params_grads, list), parameter_groups(self)
            members = [parameter for group in groups for parameter in group]
            pairs = params_grads["params"] if is_group else params_grads
            if is_group:
                members = _group_in_turn(self, groups, pairs, param_group_idx)
            lacking = [p for p in members if not p.stop_gradient and _present_gradient(p) is None]
            owner, key = (params_grads, "grad_clip") if is_group else (vars(self), "_grad_clip")
            clip = owner[key]
            try:
                with prepare(self, members, clip) as owner[key]:
                    pairs += [(p, g) for p in lacking if (g := _present_gradient(p)) is not None]
                    return update(self, loss, startup_program, params_grads, param_group_idx)
            finally:
                owner[key] = clip

        return _apply_optimize

    return wrapper
