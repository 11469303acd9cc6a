"""Decides which gradients need a sum that nobody has asked for, and which have had one already.

The graph says which gradients are partial. Their values confirm it, since a loop may have made the
sum itself, and a collective may be invisible in the graph.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.mesh.checksums import checksum, differ_beyond_rounding, differing
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import record_of
from vendor_layers.paddle_internals.owners import Owners
from vendor_layers.tensors.placement import FEATURES, TOKENS, UNKNOWN, WHOLE
from vendor_layers.training.gradient_hooks import hooks_of
from vendor_layers.training.gradients import gradient_of, gradient_or_zeros, squares_of
from vendor_layers.training.reduction_plan import ReductionPlanner

SUM, AVERAGE, LEAVE = "sum", "average", "leave"
# Along a data or context axis, gradients differ; or the loop or a wrapper has reduced them; or they
# happen to be equal; or every context rank has run the model on the whole sequence.
UNREDUCED, REDUCED, EQUAL, REPEATED = "unreduced", "reduced", "equal", "repeated"
_BY_CHANNEL = re.compile("group|batch|instance", re.IGNORECASE)  # norms with a weight for each
_UNEVEN = 1.02  # more than the rounding of a 16-bit gradient
_MARK = "mpu.mark_partial_gradient"


class Evidence(NamedTuple):
    """About one gradient and one group. Each is true if it is for any such group of the stage."""

    is_new: bool  # since the gradient was last completed
    is_usable: bool  # finite, and not all zero
    is_unequal: bool
    differs: bool  # by more than rounding
    differed_at_first: bool
    on_tokens: bool
    on_features: bool
    on_whole: bool
    in_loss: bool
    on_unknown: bool
    is_inconsistent: bool
    crosses: bool
    reduces: bool
    has_hooks: bool


def gather_evidence(
    parameters: Sequence[Tensor], peers: ParallelGroup, measures: bool
) -> list[Evidence]:
    """It waits for an accelerator. Unless it `measures`, any difference counts as a large one."""
    grads = [gradient_of(parameter, skips_sparse=True) for parameter in parameters]
    seen, ranks = [hooks_of(p).observation for p in parameters], tuple(peers.ranks)
    firsts = [checksum(None) if o.first_checksum is None else o.first_checksum for o in seen]
    unequal = differing([*map(checksum, grads), *firsts], peers)
    norms = list(map(squares_of, parameters))
    found = []
    for index, norm in enumerate(paddle.concat(norms).tolist() if norms else ()):
        grad, own = grads[index], seen[index]
        differs, uses = unequal[index], own.facts.uses.get(ranks, frozenset())
        if differs and measures:
            grad = gradient_or_zeros(parameters[index]) if grad is None else grad
            differs = differ_beyond_rounding(grad, peers)
        found.append(
            Evidence(
                not own.is_spent or own.first_checksum is not None,
                0 < norm < math.inf,
                unequal[index],
                differs,
                unequal[len(grads) + index],
                TOKENS in uses,
                FEATURES in uses,
                WHOLE in uses,
                None in uses,
                UNKNOWN in uses,
                ranks in own.facts.inconsistent,
                ranks in own.facts.crossed,
                ranks in own.facts.reduced,
                own.has_hooks,
            )
        )
    return found


def on_the_stage(evidence: Sequence[Evidence], planner: ReductionPlanner) -> list[Evidence]:
    """A data rank that had no batch must still do as the others do."""
    flags = planner.each_on_the_stage([f for e in evidence for f in e])
    width = len(Evidence._fields)
    return [Evidence(*flags[start : start + width]) for start in range(0, len(flags), width)]


def state_along_replicas(
    evidence: Sequence[Evidence], planner: ReductionPlanner, is_sum: bool
) -> str | None:
    """Of some gradients along a data or context axis. None if they do not show."""
    evidence = [e for e in evidence if e.is_new or e.differs]
    usable = [e for e in evidence if e.is_usable]
    is_known, is_unreduced, was_reduced, is_cut = planner.each_on_the_stage(
        [
            bool(usable),
            any(e.differs for e in evidence),
            any((e.differed_at_first or e.has_hooks) and not e.differs for e in usable),
            any(e.crosses for e in evidence),
        ]
    )
    if not (is_known or is_unreduced):
        return None
    if is_unreduced or was_reduced:
        return UNREDUCED if is_unreduced else REDUCED
    return REPEATED if is_sum and not is_cut else EQUAL


def refuse_repeated_terms(
    parameters: Sequence[Tensor],
    peers: ParallelGroup,
    planner: ReductionPlanner,
    name_of: Callable[[Tensor], str],
) -> None:
    """A term that all context ranks add to their common loss would count once for each."""
    ranks = tuple(peers.ranks)
    facts = [hooks_of(parameter).observation.facts for parameter in parameters]
    flags = [ranks in own.reduced and None in own.uses.get(ranks, ()) for own in facts]
    if True in (flags := planner.each_on_the_stage(flags)):
        raise UsageError(
            f"{name_of(parameters[flags.index(True)])} has a term in the loss, such as a penalty, "
            "that is not shared among the context ranks as the rest is. Its gradient would count "
            f"{peers.degree} times. Pass that term through mpu.context_parallel_loss too."
        )


def refuse_uneven_edits(
    parameters: Sequence[Tensor],
    peers: ParallelGroup,
    planner: ReductionPlanner,
    name_of: Callable[[Tensor], str],
) -> None:
    """The loop may scale these unreduced gradients, but alike on all ranks: a clip would not."""
    growths = [paddle.ones([1], "float32")]
    for parameter in parameters:
        before, now = hooks_of(parameter).observation.last_squares, squares_of(parameter)
        growths.append(paddle.zeros_like(now) if before is None else now / before)
    by_rank = peers.comm.all_gather(paddle.concat(growths)).numpy().reshape(peers.degree, -1)[:, 1:]
    known = np.ma.masked_equal(np.nan_to_num(by_rank, posinf=0), 0)  # not absent, nor cleared
    flags = (known.max(0) > known.min(0) * _UNEVEN).filled(False).tolist()
    if True in (flags := planner.each_on_the_stage(flags)):
        raise UsageError(
            f"The loop has changed the gradient of {name_of(parameters[flags.index(True)])} while "
            "each rank had only a part of it. Clip with one of Paddle's clips. For code of your "
            "own, build an mpu.GradientReducer, and call its finish() after backward."
        )


class TensorAxisJudge:
    """For parameters that are whole on each rank of a tensor group.

    `hooked` is None under a `GradientReducer`, which pauses Paddle's sequence-parallel hooks.
    Otherwise it has the `id` of each parameter whose gradient those sum. `summed_by_loop`
    remembers those that the loop has been seen to sum.
    """

    def __init__(
        self,
        name_of: Callable[[Tensor], str],
        hooked: Collection[int] | None,
        summed_by_loop: set[int],
    ) -> None:
        self._name_of, self._hooked, self._summed_by_loop = name_of, hooked, summed_by_loop

    @functools.cached_property
    def _owners(self) -> Owners:
        return Owners()

    def verdict(self, parameter: Tensor, e: Evidence, is_marked: bool, peers: ParallelGroup) -> str:
        on_split = e.on_tokens or e.on_features
        is_partial = on_split and not (e.on_whole or e.in_loss or e.on_unknown)
        is_whole = e.on_whole and not (on_split or e.on_unknown or e.is_inconsistent)
        is_mixed = on_split and (e.on_whole or e.in_loss)
        if e.differs:
            if is_mixed and not (is_marked and e.is_inconsistent):
                raise self._mixed(parameter, peers)
            if not (is_marked or is_partial):
                raise self._unexplained(parameter, peers)
        elif is_whole or not (is_marked or is_partial) or self._is_summed(parameter, e, is_marked):
            return AVERAGE if e.is_unequal and e.is_usable else LEAVE
        if not is_marked and e.on_features and not self._is_shared_by_features(parameter):
            raise self._ambiguous(parameter, peers)
        return SUM

    def _is_summed(self, parameter: Tensor, e: Evidence, is_marked: bool) -> bool:
        """Equal gradients are either complete, or the parts that equal shares of the data gave."""
        if self._hooked is None and is_marked:  # a reducer has taken the sum over
            return False
        hooks = hooks_of(parameter)
        if self._hooked is not None and (id(parameter) in self._hooked or hooks.unattended):
            return True
        if e.is_usable and e.differed_at_first:
            self._summed_by_loop.add(id(parameter))
        is_doubtful = e.has_hooks or (e.is_inconsistent and not is_marked)
        return id(parameter) in self._summed_by_loop or (e.is_usable and is_doubtful)

    def _is_shared_by_features(self, parameter: Tensor) -> bool:
        """Beside split features, all but a head's norm or a scalar may be an undeclared shard."""
        record = record_of(parameter)
        if record.is_known_whole or record.declared_by_user:
            return True
        names = " ".join(kind.__name__ for kind in type(self._owners.layer_of(parameter)).__mro__)
        is_norm = "norm" in names.lower() and not _BY_CHANNEL.search(names)
        return parameter.ndim == 0 or (parameter.ndim == 1 and is_norm)

    def _mixed(self, parameter: Tensor, peers: ParallelGroup) -> UsageError:
        return UsageError(
            f"{self._name_of(parameter)} gets a gradient both from work that ranks {peers.ranks} "
            "share out and from work that they all repeat, so no sum of it is right. Where it, or "
            "a whole tensor that is computed from it, meets split tokens, heads or features, pass "
            "that through mpu.copy_to_tensor_model_parallel_region first."
        )

    def _unexplained(self, parameter: Tensor, peers: ParallelGroup) -> UsageError:
        return UsageError(
            f"The gradient of {self._name_of(parameter)} differs between ranks {peers.ranks}, "
            "which hold it whole, and the graph does not show why. If each rank uses it on its own "
            f"tokens, heads or features, call {_MARK} on it. Otherwise give these ranks the same "
            "batch and the same random numbers."
        )

    def _ambiguous(self, parameter: Tensor, peers: ParallelGroup) -> UsageError:
        return UsageError(
            f"Each of ranks {peers.ranks} uses {self._name_of(parameter)} on its own heads or "
            f"features. If all of those share it, call {_MARK} on it. If it is this rank's shard, "
            "declare that with mpu.set_tensor_model_parallel_attributes."
        )
