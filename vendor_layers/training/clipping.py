"""Norms of gradients, in which each element of a whole tensor counts once."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Mapping, Sequence

import paddle
from paddle import Tensor, nn

from vendor_layers.errors import UsageError
from vendor_layers.mesh.records import Record, record_of
from vendor_layers.mesh.team import Team
from vendor_layers.paddle_internals.optimizers import Pairs
from vendor_layers.tensors.kinds import cast, widened
from vendor_layers.training.duties import Duties, Duty
from vendor_layers.training.gradients import gradient_of, owned_part, squares

Member = tuple[Tensor, Duty]


def _own_squares(grad: Tensor | None, record: Record) -> Tensor:
    if grad is None or 0 in grad.shape:
        return paddle.zeros([1], "float32")
    for split in record.real_splits:
        grad = owned_part(grad, split.shard) if split.shard.has_replicas else grad
    return squares(grad)


def whole_norms(
    duties: Duties,
    members: Sequence[Member],
    subsets: Sequence[Collection[int]],
    factors: Mapping[int, float],
) -> list[float]:
    """The norm of each subset of complete gradients, alike on every rank, after dividing each by
    its factor. Both go by `id`. All are infinite if any rank has a gradient that is not finite."""
    terms, weights = [paddle.zeros([1], "float32")], [[0.0] * len(subsets)]
    for parameter, duty in members:
        grad, key = gradient_of(parameter), id(parameter)
        if grad is None or 0 in grad.shape or parameter.stop_gradient:
            continue
        terms.append(_own_squares(grad, duty.record))
        counts = duty.is_counted and duty.record.is_clipped and factors.get(key, 1.0)
        weights.append([counts**-2 if counts and key in subset else 0.0 for subset in subsets])
    # Zero times a term that is not finite is NaN, so every gradient is checked in every sum.
    products = paddle.concat(terms).unsqueeze(1) * paddle.to_tensor(weights, "float32")
    totals = duties.total(products.sum(axis=0)).tolist()
    return [math.sqrt(total) if math.isfinite(sum(totals)) else math.inf for total in totals]


def check_limit(max_norm: float) -> None:
    if isinstance(max_norm, bool) or not isinstance(max_norm, numbers.Real) or not max_norm > 0:
        raise UsageError(f"max_norm must be a number above 0, not {max_norm!r}.")


def clip_factor(norm: float, max_norm: float) -> float:
    return float(max_norm) / norm if max_norm < norm < math.inf else 1.0


class WholeTensorClip:
    """Paddle's `ClipGradByNorm` or `ClipGradByGlobalNorm`, on parameters of which some are split.

    It goes by all of `parameters`, since a rank may lack a gradient that another has.
    """

    def __init__(self, clip: nn.ClipGradByNorm, parameters: Sequence[Tensor]) -> None:
        self._limit: float = clip.clip_norm
        self._is_global = isinstance(clip, nn.ClipGradByGlobalNorm)
        records = [(p, record_of(p)) for p in parameters if not p.stop_gradient]
        self._records = [(parameter, record) for parameter, record in records if record.is_clipped]

    def __call__(self, pairs: Pairs) -> Pairs:
        grads = {id(parameter): grad for parameter, grad in pairs}
        by_groups: dict[tuple[object, ...], dict[int, Tensor]] = {}
        for parameter, record in self._records:
            groups = tuple(split.group for split in record.real_splits)
            mine = _own_squares(grads.get(id(parameter)), record)
            by_groups.setdefault(groups, {})[id(parameter)] = mine
        whole: dict[int, Tensor] = {}
        for groups, terms in by_groups.items():
            totals = paddle.concat(list(terms.values()))
            for group in groups:
                totals = Team(group).comm.all_reduce(totals)
            whole.update(zip(terms, paddle.unstack(totals), strict=True))
        if self._is_global and whole:
            whole = dict.fromkeys(whole, paddle.stack(list(whole.values())).sum())
        return [(p, self._clipped(grad, whole.get(id(p)))) for p, grad in pairs]

    def _clipped(self, grad: Tensor | None, total: Tensor | None) -> Tensor | None:
        if grad is None or total is None or 0 in grad.shape:
            return grad
        wide, norm = widened(grad), total.sqrt()
        factor = self._limit / paddle.maximum(norm, paddle.full_like(norm, self._limit))
        return cast(wide * cast(factor, wide.dtype), grad.dtype)
