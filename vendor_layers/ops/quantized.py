"""Products with a weight that is held as bfloat16, int8 or NF4 codes."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Replicate, Shard

import vendor_layers.ops.quantized_samples as samples
from vendor_layers.core.quant_formats import BLOCK, INT8_MOST, NF4_LEVELS
from vendor_layers.errors import UsageError
from vendor_layers.ops.arguments import require_floats, zeros_from
from vendor_layers.ops.declaration import Operation, Reference
from vendor_layers.ops.sharding import Strategy
from vendor_layers.paddle_internals.amp import without_autocast
from vendor_layers.paddle_internals.operators import sent_to_device
from vendor_layers.tensors import substitutes
from vendor_layers.tensors.dtypes import cast, dtype_name, widened
from vendor_layers.tensors.views import as_matrix


def _width(codes: Tensor, scales: Tensor | None, width: int | None, starts: Tensor | None) -> int:
    """That of the decoded rows, once all is known to fit."""
    kind = dtype_name(codes.dtype)
    if kind not in ("bfloat16", "int8", "uint8") or codes.ndim != 2:
        raise UsageError(
            f"Codes are a matrix of bfloat16, int8 or, for NF4, uint8; not {kind} "
            f"{list(codes.shape)}. Do not cast a model after quantize."
        )
    rows, held = codes.shape
    per_byte = 2 if kind == "uint8" else 1
    width = held * per_byte if width is None else width
    fits = -(-width // per_byte) == held and (scales is None) == (kind == "bfloat16")
    if fits and scales is not None:
        fits = scales.ndim == 2 and scales.shape[0] == rows and scales.element_size() > 2
        fits = fits and scales.is_floating_point()
        fits = fits and (
            scales.shape[1] == 1 if kind == "int8" else scales.shape[1] * BLOCK >= width
        )
    if starts is not None:
        fits &= kind == "uint8" and starts.dtype == paddle.int32 and list(starts.shape) == [rows]
    if not fits:
        found = [
            t is not None and f"{dtype_name(t.dtype)} {list(t.shape)}" for t in (scales, starts)
        ]
        raise UsageError(
            f"{kind} codes of shape {[rows, held]} and width {width} do not go with scales "
            f"{found[0] or None} and starts {found[1] or None}. int8 needs a float32 scale for "
            f"each row, and NF4 one for each {BLOCK} values. Do not cast a model after quantize."
        )
    return width


def _decoded(codes: Tensor, scales: Tensor, width: int, starts: Tensor | None) -> Tensor:
    with without_autocast():
        wide = codes.astype(scales.dtype)
        if codes.dtype == paddle.int8:
            return wide / paddle.full([], INT8_MOST, scales.dtype) * scales
        high = (wide * 0.0625).floor()
        places = paddle.stack([high, wide - 16 * high], -1).astype("int32").flatten()
        levels = paddle.gather(sent_to_device(NF4_LEVELS, scales.dtype, scales.place), places)
        levels = levels.reshape([codes.shape[0], -1])[:, :width]
        # In floats, which are exact for any real width, since not every device divides integers.
        blocks = paddle.arange(width, dtype="float32").unsqueeze(0)
        blocks = blocks if starts is None else blocks + starts.astype("float32").unsqueeze(1)
        blocks = (blocks * (1 / BLOCK)).floor().astype("int32")
        if starts is None:
            return levels * paddle.index_select(scales, blocks[0], 1)
        return levels * substitutes.take_columns(scales, blocks)


def _decoded_reference(codes: np.ndarray, scales: Any, width: Any, starts: Any) -> np.ndarray:
    if scales is None:
        return codes
    if codes.dtype == np.int8:
        return codes / 127 * scales
    nibbles = np.stack(np.divmod(codes, 16), -1).reshape(len(codes), 2 * codes.shape[1])[:, :width]
    places = np.arange(nibbles.shape[1]) + (0 if starts is None else starts[:, None])
    return NF4_LEVELS[nibbles] * scales[np.arange(len(codes))[:, None], places // 64]


def _dequantize_strategies(
    ranks: int, codes: Tensor, scales: Tensor, starts: Tensor | None = None, **_: Any
) -> list[Strategy]:
    return [Strategy([Shard(0)] * (2 + (starts is not None)), [Shard(0)])]


def _dequantize_reference(
    codes: np.ndarray, scales: np.ndarray, width: Any, starts: Any
) -> Reference:
    return _decoded_reference(codes, scales, width, starts), lambda *_: [np.zeros_like(scales)]


DEQUANTIZE = Operation(
    "dequantize",
    _decoded,
    _dequantize_strategies,
    samples.DEQUANTIZE,
    samples.of_dequantize,
    _dequantize_reference,
    statistics=(0,),
    family=samples.DEQUANTIZE_FAMILY,
)


@DEQUANTIZE.entry
def dequantize(
    codes: Tensor, scales: Tensor, *, width: int | None = None, starts: Tensor | None = None
) -> Tensor:
    """The rows that int8 or NF4 `codes` stand for, in the dtype of `scales`, with no gradient.

    Args:
        codes: int8 `[rows, width]`, each `1/127` of its row's scale. Or uint8 `[rows, width / 2]`:
            two NF4 levels, the first in the high half, each times the scale of its block of 64.
        scales: `[rows, 1]`, or `[rows, blocks]`.
        width: For NF4, if it is odd.
        starts: For NF4, int32 `[rows]`: how many values into its scales each row starts.
    """
    width = _width(codes, scales, width, starts)
    if scales is None:
        raise UsageError("dequantize takes int8 or NF4 codes. Cast a bfloat16 tensor instead.")
    if 0 in codes.shape:
        return paddle.zeros([codes.shape[0], width], scales.dtype)
    return DEQUANTIZE(codes, scales.detach(), width, starts)


def _product(
    x: Tensor, codes: Tensor, scales: Tensor | None, transpose: bool, width: int, starts: Any
) -> Tensor:
    weight = codes if scales is None else DEQUANTIZE(codes, scales, width, starts)
    wide = widened(x) if x.place.is_cpu_place() else x
    return cast(paddle.matmul(wide, cast(weight, wide.dtype), transpose_y=transpose), x.dtype)


def _product_strategies(ranks: int, x: Tensor, **others: Any) -> list[Strategy]:
    whole = [Replicate() for value in others.values() if isinstance(value, Tensor)]
    return [Strategy([Shard(axis), *whole], [Shard(axis)]) for axis in range(x.ndim - 1)]


def _product_reference(
    x: np.ndarray, codes: np.ndarray, scales: Any, transpose: bool, width: Any, starts: Any
) -> Reference:
    weight = _decoded_reference(codes, scales, width, starts)
    weight = weight.T if transpose else weight
    constant = np.zeros_like(codes if scales is None else scales)
    return x @ weight, lambda grad: [grad @ weight.T, constant]


QUANTIZED_MATMUL = Operation(
    "quantized_matmul",
    _product,
    _product_strategies,
    samples.PRODUCT,
    samples.of_product,
    _product_reference,
    family=samples.PRODUCT_FAMILY,
    non_finite=("nf4_one_row",),
)


@QUANTIZED_MATMUL.entry
def quantized_matmul(
    x: Tensor,
    codes: Tensor,
    scales: Tensor | None = None,
    *,
    transpose: bool = True,
    width: int | None = None,
    starts: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T`, or without `transpose` `x @ weight`, in the dtype of `x`.

    The weight is bfloat16 `codes`, or what `dequantize` gives. Only `x` gets a gradient.
    """
    require_floats("quantized_matmul", x=x)
    width = _width(codes, scales, width, starts)
    inner, outer = (width, codes.shape[0]) if transpose else (codes.shape[0], width)
    if not x.ndim or x.shape[-1] != inner:
        raise UsageError(f"The weight takes {inner} features, but x has shape {list(x.shape)}.")
    if 0 in x.shape or 0 in codes.shape:
        return zeros_from([*x.shape[:-1], outer], x)
    constants = (t if t is None or t.stop_gradient else t.detach() for t in (codes, scales))
    out = QUANTIZED_MATMUL(as_matrix(x), *constants, bool(transpose), width, starts)
    return out if x.ndim == 2 else out.reshape([*x.shape[:-1], outer])
