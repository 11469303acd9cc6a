"""Stands in for the XPU's other fused kernels, after their source in Paddle's `phi/kernels`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vendor_layers.testing.emulator.kunlunxin.products import for_matmul
from vendor_layers.testing.emulator.python_kernels import Input, Output, all_reduce, kernel, require
from vendor_layers.testing.emulator.unwritten import note_unwritten


def _rows(x: Input) -> np.ndarray:
    return x.read().reshape(-1, x.shape[-1])


@kernel("TTfOO")
def fused_rms_norm_ext(x: Input, scale: Input, epsilon: float, y: Output, rstd: Output) -> None:
    require(x.dtype == scale.dtype, "an input and a scale of one dtype")
    require(scale.shape == x.shape[-1:], "a scale as long as the input's last axis")
    rows = _rows(x).astype("float64")
    inverse = ((rows * rows).mean(1) + epsilon) ** -0.5
    y.write((rows * inverse[:, None] * scale.read()).reshape(x.shape), x.dtype)
    rstd.write(inverse, "float32")


@kernel("TTTTfOO")
def fused_rms_norm_ext_grad(
    x: Input,
    scale: Input,
    rstd: Input,
    y_grad: Input,
    _epsilon: float,
    x_grad: Output,
    scale_grad: Output | None,
) -> None:
    require(x_grad is not None, "its input to want a gradient")
    inverse, grad = rstd.read().astype("float64").reshape(-1, 1), _rows(y_grad)
    unit, scaled = _rows(x) * inverse, grad * scale.read().astype("float64")
    rows = inverse * (scaled - unit * (scaled * unit).mean(1, keepdims=True))
    x_grad.write(rows.reshape(x.shape), x.dtype)
    if scale_grad is not None:
        scale_grad.write((grad * unit).sum(0), x.dtype)


def _tables(x: Input, given: Sequence[Input | None], base: float) -> list[np.ndarray]:
    """The sines and the cosines, which broadcast to `x`."""
    (batch, length, _, width), (sin, cos, positions) = x.shape, given
    if sin is None or cos is None:
        angles = np.outer(np.arange(length), base ** (-np.arange(0, width, 2) / width)).repeat(2, 1)
        return [np.sin(angles)[:, None], np.cos(angles)[:, None]]
    require(sin.dtype == cos.dtype == x.dtype, "tables of the input's dtype")
    require(sin.shape == cos.shape, "tables of one shape")
    require(
        sin.shape[-1] == width and (len(sin.shape) == 2 or sin.shape[2:-1] == [1]),
        "tables of [S, D] or [B or 1, S, 1, D]",
    )
    if positions is not None:
        require(
            positions.dtype == "int64" and positions.shape == x.shape[:2], "int64 ids of [B, S]"
        )
        return [_rows(table)[positions.read()][:, :, None] for table in (sin, cos)]
    copies = sin.shape[0] if len(sin.shape) == 4 else 1
    require(copies in (1, batch), "tables of the input's batch size, or of 1")
    if len(_rows(sin)) < copies * length:
        note_unwritten("fused_rotary_position_embedding", "tables of the input's length")
        return [np.full(width, np.nan)] * 2
    return [_rows(table)[: copies * length].reshape(-1, length, 1, width) for table in (sin, cos)]


def _rotate(
    inputs: Sequence[Input | None],
    tables: Sequence[Input | None],
    options: tuple[bool, bool, float],
    outputs: Sequence[Output | None],
    backward: bool,
) -> None:
    in_pairs, time_major, base = options
    require(not time_major, "time_major to be false")
    require(outputs[0] is not None, "its query to want a gradient")
    for x, output in zip(inputs, outputs, strict=True):
        if x is None or output is None:
            continue
        require(len(x.shape) == 4 and x.shape[3] % 2 == 0, "[B, S, N, D] with an even D")
        (sin, cos), values, width = _tables(x, tables, base), x.read().astype(float), x.shape[3]
        index = np.arange(width)
        partner = index ^ 1 if in_pairs else (index + width // 2) % width
        sin = sin * np.where(partner > index, -1, 1)
        turned = (values * sin)[..., partner] if backward else values[..., partner] * sin
        output.write(values * cos + turned, x.dtype)


@kernel("TtttttbbfOOO")
def fused_rotary_position_embedding(*arguments: Input | Output | float | None) -> None:
    inputs, tables, options, outputs = (arguments[n : n + 3] for n in (0, 3, 6, 9))
    _rotate(inputs, tables, options, outputs, backward=False)  # type: ignore[arg-type]


@kernel("tttTttbbfOOO")
def fused_rotary_position_embedding_grad(*arguments: Input | Output | float | None) -> None:
    tables, grads, options, outputs = (arguments[n : n + 3] for n in (0, 3, 6, 9))
    _rotate(grads, tables, options, outputs, backward=True)  # type: ignore[arg-type]


def _own_labels(logits: Input, labels: Input, rank: int) -> np.ndarray:
    """One-hot. The kernel takes every rank's share of the vocabulary to be as wide as its own."""
    require(labels.dtype in ("int32", "int64"), "int32 or int64 labels")
    width = logits.shape[-1]
    return labels.read().reshape(-1, 1) - rank * width == np.arange(width)


@kernel("TTliiOO")
def c_softmax_with_cross_entropy(
    logits: Input,
    labels: Input,
    ignored: int,
    rank: int,
    _ranks: int,
    softmax: Output,
    loss: Output,
) -> None:
    shifted = _rows(logits)
    shifted -= all_reduce(shifted.max(1, keepdims=True), is_max=True)
    picked = np.where(_own_labels(logits, labels, rank), shifted, 0).sum(1, keepdims=True)
    picked, powers = all_reduce(picked, is_max=False), np.exp(shifted)
    total = all_reduce(powers.sum(1, keepdims=True), is_max=False)
    softmax.write((powers / total).reshape(logits.shape), logits.dtype)
    losses = np.where(labels.read().reshape(-1, 1) == ignored, 0, np.log(total) - picked)
    loss.write(losses.reshape(*logits.shape[:-1], 1), logits.dtype)


@kernel("TTTliiO")
def c_softmax_with_cross_entropy_grad(
    softmax: Input, labels: Input, grad: Input, ignored: int, rank: int, _ranks: int, out: Output
) -> None:
    # The source does not say that an ignored row's NaN is cleared, so here it is not.
    weights = grad.read().reshape(-1, 1) * (labels.read().reshape(-1, 1) != ignored)
    slopes = (_rows(softmax) - _own_labels(softmax, labels, rank)) * weights
    out.write(slopes.reshape(softmax.shape), softmax.dtype)


@kernel("TTTO")
def moe_combine(rows: Input, weights: Input, index: Input, y: Output) -> None:
    require(all(len(x.shape) == 2 for x in (rows, weights, index)), "three matrices")
    require(index.dtype == "int32", "an int32 index")
    require(weights.dtype == rows.dtype, "weights of the rows' dtype")
    places = index.read().reshape(weights.shape)
    if places.size and not 0 <= places.min() <= places.max() < rows.shape[0]:
        note_unwritten("moe_combine", "every index to name a row")
        y.write(np.full([len(places), rows.shape[1]], np.nan), rows.dtype)
        return
    # The source does not say that a row of weight 0 is skipped, so here it is not.
    y.write((rows.read()[places] * weights.read().astype(float)[..., None]).sum(1), rows.dtype)


@kernel("TTttbbOO")
def fused_linear_param_grad_add(
    x: Input,
    grad: Input,
    weight_total: Input | None,
    bias_total: Input | None,
    multi_precision: bool,
    has_bias: bool,
    weight_grad: Output | None,
    bias_grad: Output | None,
) -> None:
    require(not multi_precision or x.dtype == "float32", "multi_precision to be false")
    left, right = (for_matmul(_rows(t)) if x.dtype == "float32" else _rows(t) for t in (x, grad))
    for terms, total, output in (
        (left.T.astype(float) @ right, weight_total, weight_grad),
        (_rows(grad).sum(0, float), bias_total, bias_grad if has_bias else None),
    ):
        if output is not None and total is not None:
            require(total.dtype == x.dtype == grad.dtype, "a total of its inputs' dtype")
            terms = terms + total.read()
            total.overwrite(terms)
        if output is not None:
            output.write(terms, x.dtype)
