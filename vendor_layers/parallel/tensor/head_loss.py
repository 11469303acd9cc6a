"""The output head and its loss as one operation, a chunk of tokens at a time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from vendor_layers.core.layout import even_sizes, whole_number
from vendor_layers.errors import UsageError
from vendor_layers.mesh import collectives
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.arguments import require_floats, zeros_from
from vendor_layers.paddle_internals.amp import autocast_dtype, without_autocast
from vendor_layers.paddle_internals.autograd import has_saving_hooks, is_discarding_graph
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor import regions
from vendor_layers.parallel.tensor.functional import vocabulary_split
from vendor_layers.parallel.tensor.loss import cross_entropy
from vendor_layers.parallel.tensor.matmuls import Matmuls, require_dtype
from vendor_layers.parallel.tensor.quantized_weight import QuantizedMatmuls, encoding_of
from vendor_layers.tensors.disposal import mark_disposable
from vendor_layers.tensors.dtypes import cast, require_local, widened
from vendor_layers.tensors.function import Function, Saved
from vendor_layers.tensors.placement import FEATURES, WHOLE
from vendor_layers.tensors.views import as_matrix

_CHUNK_LOGITS = 1 << 24
_LEAST_CHUNK = 128  # with fewer tokens, the products are bound by reading the weight
_HELD = "vendor_gradient_is_held"
_REDUCTIONS = ("mean", "sum", "none")


class _HeadLoss(Function):
    """Takes `x`, the weight, the bias, the targets, and each token's share of a scalar loss.

    A scalar's gradients are those of forward times one number, so forward makes them while it has
    each chunk's logits. Backward makes the logits again:

    - without shares;
    - where float16 would underflow before a loss scaler has had its say;
    - if another call holds a gradient of the weight, or each multi-token head would hold one more;
    - in a recomputed function, whose forward must not keep anything large.

    Attributes:
        marks: Those of the weight before any cast. They say whether a call holds its gradient.
    """

    label = "mpu.linear_cross_entropy"
    remedy = "Use parallel_matmul and vocab_parallel_cross_entropy for create_graph=True."
    marks: dict[str, Any]

    def __init__(
        self, peers: ParallelGroup, matmuls: Matmuls, transposed: bool, chunk: int, *options: Any
    ) -> None:
        self.peers, self.matmuls, self.transposed = peers, matmuls, transposed
        self.chunk, self.options = chunk, options
        if peers.degree > 1:
            self.boundary = collectives.between(peers.comm, FEATURES, WHOLE)

    def forward(self, *inputs: Any) -> tuple[Tensor, Saved]:
        *operands, shares = inputs
        self.is_early = shares is not None and operands[0].dtype != paddle.float16
        self.is_early &= self.matmuls.dispatcher.training_refusal is None  # it can still evaluate
        self.is_early &= not (self.needs[1] and self.marks.get(_HELD))
        self.is_early &= not (is_discarding_graph() or has_saving_hooks())
        is_early = self.is_early and any(self.needs)
        if is_early and self.needs[1]:
            self.marks[_HELD] = True
        losses, grads = self._sweep(operands, shares if is_early else None)
        self.dtypes = [None if x is None else x.dtype for x in operands[:3]]
        out = losses if shares is None else (losses * shares).sum()
        return out, grads if is_early else inputs

    def backward(self, saved: Any, *grads: Tensor) -> Sequence[Tensor | None]:
        (grad,) = grads
        self.marks.pop(_HELD, None)  # by any call, since the holder's backward may never come
        if not self.is_early:
            *operands, shares = saved
            found = self._sweep(operands, grad if shares is None else grad * shares)[1]
        elif grad.place.is_cpu_place() and grad.dtype == paddle.float32:
            found, factor = saved, grad.item()
            if factor != 1:  # in place: fresh memory of the weight's size costs ten times as much
                found = tuple(None if x is None else x.detach().scale_(factor) for x in saved)
        else:
            found = tuple(None if x is None else x * cast(grad, x.dtype) for x in saved)
        return *map(cast, found, self.dtypes), None, None

    def _sweep(self, operands: Sequence[Any], dlosses: Tensor | None) -> tuple[Tensor, Saved]:
        """The losses, and with their gradient `dlosses`, those of the first three in float32."""
        x, weight, bias, target = operands
        matmuls, losses, dxs = self.matmuls, [], []
        dweight = dbias = None
        sizes = even_sizes(len(x), -(-len(x) // self.chunk))
        with without_autocast():
            for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
                rows = x[start:stop].detach()
                logits = matmuls.matmul(rows, weight, False, self.transposed, bias).detach()
                logits.stop_gradient = not any(self.needs)  # by which the checks know training
                mark_disposable(logits)
                with paddle.enable_grad():
                    loss = cross_entropy(self.peers, logits, target[start:stop], *self.options)
                losses.append(loss.detach())
                if dlosses is not None:
                    loss.backward(dlosses[start:stop].detach())
                    dlogits = logits.grad if 0 not in logits.shape else logits.detach()
                    del logits, loss
                    if self.needs[0]:
                        dxs.append(matmuls.matmul(dlogits, weight, False, not self.transposed))
                    if self.needs[1]:
                        pair = (dlogits, rows) if self.transposed else (rows, dlogits)
                        dweight = self._accumulated(dweight, *pair)
                        del pair  # or the next chunk's logits would lie beside this gradient
                    if self.needs[2]:
                        part = widened(matmuls.column_sums(dlogits))
                        dbias = part if dbias is None else dbias + part
                    del dlogits
                matmuls.forget_operands(but=weight)
        matmuls.forget_operands()
        return paddle.concat(losses), (widened(paddle.concat(dxs)) if dxs else None, dweight, dbias)

    def _accumulated(self, total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
        matmuls = self.matmuls
        if total is None:
            return widened(matmuls.matmul(left, right, True))
        if 0 not in total.shape and total.dtype == paddle.float32:
            operands = map(matmuls.operand, (left, right))
            if (
                matmuls.dispatcher.attempt("accumulate_weight_gradient", *operands, total)
                is not None
            ):
                return total
        return total + widened(matmuls.matmul(left, right, True))


@untraced
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    transpose_y: bool | None = None,
    *,
    bias: Tensor | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    sequence_parallel: bool = False,
    chunk_size: int | None = None,
    group: Group | None = None,
) -> Tensor:
    """The loss of `parallel_matmul`'s logits, which never exist whole. It is replicated.

    Args:
        x: `[..., hidden]`. Replicated, or with `sequence_parallel` this rank's share of axis 0.
        weight, transpose_y, bias: As for `parallel_matmul`.
        target: `[...]`, replicated ids in the whole vocabulary, for all the tokens.
        reduction: "mean" over the targets that are not `ignore_index`, which is 0 if there are
            none; "sum"; or "none", which costs the head's forward once more in backward.
        chunk_size: The most tokens at a time. By default, as many as give 16 million logits,
            or on the CPU's kernels twice that.
    """
    peers = ParallelGroup(group)
    require_local("linear_cross_entropy", x, weight, bias, target)
    require_floats("linear_cross_entropy", x=x)
    if reduction not in _REDUCTIONS or not paddle.in_dynamic_mode():
        raise UsageError(
            f"linear_cross_entropy runs in dynamic mode, with one of the reductions {_REDUCTIONS}."
        )
    transposed, shard = vocabulary_split(peers, group, x, weight, bias, transpose_y)
    if sequence_parallel:
        length = target.shape[0] if target.ndim else None
        x = regions.gather_from_sequence_parallel_region(
            x, shard is not None, group, sequence_length=length
        )
    elif shard is not None:
        x = collectives.copy_to(x, peers.comm)
    encoding, marks = encoding_of(weight), vars(weight)
    shape = weight.shape if encoding is None else encoding.shard.shape
    leading = list(x.shape[:-1])
    if (
        not x.ndim
        or x.shape[-1] != shape[transposed]
        or target.shape not in (leading, [*leading, 1])
    ):
        raise UsageError(
            f"A head of {shape[transposed]} features needs x of shape [..., {shape[transposed]}] "
            f"and targets of shape [...], not {list(x.shape)} and {list(target.shape)}."
        )
    if 0 in leading:
        return zeros_from(leading if reduction == "none" else [], widened(x), weight, bias)
    width = shape[not transposed] if shard is None else max(shard.sizes)
    # The CPU's kernel writes a chunk's gradient over its logits, and each chunk repacks the weight.
    has_room = (
        peers.dispatcher.device == "cpu" and "cross_entropy_terms" in peers.dispatcher.kernels
    )
    most_logits = _CHUNK_LOGITS * (2 if has_room else 1)
    chunk = max(_LEAST_CHUNK, most_logits // width) if chunk_size is None else chunk_size
    matmuls = Matmuls(peers.dispatcher, None, 0 not in shape)
    if peers.dispatcher.device == "cpu":
        x = widened(x)
    elif x.dtype != paddle.float64:
        x = cast(x, autocast_dtype() or x.dtype)
        require_dtype(peers.dispatcher, x.dtype)
    if encoding is None:
        weight = cast(weight, x.dtype)
    else:
        matmuls = QuantizedMatmuls(matmuls, encoding)
    target, shares = target.reshape([-1]).detach(), None
    if reduction != "none":
        shares = (target != ignore_index).astype(
            "float64" if x.dtype == paddle.float64 else "float32"
        )
        shares = shares / shares.sum().clip(min=1) if reduction == "mean" else shares
    options = whole_number("chunk_size", chunk), label_smoothing, ignore_index
    function = _HeadLoss(
        ParallelGroup.alone() if shard is None else peers, matmuls, transposed, *options
    )
    function.marks = marks
    loss = function(as_matrix(x), weight, cast(bias, x.dtype), target, shares)
    return loss.reshape(leading) if shares is None else loss
