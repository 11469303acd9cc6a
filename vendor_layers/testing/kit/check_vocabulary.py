"""What is split along the vocabulary: the embedding, the output head and the loss."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers import mpu
from vendor_layers.testing.kit import reference
from vendor_layers.testing.kit.arrays import at_least_float32, rounded, to_array
from vendor_layers.testing.kit.layer_use import assign, build, check_intact, require_kernels, used
from vendor_layers.testing.kit.trial import Finding, Trial

_WIDTH = 256
_WIDE_SHARE = 70_001  # ids past 16 bits, even within a rank's share
_JUNK = {"nan": np.nan, "infinite": np.inf}
_LONG = 1400  # times three tokens


def _vocabulary(trial: Trial, share: int = 8) -> int:
    return share * trial.degree + (trial.variant == "uneven")


def _ids(trial: Trial, count: int, *shape: int) -> np.ndarray:
    """With both ends of each rank's share among them, as far as there is room."""
    ids = np.random.default_rng(trial.next_seed()).integers(0, count, shape)
    shares = [share for share in np.array_split(np.arange(count), trial.degree) if share.size]
    ends = [end for share in shares for end in share[[0, -1]]][: ids.size]
    ids.flat[: len(ends)] = ends
    return ids


def check_embedding(trial: Trial) -> None:
    share, width = {"wide": (_WIDE_SHARE, 2), "long": (600, 130)}.get(trial.variant, (8, 6))
    table = trial.values(_vocabulary(trial, share), width)
    ids = _ids(trial, len(table), 3, _LONG if trial.variant == "long" else 7)
    grad = trial.values(*ids.shape, width)
    layer = build(trial, "VocabParallelEmbedding", trial.dtype, *table.shape)
    parameters = [(layer.weight, trial.share(table, 0))]
    assign(parameters)
    y, gradients = reference.take_rows(table, ids)
    given = trial.tensor(ids, dtype="int32" if trial.variant == "int32" else "int64")
    out = used(trial, layer, given, parameters)
    trial.compare("output", out, y, replicated=True)
    out.backward(trial.tensor(grad))
    trial.compare("weight gradient", layer.weight.grad, trial.share(gradients(grad)[0], 0))
    check_intact(trial, parameters)


def check_loss(trial: Trial) -> None:
    variant = trial.variant
    size = _WIDE_SHARE * trial.degree if variant == "wide" else 5 * _vocabulary(trial)
    smoothing, ignored = (
        0.1 * (variant == "smoothed"),
        1 if variant == "other_ignore_index" else -100,
    )
    shape = 3, {"long": _LONG, "wide": 2}.get(variant, 4)
    logits = trial.values(*shape, size, scale=1000.0 if variant == "large" else 3.0)
    target, grad = _ids(trial, size, *shape), trial.values(*shape)
    target[-1, -1] = ignored
    if variant == "shifted":
        logits = rounded(logits + np.array([-3000, 0, 3000])[:, None, None], trial.dtype)
    elif variant == "masked":  # the whole share of the first rank, if there are more
        hidden = size // max(2, trial.degree)
        logits[1, :, :hidden], target[1] = -np.inf, np.maximum(target[1], hidden)
    elif variant == "ignored_nan":
        logits[-1, -1] = np.nan
    elif variant in _JUNK:
        logits[0, 0, -2] = _JUNK[variant]
    y, gradients = reference.cross_entropy(logits, target, smoothing, ignored)
    given = trial.tensor(trial.share(logits, -1), trained=True)
    options: dict[str, Any] = {"label_smoothing": smoothing, "ignore_index": ignored}
    layer = build(trial, "ParallelCrossEntropy", trial.dtype, **options)
    trial.running = f"{trial.running} on {trial.dtype}{list(given.shape)}"
    out = layer(given, trial.tensor(target, dtype="int64"))
    dtype = at_least_float32(trial.dtype)
    trial.compare("loss", out, y[..., None], replicated=True, dtype=dtype)
    out.backward(trial.tensor(grad[..., None], dtype=dtype))
    if variant not in _JUNK:
        trial.compare("logit gradient", given.grad, trial.share(gradients(grad)[0], -1))
    elif trial.rank == trial.degree - 1 and np.isfinite(to_array(given.grad)).all():
        trial.report(Finding(str(trial.running), ["the gradient of a NaN loss is finite"]))
    trial.expect("cross_entropy_terms")


def _split_parameter(trial: Trial, values: np.ndarray, axis: int) -> Tensor:
    shape = values.shape
    if axis == 0:
        return build(trial, "VocabParallelEmbedding", trial.dtype, *shape).weight
    return build(trial, "ColumnParallelLinear", trial.dtype, *shape, gather_output=False).weight


def check_parallel_matmul(trial: Trial) -> None:
    if trial.is_claimed("parallel_matmul"):
        require_kernels(trial)
    variant, words = trial.variant, trial.variant.split("_")
    share, width = {"wide": (1100, 1030), "long": (8, 8)}.get(variant, (8, _WIDTH))
    table = trial.values(_vocabulary(trial, share), width, scale=width**-0.5)
    leading = {"two_axes": (6,), "long": (_LONG, 3)}.get(variant, (2 * trial.degree, 2))
    x, grad = trial.values(*leading, width), trial.values(*leading, len(table))
    bias = trial.values(len(table)) if "bias" in words else None
    if variant == "nan":
        x[-1, 0, -1] = np.nan
    y, gradients = reference.linear(x, table.T, bias)
    dx, dweight, dbias = gradients(grad)
    input_axis = 0 if variant == "sequence_parallel" else None
    output_axis = None if "gathered" in words else -1
    axis = 1 if "upright" in words else 0
    whole, dwhole = (table.T, dweight) if axis else (table, dweight.T)
    weight = _split_parameter(trial, whole, axis)
    weight.stop_gradient = variant == "frozen_weight"
    parameters = [(weight, trial.share(whole, axis))]
    assign(parameters)
    given = trial.tensor(trial.share(x, input_axis), trained=variant != "frozen_input")
    addend = None if bias is None else trial.tensor(trial.share(bias, 0), trained=True)
    arguments = axis == 0, output_axis is not None
    trial.running = (
        f"parallel_matmul({trial.dtype}{list(given.shape)}, {list(weight.shape)}, "
        f"{arguments[0]}, {arguments[1]}, bias={addend if addend is None else list(addend.shape)})"
    )

    def forward(x: Tensor) -> Tensor:
        is_split = input_axis == 0
        return mpu.parallel_matmul(x, weight, *arguments, bias=addend, sequence_parallel=is_split)

    y, is_whole = trial.share(y, output_axis), output_axis is None
    out = used(trial, forward, given, parameters)
    trial.compare("output", out, y, replicated=is_whole)
    if list(out.shape) == list(y.shape):
        out.backward(trial.tensor(trial.share(grad, output_axis)))
    if variant != "frozen_input":
        trial.compare("input gradient", given.grad, trial.share(dx, input_axis))
    if variant != "frozen_weight":
        trial.compare("weight gradient", weight.grad, trial.share(dwhole, axis))
    if addend is not None:
        trial.compare("bias gradient", addend.grad, trial.share(dbias, 0))
    with paddle.no_grad():
        trial.compare("output without gradients", forward(given), y, replicated=is_whole)
    check_intact(trial, parameters)
    trial.expect("parallel_matmul")
