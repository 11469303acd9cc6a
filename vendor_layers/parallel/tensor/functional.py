"""Linear layers as functions of a weight: for our layers, tied heads and adapters."""

from __future__ import annotations

import functools
import math
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from vendor_layers.backend import Refusal
from vendor_layers.core.layout import Shard
from vendor_layers.core.precision import current_precision
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.mesh import collectives
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.mesh.records import (
    NOT_A_HEAD,
    USED_AS_HEAD,
    has_partial_gradient,
    says_how_it_is_split,
    shard_of,
)
from vendor_layers.paddle_internals.amp import autocast_dtype
from vendor_layers.paddle_internals.groups import Group
from vendor_layers.paddle_internals.tracing import untraced
from vendor_layers.parallel.tensor import linear, regions
from vendor_layers.parallel.tensor.binding import Binding, Product
from vendor_layers.parallel.tensor.matmuls import Matmuls, require_dtype
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.resolver.dispatcher import Dispatcher
from vendor_layers.tensors.dtypes import require_local
from vendor_layers.tensors.placement import FEATURES, TOKENS, WHOLE, Boundary

_NOT_PLAIN = Refusal(
    "the vendor's version takes only an even split over fleet's group, without sequence parallel",
    "Choose a vocabulary size that the degree divides.",
)
QUANTISED = Refusal("the vendor's version takes no quantised weight", "Leave it out of quantize.")


def bind_local(
    dispatcher: Dispatcher,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    transposed: bool = False,
    fuse_bias: bool = False,
) -> Product:
    """A product with no communication."""
    paddles = functools.partial(_paddle_linear, transposed=transposed)
    if not paddle.in_dynamic_mode():
        return paddles
    if not (x.is_dense() and weight.is_dense() and (bias is None or bias.is_dense())):
        require_local(
            "A linear layer", *[t for t in (x, weight, bias) if t is not None and not t.is_dist()]
        )
        return paddles
    if (
        dispatcher.implementations["matmul"] is None
        and not fuse_bias
        and current_precision() == "float32"
        and (dispatcher.device != "cpu" or weight.element_size() > 2)
        and 0 not in x.shape
        and encoding_of(weight) is None
    ):
        require_dtype(dispatcher, autocast_dtype() or x.dtype)
        return paddles
    matmuls = Matmuls(dispatcher, None, 0 not in x.shape and 0 not in weight.shape, fuse_bias)
    return linear.LocalLinear(matmuls, x, weight, transposed=transposed)


def _paddle_linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    if encoding_of(weight) is not None:
        raise UnsupportedError(
            "A quantised layer runs only in dynamic mode, on local tensors. Do not quantize it."
        )
    if not transposed:
        return functional.linear(x, weight, bias)
    out = paddle.matmul(x, weight, transpose_y=True)
    return out if bias is None else out + bias


def _matmuls(
    peers: ParallelGroup, x: Tensor, even: bool, fuse_bias: bool, lengths: tuple[int, ...] = ()
) -> Matmuls:
    shape = x.shape
    if not lengths:
        fusable = even and 0 not in shape
        return Matmuls(peers.dispatcher, peers.comm, fusable, fuse_bias)
    per_step = math.prod(shape[1:-1])
    fusable = even and per_step * min(lengths) == per_step * max(lengths) > 0
    return Matmuls(peers.dispatcher, peers.comm, fusable, fuse_bias, lengths, per_step)


def sequence_length_of(x: Tensor) -> int:
    if len(shape := x.shape) < 2:
        raise UsageError(
            f"A sequence-parallel layer takes [sequence, ..., features], not {list(x.shape)}."
        )
    return shape[0]


def bind_column(
    dispatcher: Dispatcher,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    peers: ParallelGroup,
    lengths: tuple[int, ...] = (),
    even: bool = True,
    fuse_bias: bool = False,
    regather: bool = False,
    **options: bool,
) -> Product:
    """A column-parallel product. With `lengths`, `x` is this rank's share of the sequence."""
    matmuls = _matmuls(peers, x, even, fuse_bias, lengths)
    if not lengths:
        plain = linear.ColumnLinear(matmuls, x, weight, lengths=(), **options)
        plain.boundary = Boundary(peers.group, (WHOLE, FEATURES), FEATURES)
        return plain
    product = linear.ColumnSequenceLinear(matmuls, x, weight, lengths=lengths, **options)
    product.boundary = Boundary(peers.group, (TOKENS, FEATURES), FEATURES)
    product.regather = regather or dispatcher.backend.regathers
    product.checks_order = 0 in lengths and (product.regather or not x.stop_gradient)
    return product


def bind_row(
    dispatcher: Dispatcher,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    peers: ParallelGroup,
    sequence_parallel: bool = False,
    even: bool = True,
    fuse_bias: bool = False,
    is_bias_marked: bool = False,
) -> Product:
    """A row-parallel product: whole on every rank, or this rank's share of the sequence."""
    if not sequence_parallel:
        plain = linear.RowLinear(_matmuls(peers, x, even, fuse_bias), x, weight)
        plain.boundary = Boundary(peers.group, (FEATURES, FEATURES, WHOLE), WHOLE)
        return plain
    lengths = peers.split(sequence_length_of(x))
    matmuls = _matmuls(peers, x, even, fuse_bias, lengths)
    product = linear.RowSequenceLinear(matmuls, x, weight, lengths=lengths)
    of_bias = TOKENS if is_bias_marked else WHOLE
    product.boundary = Boundary(peers.group, (FEATURES, FEATURES, of_bias), TOKENS)
    product.checks_order = 0 in lengths
    return product


def local_linear(dispatcher: Dispatcher, *operands: Any, **options: Any) -> Tensor:
    """`bind_local`'s product of the input, weight and bias, for a caller with no `Binding`."""
    return Binding().run(bind_local, dispatcher, *operands, **options)


def column_linear(peers: ParallelGroup, *operands: Any, **options: Any) -> Tensor:
    return Binding().run(bind_column, peers.dispatcher, *operands, peers=peers, **options)


def row_linear(
    peers: ParallelGroup,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    **options: Any,
) -> Tensor:
    if options.get("sequence_parallel") and bias is not None:
        options["is_bias_marked"] = has_partial_gradient(bias)
    return Binding().run(bind_row, peers.dispatcher, x, weight, bias, peers=peers, **options)


def is_even(shard: Shard) -> bool:
    return len(set(shard.sizes)) == 1


def note_use_as_head(weight: Tensor) -> None:
    """A head's product passes the weight's layer by, which LoRA must know."""
    if not paddle.in_dynamic_mode():
        return
    marks = vars(weight)
    if objection := marks.get(NOT_A_HEAD):
        raise UnsupportedError(objection)
    marks[USED_AS_HEAD] = True


def vocabulary_split(
    peers: ParallelGroup,
    group: Group | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transpose_y: bool | None,
) -> tuple[bool, Shard | None]:
    """Whether a head's weight is `[vocabulary, hidden]`, and its shard if it is split."""
    note_use_as_head(weight)
    if transpose_y is None:
        transpose_y = shard_of(weight, group).layout.axis == 0
    if peers.degree == 1:
        return transpose_y, None
    require_local("An output head", x, weight, bias)
    if not says_how_it_is_split(weight):
        raise UsageError(
            "The weight is a plain tensor, such as a cast or detached parameter, so it does "
            "not say whether it is split. Call mpu.copy_tensor_model_parallel_attributes("
            "weight, parameter) first, or mpu.set_tensor_model_parallel_attributes."
        )
    vocabulary_axis = 0 if transpose_y else 1
    shard = shard_of(weight, group, vocabulary_axis)
    if shard.is_split and shard.layout.axis != vocabulary_axis:
        raise UsageError(
            f"With transpose_y={transpose_y} the vocabulary is axis {vocabulary_axis} of the "
            f"weight, but it is split along axis {shard.layout.axis}. Flip transpose_y."
        )
    return transpose_y, shard if shard.is_split else None


@untraced
def parallel_matmul(
    x: Tensor,
    weight: Tensor,
    transpose_y: bool | None = None,
    tensor_parallel_output: bool = True,
    *,
    bias: Tensor | None = None,
    sequence_parallel: bool = False,
    sequence_length: int | None = None,
    group: Group | None = None,
) -> Tensor:
    """The logits of an output head, often one tied to a `VocabParallelEmbedding`.

    Args:
        x: Replicated, or with `sequence_parallel` this rank's share of axis 0.
        weight: Split along the vocabulary. One computed from a parameter needs its attributes.
        transpose_y: Whether `weight` is `[vocabulary, hidden]`. By default its split axis tells:
            true for an embedding's table, false for a column layer's or an undeclared weight.
        tensor_parallel_output: Return this rank's logits, for `vocab_parallel_cross_entropy`.
            False gathers them all.
    """
    peers = ParallelGroup(group)
    transpose_y, shard = vocabulary_split(peers, group, x, weight, bias, transpose_y)
    if shard is None and peers.degree > 1:
        if sequence_parallel:
            x = regions.gather_from_sequence_parallel_region(x, False, group)
        return local_linear(peers.dispatcher, x, weight, bias, transposed=transpose_y)
    if shard is not None and (sequence_parallel or group is not None or not is_even(shard)):
        peers.dispatcher.decline("parallel_matmul", _NOT_PLAIN)
    elif encoding_of(weight) is not None:
        peers.dispatcher.decline("parallel_matmul", QUANTISED)
    elif peers.dispatcher.implementations["parallel_matmul"] is not None:
        gather = not tensor_parallel_output
        out = peers.dispatcher.attempt("parallel_matmul", x, weight, bias, transpose_y, gather)
        if out is not None:
            return out
    if shard is None:
        return local_linear(peers.dispatcher, x, weight, bias, transposed=transpose_y)
    lengths: tuple[int, ...] = ()
    if sequence_parallel:
        lengths = peers.shares("sequence", sequence_length_of(x), sequence_length)
    out = column_linear(
        peers, x, weight, bias, lengths=lengths, even=is_even(shard), transposed=transpose_y
    )
    return out if tensor_parallel_output else collectives.gather_features(out, peers.comm, shard)
