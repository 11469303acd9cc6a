"""Cross entropy over logits that are split along the vocabulary. It never gathers them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from vendor_layers.backend import Refusal
from vendor_layers.errors import BackendError, UsageError
from vendor_layers.mesh import collectives
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.propagation import declared
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.operators import sent_to_device
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor.ids import check_ids
from vendor_layers.resolver.dispatcher import Dispatcher
from vendor_layers.tensors import substitutes
from vendor_layers.tensors.deferred import pending_checks
from vendor_layers.tensors.dtypes import cast, require_local
from vendor_layers.tensors.placement import FEATURES, WHOLE
from vendor_layers.tensors.views import as_matrix

_SAMPLED_LOGITS = 8
_IGNORED = -100
_NOT_PLAIN = Refusal("the backend's kernel takes no label smoothing, and no rank without logits")


def _zero_if_masked(peak: Tensor) -> Tensor:
    return paddle.where(peak == -math.inf, paddle.zeros_like(peak), peak)


def _logsumexp(x: Tensor, axis: int) -> Tensor:
    """Safe where a whole row is -inf, as a rank's share of a masked vocabulary can be."""
    peak = x.detach().max(axis=axis, keepdim=True)
    total = (x - _zero_if_masked(peak)).exp().sum(axis=axis, keepdim=True)
    total = total + (peak == -math.inf).astype(x.dtype)
    return (substitutes.log(total) + peak).squeeze(axis)


def backends_terms(dispatcher: Dispatcher, logits: Tensor, target: Tensor) -> Tensor | None:
    """The result of the backend's `cross_entropy_terms`, or None if it leaves the call to us."""
    terms = dispatcher.attempt("cross_entropy_terms", logits, target)
    if terms is not None and list(terms.shape) != [logits.shape[0], 4]:
        raise BackendError(
            f"cross_entropy_terms of backend {dispatcher.backend.name} returned shape "
            f"{list(terms.shape)}, not [{len(logits)}, 4]. It must take each row's peak out of the "
            "row, and return that peak as a fourth column, after the log-sum-exp, the target's "
            "logit and the sum. Upgrade the backend, or set VENDOR_LAYERS_BACKEND=native."
        )
    return terms


def _terms(peers: ParallelGroup, logits: Tensor, target: Tensor, counted: Tensor) -> Tensor:
    """`[rows, 4]`: the terms of each row less its peak, and that peak.

    Added together in float32, a large peak would swallow the rest.
    """
    if logits.shape[1] == 0:
        nothing = logits.sum(1, keepdim=True)  # in the graph, so that backward runs here too
        return paddle.concat([nothing - math.inf, nothing, nothing, nothing - math.inf], axis=1)
    if (terms := backends_terms(peers.dispatcher, logits, target)) is not None:
        return terms
    # Or a NaN in an ignored row would reach the gradient, as zero times NaN.
    logits = substitutes.zero_unless(counted, logits)
    peak = logits.detach().max(axis=1, keepdim=True)
    logits = logits - _zero_if_masked(peak)
    is_here = (target >= 0).unsqueeze(1)
    picked = substitutes.take_columns(logits, substitutes.zero_unless(is_here, target.unsqueeze(1)))
    total, sums = _logsumexp(logits, 1).unsqueeze(1), logits.sum(axis=1, keepdim=True)
    terms = total, substitutes.zero_unless(is_here, picked), sums, peak
    return paddle.concat([cast(term, total.dtype) for term in terms], axis=1)


def _combined(terms: Tensor, target: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    """The three terms of whole rows less their peak, from `[ranks, rows, 4 or more]`."""
    totals, picked, sums, peaks = (terms[:, :, n] for n in range(4))
    peaks = peaks.detach()
    shifts = _zero_if_masked(peaks) - peaks.max(axis=0, keepdim=True)
    bounds = sent_to_device([[n] for n in (0, *itertools.accumulate(widths))], "int64")
    holds_target = (bounds[:-1] <= target) & (target < bounds[1:])
    picked = paddle.where(holds_target, picked + shifts, paddle.zeros_like(picked))
    sums = sums + shifts * (bounds[1:] - bounds[:-1]).astype(shifts.dtype)
    return _logsumexp(totals + shifts, 0), picked.sum(axis=0), sums.sum(axis=0)


def _refuse_whole_logits(peers: ParallelGroup, logits: Tensor, terms: Tensor) -> None:
    """Whole logits passed as a shard would give a loss too high by ln(degree)."""
    sums = terms.detach().numpy()[:, :, ::3]
    if not (sums == sums[0]).all():
        return
    logits = logits.detach()
    highest, lowest = peers.comm.all_reduce(logits, "max"), peers.comm.all_reduce(logits, "min")
    uniform = bool((highest.max(axis=1) == lowest.min(axis=1)).all())
    if bool((highest == lowest).all()) and not uniform:
        raise _whole_logits()


def _suspect_whole_logits(terms: Tensor, target: Tensor, width: int) -> None:
    """The same without a wait, from each row's sum, its peak and a sample of its logits."""
    terms = terms.detach()[:, :, 2:]
    is_alike = (terms == terms[:1].expand(terms.shape)).all()
    is_varied = (terms[0, :, 0] != 0).any()  # the sum of a row less its peak
    is_whole = is_alike & is_varied & (target.max() < width)
    pending_checks.add("whole logits", is_whole, lambda _: _whole_logits())


def _whole_logits() -> UsageError:
    return UsageError(
        "Every rank passed the same logits, so they are whole, not shards of the vocabulary. "
        "Produce them with gather_output=False or tensor_parallel_output=True, or use "
        "paddle.nn.functional.cross_entropy."
    )


def _check_sample(peers: ParallelGroup, logits: Tensor, target: Tensor, may_wait: bool) -> None:
    """For whole logits, where there are no terms: the ranks compare a few, and their spread."""
    sample = logits.detach()[:, :_SAMPLED_LOGITS]
    spread = sample.max(axis=1, keepdim=True) - sample.min(axis=1, keepdim=True)
    terms = peers.comm.all_gather(paddle.concat([spread] * 3 + [sample], axis=1).unsqueeze(0))
    if not may_wait:
        _suspect_whole_logits(terms, target, logits.shape[1])
    elif int(target.max()) < logits.shape[1]:
        _refuse_whole_logits(peers, logits, terms)


def _backends_loss(
    peers: ParallelGroup, logits: Tensor, target: Tensor, ignore_index: int, widths: Sequence[int]
) -> Tensor | None:
    """The result of its `parallel_cross_entropy`, or None if it leaves the call to us.

    That takes equal shares, so unequal ones are padded with -inf and the targets move along.
    """
    logits = declared(logits, peers, FEATURES, FEATURES)  # the graph cannot show its collectives
    moved = target
    if len(set(widths)) > 1:
        # On every rank: a longer graph on one would change the order of backward's collectives.
        padded = max(widths) + 1
        padding = paddle.full([len(logits), padded - logits.shape[1]], -math.inf, logits.dtype)
        logits = paddle.concat([logits, padding], axis=1)
        for width, end in zip(widths[:-1], itertools.accumulate(widths), strict=False):
            moved = paddle.where(target >= end, moved + (padded - width), moved)
    moved = paddle.where(target == ignore_index, paddle.full_like(moved, _IGNORED), moved)
    loss = peers.dispatcher.attempt("parallel_cross_entropy", logits, moved, _IGNORED, peers.comm)
    return None if loss is None else declared(loss, peers, FEATURES, WHOLE)


def cross_entropy(
    peers: ParallelGroup, logits: Tensor, target: Tensor, smoothing: float, ignore_index: int
) -> Tensor:
    require_local("The parallel cross entropy", logits, target)
    leading = list(logits.shape[:-1])
    if logits.ndim == 0 or list(target.shape) not in (leading, [*leading, 1]):
        raise UsageError(
            f"Logits of shape {list(logits.shape)} need targets of shape {leading}, "
            f"not {list(target.shape)}."
        )
    if not 0 <= smoothing <= 1:
        raise UsageError(f"label_smoothing must be from 0 to 1, not {smoothing!r}.")
    if logits.element_size() < 4:
        logits = logits.astype("float32")
    if 0 in leading:
        return logits.sum(axis=-1)
    width = logits.shape[-1]
    widths = peers.tell(width, "a parallel cross entropy") if peers.degree > 1 else (width,)
    is_training = paddle.is_grad_enabled() and not logits.stop_gradient
    spoiler = check_ids(target, sum(widths), "target", ignore_index, is_training)
    target = target.reshape([-1]).astype("int64")
    if peers.degree > 1 and peers.dispatcher.implementations["parallel_cross_entropy"]:
        if smoothing or 0 in widths:
            peers.dispatcher.decline("parallel_cross_entropy", _NOT_PLAIN)
        else:
            matrix = as_matrix(logits)
            if len(set(widths)) == 1:
                _check_sample(peers, matrix, target, may_wait=spoiler is None)
            if (loss := _backends_loss(peers, matrix, target, ignore_index, widths)) is not None:
                return (loss if spoiler is None else loss + spoiler.reshape([-1])).reshape(leading)
    counted = (target != ignore_index).unsqueeze(1)
    local = substitutes.minus(target, sum(widths[: peers.rank]))
    local = paddle.where((local >= 0) & (local < width), local, paddle.full_like(local, -1))
    matrix = as_matrix(logits) if width else logits.flatten(0, -2)
    terms = _terms(peers, matrix, local, counted)
    terms = substitutes.zero_unless(counted, terms)
    if peers.degree == 1:
        total, expected, sums = (terms[:, n] for n in range(3))
    else:
        may_be_whole = len(set(widths)) == 1
        if may_be_whole and spoiler is not None:
            sample = cast(matrix.detach()[:, :_SAMPLED_LOGITS], terms.dtype)
            terms = paddle.concat([terms, sample], axis=1)
        terms = collectives.gather_rows(
            terms.unsqueeze(0), peers.comm, (1,) * peers.degree, FEATURES
        )
        if may_be_whole and spoiler is not None:
            _suspect_whole_logits(terms, target, width)
        elif may_be_whole and int(target.max()) < width:
            _refuse_whole_logits(peers, matrix, terms)
        total, expected, sums = _combined(terms, target, widths)
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing / sum(widths) * sums
    loss = total - expected
    if spoiler is not None:
        loss = loss + cast(spoiler.reshape([-1]), loss.dtype)
    return paddle.where(counted.squeeze(1), loss, paddle.zeros_like(loss)).reshape(leading)


@untraced
def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    *,
    group: Group | None = None,
) -> Tensor:
    """Each token's loss, replicated, and 0 where the target is `ignore_index`.

    Args:
        logits: `[..., this rank's share of the vocabulary]`. Shares may be uneven. 16-bit logits
            give a float32 loss.
        target: `[...]`, replicated ids in the whole vocabulary.
        label_smoothing: As in Paddle: the weight of the uniform distribution.
    """
    return cross_entropy(ParallelGroup(group), logits, target, label_smoothing, ignore_index)
