"""Norms of gradients, in which each element of a whole tensor counts once."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Mapping, Sequence

import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import current_mesh
from vendor_layers.mesh.records import UNKNOWN, Record, record_of
from vendor_layers.mesh.team import Team
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.operators import sent_to_device
from vendor_layers.paddle_internals.optimizers import Pairs
from vendor_layers.tensors.kinds import cast, widened
from vendor_layers.training.duties import Duty
from vendor_layers.training.gradients import gradient_of, owned_part, squares

Member = tuple[Tensor, Duty]


def _shard_squares(grad: Tensor | None, record: Record) -> Tensor:
    if grad is None or 0 in grad.shape:
        return paddle.zeros([1], "float32")
    for split in record.real_splits:
        grad = owned_part(grad, split.shard) if split.shard.has_replicas else grad
    return squares(grad)


def own_squares(
    members: Sequence[Member], subsets: Sequence[Collection[int]], factors: Mapping[int, float]
) -> Tensor:
    """This rank's part of the squared norm of each subset of complete gradients, after dividing
    each by its factor. Both go by `id`."""
    terms, weights = [paddle.zeros([1], "float32")], [[0.0] * len(subsets)]
    for parameter, duty in members:
        grad, key = gradient_of(parameter), id(parameter)
        if grad is None or 0 in grad.shape or parameter.stop_gradient:
            continue
        terms.append(_shard_squares(grad, duty.record))
        counts = duty.is_counted and duty.record.is_clipped and factors.get(key, 1.0)
        weights.append([counts**-2 if counts and key in subset else 0.0 for subset in subsets])
    # Zero times a term that is not finite is NaN, so every gradient is checked in every sum.
    return (paddle.concat(terms).unsqueeze(1) * sent_to_device(weights, "float32")).sum(axis=0)


def check_limit(max_norm: float) -> None:
    if isinstance(max_norm, bool) or not isinstance(max_norm, numbers.Real) or not max_norm > 0:
        raise UsageError(f"max_norm must be a number above 0, not {max_norm!r}.")


def clip_factor(norm: float, max_norm: float) -> float:
    return float(max_norm) / norm if max_norm < norm < math.inf else 1.0


def spread_of(record: Record) -> tuple[Group | None, ...]:
    """The groups in which other ranks hold other shards or, under a reducer, other experts."""
    mesh = current_mesh()
    axes = sorted(record.distinct) if record.has_reducer else []
    among = [mesh.groups[axis] for axis in axes if mesh.size(axis) > 1 and axis in mesh.groups]
    return (*(split.group for split in record.real_splits), *among)


def _shard_groups(parameter: Tensor, record: Record) -> tuple[Group | None, ...]:
    known = [split for split in record.real_splits if split.origin != UNKNOWN]
    if len(known) < len(record.real_splits) and not record.distinct:
        raise UnsupportedError(
            f"ClipGradByNorm cannot tell if {parameter.name}, marked is_distributed, is a shard or "
            "a whole expert. Give a shard its split_axis, and mark an expert no_sync."
        )
    return tuple(split.group for split in known)


class WholeTensorClip:
    """Paddle's `ClipGradByNorm` or `ClipGradByGlobalNorm`, on parameters spread over ranks.

    It goes by all of `parameters`, since a rank may lack a gradient that another has.
    """

    def __init__(self, clip: nn.ClipGradByNorm, parameters: Sequence[Tensor]) -> None:
        self._limit: float = clip.clip_norm
        self._is_global = isinstance(clip, nn.ClipGradByGlobalNorm)
        self._by_groups: dict[tuple[Group | None, ...], dict[int, Record]] = {}
        for parameter in parameters:
            if not parameter.stop_gradient and (record := record_of(parameter)).is_clipped:
                groups = spread_of(record) if self._is_global else _shard_groups(parameter, record)
                self._by_groups.setdefault(groups, {})[id(parameter)] = record

    def __call__(self, pairs: Pairs) -> Pairs:
        grads = {id(parameter): grad for parameter, grad in pairs}
        whole: dict[int, Tensor] = {}
        overall = paddle.zeros([], "float32")
        for groups, records in self._by_groups.items():
            totals = paddle.concat([_shard_squares(grads.get(k), r) for k, r in records.items()])
            if self._is_global:  # first, since ranks may have different numbers of experts
                totals = totals.sum(keepdim=True)
            for group in groups:
                totals = Team(group).comm.all_reduce(totals)
            if self._is_global:
                overall = overall + totals.sum()
            else:
                whole.update(zip(records, paddle.unstack(totals), strict=True))
        if self._is_global:
            whole = {key: overall for records in self._by_groups.values() for key in records}
        return [(p, self._clipped(grad, whole.get(id(p)))) for p, grad in pairs]

    def _clipped(self, grad: Tensor | None, total: Tensor | None) -> Tensor | None:
        if grad is None or total is None or 0 in grad.shape:
            return grad
        wide, norm = widened(grad), total.sqrt()
        factor = self._limit / paddle.maximum(norm, paddle.full_like(norm, self._limit))
        return cast(wide * cast(factor, wide.dtype), grad.dtype)
