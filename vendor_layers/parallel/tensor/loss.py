"""Cross entropy over logits that are split along the vocabulary. It never gathers them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import paddle
from paddle import Tensor

from vendor_layers.comm.base import dtype_name
from vendor_layers.errors import UsageError
from vendor_layers.mesh import collectives
from vendor_layers.mesh.team import Team
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor.linear import as_matrix

if TYPE_CHECKING:
    from paddle.distributed.communication.group import Group


def check_ids(ids: Tensor, count: int, what: str, ignored: int | None = None) -> None:
    """Refuse ids outside the vocabulary, which Paddle's kernels would read past the table for."""
    if ids.dtype not in (paddle.int32, paddle.int64):
        raise UsageError(f"Each {what} must be int32 or int64, not {dtype_name(ids.dtype)}.")
    values = ids.numpy()
    wrong = values[((values < 0) | (values >= count)) & (values != ignored)]
    if wrong.size:
        unless = "" if ignored is None else f", or ignore_index ({ignored})"
        raise UsageError(
            f"The {what} {wrong[0]} is out of range: it must be from 0 to {count - 1}{unless}. "
            "Check that the tokenizer matches the model's vocabulary."
        )


def _logsumexp(x: Tensor, axis: int) -> Tensor:
    """Safe where a whole row is -inf, as a rank's share of a masked vocabulary can be."""
    peak = x.detach().max(axis=axis, keepdim=True)
    masked = peak == -math.inf
    shifted = x - paddle.where(masked, paddle.zeros_like(peak), peak)
    total = shifted.exp().sum(axis=axis, keepdim=True) + masked.astype(x.dtype)
    return (total.log() + peak).squeeze(axis)


def _terms(team: Team, logits: Tensor, target: Tensor) -> Tensor:
    if logits.shape[1] == 0:
        nothing = logits.sum(axis=1)  # stays in the graph, so that backward runs on this rank too
        return paddle.stack([nothing - math.inf, nothing, nothing], axis=1)
    terms = team.selection.attempt("cross_entropy_terms", logits, target)
    if terms is not None:
        return terms
    picked = paddle.take_along_axis(logits, target.clip(min=0).unsqueeze(1), 1).squeeze(1)
    picked = paddle.where(target >= 0, picked, paddle.zeros_like(picked))
    return paddle.stack([_logsumexp(logits, 1), picked, logits.sum(axis=1)], axis=1)


def _refuse_whole_logits(team: Team, logits: Tensor, terms: Tensor) -> None:
    """Whole logits passed as a shard would give a loss too high by ln(degree)."""
    sums = terms.detach()[:, :, 0].numpy()
    if not (sums == sums[0]).all():
        return
    logits = logits.detach()
    highest, lowest = team.comm.all_reduce(logits, "max"), team.comm.all_reduce(logits, "min")
    uniform = bool((highest.max(axis=1) == lowest.min(axis=1)).all())
    if bool((highest == lowest).all()) and not uniform:
        raise UsageError(
            "Every rank passed the same logits, so they are whole, not shards of the vocabulary. "
            "Produce them with gather_output=False or tensor_parallel_output=True, or use "
            "paddle.nn.functional.cross_entropy."
        )


def cross_entropy(
    team: Team, logits: Tensor, target: Tensor, smoothing: float, ignore_index: int
) -> Tensor:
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
    widths = team.comm.gather_integers(width) if team.degree > 1 else (width,)
    check_ids(target, sum(widths), "target", ignore_index)
    target = target.reshape([-1]).astype("int64")
    counted = target != ignore_index
    local = target - sum(widths[: team.rank])
    local = paddle.where((local >= 0) & (local < width), local, paddle.full_like(local, -1))
    matrix = as_matrix(logits) if width else logits.flatten(0, -2)
    terms = _terms(team, matrix, local).unsqueeze(0)
    if team.degree > 1:
        terms = collectives.gather_rows(terms, team.comm, (1,) * team.degree)
        if len(set(widths)) == 1 and int(target.max()) < width:
            _refuse_whole_logits(team, matrix, terms)
    expected = terms[:, :, 1].sum(axis=0)
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing / sum(widths) * terms[:, :, 2].sum(axis=0)
    loss = _logsumexp(terms[:, :, 0], 0) - expected
    return paddle.where(counted, loss, paddle.zeros_like(loss)).reshape(leading)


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
    return cross_entropy(Team(group), logits, target, label_smoothing, ignore_index)
