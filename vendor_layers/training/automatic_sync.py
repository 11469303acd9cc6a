"""Completes gradients when Paddle's optimizer, clip or scaler is about to use them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle import Tensor

from vendor_layers.errors import CollectiveError, UnsupportedError
from vendor_layers.mesh.axes import BATCH_AXES, CONTEXT, TENSOR, current_mesh
from vendor_layers.mesh.records import Record, record_of
from vendor_layers.paddle_internals import fleet
from vendor_layers.paddle_internals.owners import Owners
from vendor_layers.paddle_internals.parameters import Parameter
from vendor_layers.paddle_internals.reducers import OtherReducers, find_other_reducers
from vendor_layers.training.buckets import plan_buckets
from vendor_layers.training.gradient_hooks import existing_hooks, listener_of
from vendor_layers.training.gradient_sync import GradientSync

# Parameters cannot keep these alive: Paddle never frees a cycle through one. So an optimizer does,
# or if there is none, as in a clip, the layer of one of them.
_kept: WeakKeyDictionary[Any, set[GradientSync]] = WeakKeyDictionary()
_sharded_by: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def sync_of(parameter: Tensor) -> GradientSync | None:
    listener = listener_of(parameter)
    return listener if isinstance(listener, GradientSync) else None


def complete(parameters: Sequence[Tensor], optimizer: Any = None, is_sharded: bool = False) -> None:
    """Every rank that shares these parameters must call it.

    `is_sharded` says that the optimizer is about to reduce them over the replicas.
    """
    if paddle.distributed.get_world_size() == 1:
        return
    members = _by_sync(parameters)
    for sync in members:
        if sync is not None and sync.is_automatic and sync.change_since_built():
            sync.close()
    members = _by_sync(parameters)
    keeper = optimizer
    if (loose := members.pop(None, [])) and (new := _new_sync(loose, optimizer, is_sharded)):
        members[new] = loose
        keeper = Owners().layer_of(loose[0]) if optimizer is None else optimizer
    found = {sync: own for sync, own in members.items() if sync is not None}
    if keeper is not None and found:
        kept = _kept.get(keeper, set()) | {c for c in found if c.is_automatic}
        _kept[keeper] = {sync for sync in kept if not sync.is_closed}
    for sync, own in found.items():
        try:
            sync.complete(own)
        except CollectiveError as error:
            if sync.finished_at:
                raise
            raise CollectiveError(
                f"{error} Every rank must step with the same parameters. For a model that only "
                "some ranks train, set no_sync to True on each of its parameters."
            ) from error


def _by_sync(parameters: Sequence[Tensor]) -> dict[GradientSync | None, list[Tensor]]:
    found: dict[GradientSync | None, list[Tensor]] = {}
    for parameter in {id(parameter): parameter for parameter in parameters}.values():
        # A plain tensor in an optimizer, such as an input that is being perturbed, is this rank's.
        if isinstance(parameter, Parameter) and (
            parameter.is_floating_point() or parameter.is_complex()
        ):
            found.setdefault(sync_of(parameter), []).append(parameter)
    return found


def _meets_tensor_group(parameter: Tensor, record: Record) -> bool:
    hooks = existing_hooks(parameter)
    return bool(
        record.real_splits or TENSOR in record.summed or (hooks and hooks.observation.facts.crossed)
    )


def _concerns_others(parameters: Sequence[Tensor], records: Sequence[Record]) -> bool:
    """A model with no parallel layer may be one that only this rank of a tensor group trains."""
    mesh = current_mesh()
    if mesh.hybrid is not None and fleet.other_degrees(mesh.hybrid):
        return False  # left to fleet, as are the tensors of shard_tensor
    if any(p.is_dist() or r.foreign_rule for p, r in zip(parameters, records, strict=True)):
        return False
    has_replicas = any(map(mesh.is_running, (*BATCH_AXES, CONTEXT)))
    if has_replicas and not all(record.distinct for record in records):
        return True
    return any(map(_meets_tensor_group, parameters, records))


def _new_sync(parameters: list[Tensor], optimizer: Any, is_sharded: bool) -> GradientSync | None:
    if all(parameter.stop_gradient for parameter in parameters):
        return None
    records = list(map(record_of, parameters))
    if not _concerns_others(parameters, records):
        return None
    if optimizer is not None and optimizer in _sharded_by:
        return None
    others = find_other_reducers()
    if not is_sharded and (wrapper := others.sharded.get(id(optimizer))):
        _refuse_partial_gradients(parameters, records, wrapper, others)
        _sharded_by[optimizer] = wrapper
        return None
    named = {f"{index} {parameter.name}": parameter for index, parameter in enumerate(parameters)}
    sync = GradientSync(named, dict(zip(map(id, parameters), records, strict=True)))
    runs = plan_buckets([plan.nominal_bytes for _, plan in sync.members()])
    sync.serve_optimizer([parameters[r.start : r.stop] for r in runs], others, is_sharded)
    return sync


def _refuse_partial_gradients(
    parameters: Sequence[Tensor], records: Sequence[Record], wrapper: str, others: OtherReducers
) -> None:
    """By the time that such an optimizer updates, it has kept only its share of each gradient."""
    hooked = {hook.parameter_id for hook in others.hooks}
    context = current_mesh().groups.get(CONTEXT)
    for parameter, record in zip(parameters, records, strict=True):
        hooks = existing_hooks(parameter)
        if hooks is None or hooks.unattended or record.real_splits or id(parameter) in hooked:
            continue
        by_group = hooks.observation.facts.uses.items()
        uses = [
            use
            for ranks, own in by_group
            if context is None or [*ranks] != context.ranks
            for use in own
        ]
        is_marked = TENSOR in record.summed and current_mesh().is_running(TENSOR)
        if is_marked or any(use and use.is_split for use in uses):
            raise UnsupportedError(
                f"Each tensor rank has only a part of the gradient of {Owners().name_of(parameter)}"
                f", and {wrapper} does not sum it. Use fleet's sharding_degree, or mark the "
                "parameter and call Paddle's register_sequence_parallel_allreduce_hooks."
            )
