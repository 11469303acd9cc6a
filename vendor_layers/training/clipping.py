"""Norms of gradients, in which each element of a whole tensor counts once."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import paddle
from paddle import Tensor

from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh.axes import PIPELINE, current_mesh
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import UNKNOWN, Record, local_shape, record_of
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.operators import sent_to_device
from vendor_layers.paddle_internals.optimizers import Pairs
from vendor_layers.tensors.dtypes import cast, widened
from vendor_layers.training.gradient_hooks import listener_of
from vendor_layers.training.gradients import gradient_of, owned_part, set_gradient, squares
from vendor_layers.training.reduction_plan import ReductionPlan

Member = tuple[Tensor, ReductionPlan]


def _counted_part(grad: Tensor | None, record: Record) -> Tensor | None:
    if grad is None or 0 in grad.shape:
        return None
    shared = [split.shard for split in record.real_splits if split.shard.has_replicas]
    if shared and record.portion and record.portion.is_run:
        counts = paddle.ones(local_shape([split.shard for split in record.splits]), grad.dtype)
        counts = functools.reduce(owned_part, shared, counts).reshape([-1])
        start, stop = record.portion.window
        return grad[: stop - start] * counts[start:stop] if start < stop else None
    return functools.reduce(owned_part, shared, grad)


def _shard_squares(grad: Tensor | None, record: Record) -> Tensor:
    part = _counted_part(grad, record)
    return paddle.zeros([1], "float32") if part is None else squares(part)


def own_squares(
    members: Sequence[Member], subsets: Sequence[Collection[int]], factors: Mapping[int, float]
) -> Tensor:
    """This rank's part of the squared norm of each subset of complete gradients, after dividing
    each by its factor. Both go by `id`."""
    terms, weights = [paddle.zeros([1], "float32")], [[0.0] * len(subsets)]
    for parameter, plan in members:
        grad, key = gradient_of(parameter), id(parameter)
        if grad is None or 0 in grad.shape or parameter.stop_gradient:
            continue
        terms.append(_shard_squares(grad, plan.record))
        counts = plan.is_counted and plan.record.is_clipped and factors.get(key, 1.0)
        weights.append([counts**-2 if counts and key in subset else 0.0 for subset in subsets])
    # Zero times a term that is not finite is NaN, so every gradient is checked in every sum.
    return (paddle.concat(terms).unsqueeze(1) * sent_to_device(weights, "float32")).sum(axis=0)


def check_limit(max_norm: float) -> None:
    if isinstance(max_norm, bool) or not isinstance(max_norm, numbers.Real) or not max_norm > 0:
        raise UsageError(f"max_norm must be a number above 0, not {max_norm!r}.")


def clip_factor(norm: float, max_norm: float) -> float:
    return float(max_norm) / norm if max_norm < norm < math.inf else 1.0


def spread_of(record: Record, has_experts: bool) -> tuple[Group | None, ...]:
    """The groups in which other ranks hold other shards or, if `has_experts`, other experts."""
    mesh = current_mesh()
    axes = sorted(record.distinct) if has_experts else []
    among = [mesh.groups[axis] for axis in axes if mesh.is_running(axis)]
    return (*(split.group for split in record.real_splits), *among, *sharers_of(record))


def sharers_of(record: Record) -> list[Group]:
    """The group in which other ranks hold other portions of its gradient, if there is one."""
    return [record.portion.group] if record.portion and record.portion.splits_gradient else []


def other_stages(parameters: Sequence[Tensor]) -> list[Group]:
    """The pipeline group, if these are one stage's parameters. A frozen stage may have none."""
    mesh = current_mesh()
    is_staged = mesh.is_running(PIPELINE) and (
        not parameters or any(record_of(p).is_staged for p in parameters)
    )
    return [mesh.groups[PIPELINE]] if is_staged else []


def require_as_many_norms(stages: ParallelGroup, count: int) -> None:
    if len(set(counts := stages.tell(count, "a clipped step"))) > 1:
        raise UsageError(
            "The optimizer's clip takes a norm for each parameter group, and the pipeline's "
            f"stages have {list(counts)} of those. Give all stages the same groups in the same "
            "order, empty ones too, or clip with reducer.step(optimizer, max_norm=...)."
        )


def _shard_groups(parameter: Tensor, record: Record) -> tuple[Group | None, ...]:
    known = [split for split in record.real_splits if split.origin != UNKNOWN]
    if len(known) < len(record.real_splits) and not record.distinct:
        raise UnsupportedError(
            f"ClipGradByNorm cannot tell if {parameter.name}, marked is_distributed, is a shard or "
            "a whole expert. Give a shard its split_axis, and mark an expert no_sync."
        )
    return (*(split.group for split in known), *sharers_of(record))


class Spread:
    """Parameters whose gradients count in one norm, by the groups that hold the rest of them.

    It goes by all of `parameters`, since a rank may lack a gradient that another has.
    """

    def __init__(self, parameters: Iterable[Tensor], stages: Sequence[Group]) -> None:
        self.stages = stages
        self.by_groups: dict[tuple[Group | None, ...], dict[int, Record]] = {}
        for parameter in (p for p in parameters if not p.stop_gradient):
            record = record_of(parameter)
            groups = spread_of(record, listener_of(parameter) is not None)
            self.by_groups.setdefault(groups, {})[id(parameter)] = record

    @property
    def groups(self) -> list[Group | None]:
        return [*dict.fromkeys(itertools.chain(*self.by_groups)), *self.stages]

    def total(self, term: Callable[[int, Record], Tensor], op: str = "sum") -> Tensor:
        """The "sum" or "max" of one float32 for each shard, over all the ranks."""

        def across(terms: list[Tensor], groups: Sequence[Group | None]) -> Tensor:
            found = getattr(paddle.concat([paddle.zeros([1], "float32"), *terms]), op)(keepdim=True)
            for group in groups:
                found = ParallelGroup(group).comm.all_reduce(found, op)
            return found

        def counted(records: dict[int, Record]) -> list[Tensor]:
            return [
                term(key, r) for key, r in records.items() if r.is_first_copy or not self.stages
            ]

        parts = [across(counted(records), groups) for groups, records in self.by_groups.items()]
        return across(parts, self.stages).reshape([])


def _scaled(grad: Tensor | None, factor: Tensor | None) -> Tensor | None:
    if grad is None or factor is None or 0 in grad.shape:
        return grad
    wide = widened(grad)
    return cast(wide * cast(factor, wide.dtype), grad.dtype)


def _factor(squared_norm: Tensor, limit: float) -> Tensor:
    norm = squared_norm.sqrt()
    return limit / paddle.maximum(norm, paddle.full_like(norm, limit))


def clip_by_global_norm(
    limit: float,
    parameters: Sequence[Tensor],
    stages: Sequence[Group],
    pairs: Pairs,
    report: Callable[[Tensor], None] | None = None,
) -> Pairs:
    """Paddle's `ClipGradByGlobalNorm`, on parameters that are spread over ranks.

    `report` is given the squared norm, for a trainer's log.
    """
    grads = {id(parameter): grad for parameter, grad in pairs}
    spread = Spread((p for p in parameters if record_of(p).is_clipped), stages)
    total = spread.total(lambda key, r: _shard_squares(grads.get(key), r))
    if report is not None:
        report(total)
    factor = _factor(total, limit)
    return [(p, _scaled(grad, factor if record_of(p).is_clipped else None)) for p, grad in pairs]


def clip_by_norm(limit: float, parameters: Sequence[Tensor], pairs: Pairs) -> Pairs:
    """Paddle's `ClipGradByNorm`, which takes a norm of each whole tensor."""
    grads = {id(parameter): grad for parameter, grad in pairs}
    by_groups: dict[tuple[Group | None, ...], dict[int, Record]] = {}
    for parameter in parameters:
        if not parameter.stop_gradient and (record := record_of(parameter)).is_clipped:
            by_groups.setdefault(_shard_groups(parameter, record), {})[id(parameter)] = record
    factors: dict[int, Tensor] = {}
    for groups, records in by_groups.items():
        totals = paddle.concat([_shard_squares(grads.get(k), r) for k, r in records.items()])
        for group in groups:
            totals = ParallelGroup(group).comm.all_reduce(totals)
        factors.update(zip(records, paddle.unstack(_factor(totals, limit)), strict=True))
    return [(p, _scaled(grad, factors.get(id(p)))) for p, grad in pairs]


@paddle.no_grad()
def clip_grad_norm(
    parameters: Sequence[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """`paddle.nn.utils.clip_grad_norm_`, on parameters that are spread over ranks."""
    if (order := float(norm_type)) not in (1, 2, math.inf):
        raise UnsupportedError(f"On a split model, norm_type must be 1, 2 or inf, not {norm_type}.")
    grads = {id(parameter): gradient_of(parameter) for parameter in parameters}

    def term(key: int, record: Record) -> Tensor:
        if order == 2 or (grad := _counted_part(grads[key], record)) is None:
            return _shard_squares(grads[key], record)
        sizes = widened(grad).abs()
        return cast(sizes.sum() if order == 1 else sizes.max(), paddle.float32).reshape([1])

    norm = Spread(parameters, other_stages(parameters)).total(term, "max" if order > 2 else "sum")
    norm = norm.sqrt() if order == 2 else norm
    if error_if_nonfinite and not math.isfinite(norm.item()):
        raise RuntimeError(
            "The total norm of the gradients is non-finite, so it cannot be clipped."
        )
    factor = (paddle.full_like(norm, float(max_norm)) / (norm + 1e-6)).clip(max=1.0)  # as Paddle's
    for parameter in parameters:
        if (grad := grads[id(parameter)]) is not None and 0 not in grad.shape:
            set_gradient(parameter, _scaled(grad, factor))
    return norm
