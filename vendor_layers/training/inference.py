"""Decides which gradients need a sum that nobody has asked for, and which have had one already.

The graph says which gradients are partial. Their values confirm it, since a loop may have made the
sum itself, and a collective may be invisible in the graph.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from vendor_layers.errors import UsageError
from vendor_layers.mesh.checksums import checksum, differ_beyond_rounding, differing
from vendor_layers.mesh.records import record_of
from vendor_layers.mesh.team import Team
from vendor_layers.paddle_internals.owners import Owners
from vendor_layers.tensors.placement import FEATURES, TOKENS, UNKNOWN, WHOLE
from vendor_layers.training.duties import Duties
from vendor_layers.training.gradients import gradient_of, squares
from vendor_layers.training.watch import watch_of

SUM, AVERAGE, LEAVE = "sum", "average", "leave"
_MARK = "mpu.mark_partial_gradient"


class Evidence(NamedTuple):
    """About one gradient and one group. Each is true if it is for any such group of the stage."""

    is_new: bool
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


def gather_evidence(parameters: Sequence[Tensor], team: Team, measures: bool) -> list[Evidence]:
    """It waits for an accelerator. Unless it `measures`, any difference counts as a large one."""
    grads = [gradient_of(parameter, skips_sparse=True) for parameter in parameters]
    seen, ranks = [watch_of(p).observation for p in parameters], tuple(team.ranks)
    firsts = [checksum(None) if o.first_checksum is None else o.first_checksum for o in seen]
    unequal = differing([*map(checksum, grads), *firsts], team)
    norms = [
        paddle.zeros([1], "float32")
        if g is None or 0 in g.shape
        else squares(g.abs() if g.is_complex() else g)
        for g in grads
    ]
    found = []
    for index, norm in enumerate(paddle.concat(norms).tolist() if norms else ()):
        grad, own = grads[index], seen[index]
        differs, uses = unequal[index], own.uses.get(ranks, set())
        if differs and measures:
            grad = paddle.zeros_like(parameters[index]) if grad is None else grad
            differs = differ_beyond_rounding(grad, team)
        found.append(
            Evidence(
                own.is_new,
                0 < norm < math.inf,
                unequal[index],
                differs,
                unequal[len(grads) + index],
                TOKENS in uses,
                FEATURES in uses,
                WHOLE in uses,
                None in uses,
                UNKNOWN in uses,
                ranks in own.inconsistent,
                ranks in own.crossed,
            )
        )
    return found


def on_the_stage(evidence: Sequence[Evidence], duties: Duties) -> list[Evidence]:
    """A data rank that had no batch must still do as the others do."""
    flags, width = duties.each_on_the_stage([f for e in evidence for f in e]), len(Evidence._fields)
    return [Evidence(*flags[start : start + width]) for start in range(0, len(flags), width)]


def is_left_to_the_loop(evidence: Sequence[Evidence], duties: Duties, is_sum: bool) -> bool | None:
    """Whether these gradients need nothing along a data or context axis: the loop or a wrapper
    has reduced them, or every context rank has run the model on the whole sequence. None if
    they do not show."""
    evidence = [e for e in evidence if e.is_new or e.differs]
    usable = [e for e in evidence if e.is_usable]
    is_known, is_unreduced, was_reduced, is_cut = duties.each_on_the_stage(
        [
            bool(usable),
            any(e.differs for e in evidence),
            any(e.differed_at_first and not e.differs for e in usable),
            any(e.crosses for e in evidence),
        ]
    )
    if not (is_known or is_unreduced):
        return None
    return not is_unreduced and (was_reduced or (is_sum and not is_cut))


class TensorAxisJudge:
    """For parameters that are whole on each rank of a tensor group.

    `hooked` is None under a `GradientReducer`, which pauses Paddle's sequence-parallel hooks.
    Otherwise it has the `id` of each parameter whose gradient those sum.
    """

    def __init__(self, name_of: Callable[[Tensor], str], hooked: Collection[int] | None) -> None:
        self._name_of, self._hooked = name_of, hooked

    @functools.cached_property
    def _owners(self) -> Owners:
        return Owners()

    def verdict(self, parameter: Tensor, e: Evidence, is_marked: bool, team: Team) -> str:
        on_split = e.on_tokens or e.on_features
        is_partial = on_split and not (e.on_whole or e.in_loss or e.on_unknown)
        is_whole = e.on_whole and not (on_split or e.on_unknown or e.is_inconsistent)
        is_mixed = on_split and (e.on_whole or e.in_loss)
        if e.differs:
            if is_mixed and not (is_marked and e.is_inconsistent):
                raise self._mixed(parameter, team)
            if not (is_marked or is_partial):
                raise self._unexplained(parameter, team)
        elif is_whole or not (is_marked or is_partial) or self._is_summed(parameter, e, is_marked):
            return AVERAGE if e.is_unequal and e.is_usable else LEAVE
        if not is_marked and e.on_features and not self._is_shared_by_features(parameter):
            raise self._ambiguous(parameter, team)
        return SUM

    def _is_summed(self, parameter: Tensor, e: Evidence, is_marked: bool) -> bool:
        """Equal gradients are either complete, or the parts that equal shares of the data gave."""
        if self._hooked is None and is_marked:  # a reducer has taken the sum over
            return False
        watch = watch_of(parameter)
        if self._hooked is not None and (id(parameter) in self._hooked or watch.unattended):
            return True
        is_doubtful = watch.observation.has_hooks or (e.is_inconsistent and not is_marked)
        return e.is_usable and (e.differed_at_first or is_doubtful)

    def _is_shared_by_features(self, parameter: Tensor) -> bool:
        """Beside split features, anything but a norm or a number may be an undeclared shard."""
        record = record_of(parameter)
        if record.is_known_whole or record.declared_by_user:
            return True
        owner = type(self._owners.layer_of(parameter))
        return parameter.size == 1 or any("norm" in c.__name__.lower() for c in owner.__mro__)

    def _mixed(self, parameter: Tensor, team: Team) -> UsageError:
        return UsageError(
            f"{self._name_of(parameter)} gets a gradient both from work that ranks {team.ranks} "
            "share out and from work that they all repeat, so no sum of it is right. Where it, or "
            "a whole tensor that is computed from it, meets split tokens, heads or features, pass "
            "that through mpu.copy_to_tensor_model_parallel_region first."
        )

    def _unexplained(self, parameter: Tensor, team: Team) -> UsageError:
        return UsageError(
            f"The gradient of {self._name_of(parameter)} differs between ranks {team.ranks}, which "
            "hold it whole, and the graph does not show why. If each rank uses it on its own "
            f"tokens, heads or features, call {_MARK} on it. Otherwise give these ranks the same "
            "batch and the same random numbers."
        )

    def _ambiguous(self, parameter: Tensor, team: Team) -> UsageError:
        return UsageError(
            f"Each of ranks {team.ranks} uses {self._name_of(parameter)} on its own heads or "
            f"features. If all of those share it, call {_MARK} on it. If it is this rank's shard, "
            "declare that with mpu.set_tensor_model_parallel_attributes."
        )
