"""What is split along the vocabulary: the embedding, the output head and the loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers import mpu
from vendor_layers.testing.kit import reference
from vendor_layers.testing.kit.arrays import at_least_float32, rounded, to_array
from vendor_layers.testing.kit.case_run import CaseRun, Finding
from vendor_layers.testing.kit.layer_use import assign, build, check_intact, require_kernels, used

_WIDTH = 256
_WIDE_SHARE = 70_001  # ids past 16 bits, even within a rank's share
_JUNK = {"nan": np.nan, "infinite": np.inf}
_LONG = 1400  # times three tokens
_KERNEL = "parallel_cross_entropy"


def _vocabulary(case_run: CaseRun, share: int = 8) -> int:
    return share * case_run.degree + (case_run.variant == "uneven")


def _ids(case_run: CaseRun, count: int, *shape: int) -> np.ndarray:
    """With both ends of each rank's share among them, as far as there is room."""
    ids = np.random.default_rng(case_run.next_seed()).integers(0, count, shape)
    shares = [share for share in np.array_split(np.arange(count), case_run.degree) if share.size]
    ends = [end for share in shares for end in share[[0, -1]]][: ids.size]
    ids.flat[: len(ends)] = ends
    return ids


def check_embedding(case_run: CaseRun) -> None:
    share, width = {"wide": (_WIDE_SHARE, 2), "long": (600, 130)}.get(case_run.variant, (8, 6))
    table = case_run.values(_vocabulary(case_run, share), width)
    ids = _ids(case_run, len(table), 3, _LONG if case_run.variant == "long" else 7)
    grad = case_run.values(*ids.shape, width)
    layer = build(case_run, "VocabParallelEmbedding", case_run.dtype, *table.shape)
    parameters = [(layer.weight, case_run.share(table, 0))]
    assign(parameters)
    y, gradients = reference.take_rows(table, ids)
    given = case_run.tensor(ids, dtype="int32" if case_run.variant == "int32" else "int64")
    out = used(case_run, layer, given, parameters)
    case_run.compare("output", out, y, replicated=True)
    out.backward(case_run.tensor(grad))
    case_run.compare("weight gradient", layer.weight.grad, case_run.share(gradients(grad)[0], 0))
    check_intact(case_run, parameters)


def _backends_loss(case_run: CaseRun, ignored: int) -> Callable[[Tensor, Tensor], Tensor | None]:
    """Its `parallel_cross_entropy`, with the layer's shapes. None means that it declined."""
    case_run.require_claimed()
    comm = case_run.communicator()

    def loss(logits: Tensor, target: Tensor) -> Tensor | None:
        rows = logits.flatten(0, -2), target.flatten()
        found = case_run.dispatcher.attempt(_KERNEL, *rows, ignored, comm)
        return None if found is None else found.reshape([*target.shape, 1])

    return loss


def check_loss(case_run: CaseRun) -> None:
    """Through the layer, or of the backend's method alone."""
    variant = case_run.variant
    size = _WIDE_SHARE * case_run.degree if variant == "wide" else 5 * _vocabulary(case_run)
    smoothing = 0.1 * (variant == "smoothed")
    ignored = 1 if variant == "other_ignore_index" else -100
    shape = 3, {"long": _LONG, "wide": 2}.get(variant, 4)
    logits = case_run.values(*shape, size, scale=1000.0 if variant == "large" else 3.0)
    target, grad = _ids(case_run, size, *shape), case_run.values(*shape)
    target[-1, -1] = ignored
    if variant == "shifted":
        logits = rounded(logits + np.array([-3000, 0, 3000])[:, None, None], case_run.dtype)
    elif variant == "masked":  # the whole share of the first rank, if there are more
        hidden = size // max(2, case_run.degree)
        logits[1, :, :hidden], target[1] = -np.inf, np.maximum(target[1], hidden)
    elif variant == "ignored_nan":
        logits[-1, -1] = np.nan
    elif variant in _JUNK:
        logits[0, 0, -2] = _JUNK[variant]
    y, gradients = reference.cross_entropy(logits, target, smoothing, ignored)
    given = case_run.tensor(case_run.share(logits, -1), trained=True)
    options: dict[str, Any] = {"label_smoothing": smoothing, "ignore_index": ignored}
    layer: Callable[[Tensor, Tensor], Tensor | None]
    if case_run.subject == _KERNEL:
        layer = _backends_loss(case_run, ignored)
    else:
        layer = build(case_run, "ParallelCrossEntropy", case_run.dtype, **options)
    case_run.running = f"{case_run.running} on {case_run.dtype}{list(given.shape)}"
    before = case_run.dispatcher.calls[_KERNEL]
    out = layer(given, case_run.tensor(target, dtype="int64"))
    if case_run.degree > 1:
        case_run.expect(_KERNEL)
    if out is None:
        return
    if case_run.dispatcher.calls[_KERNEL] == before:
        case_run.expect("cross_entropy_terms")
    dtype = at_least_float32(case_run.dtype)
    case_run.compare("loss", out, y[..., None], replicated=True, dtype=dtype)
    out.backward(case_run.tensor(grad[..., None], dtype=dtype))
    if variant not in _JUNK:
        case_run.compare("logit gradient", given.grad, case_run.share(gradients(grad)[0], -1))
    elif case_run.rank == case_run.degree - 1 and np.isfinite(to_array(given.grad)).all():
        case_run.report(Finding(str(case_run.running), ["the gradient of a NaN loss is finite"]))


def check_parallel_matmul(case_run: CaseRun) -> None:
    if case_run.is_claimed("parallel_matmul"):
        require_kernels(case_run)
    variant, words = case_run.variant, case_run.variant.split("_")
    share, width = {"wide": (1100, 1030), "long": (8, 8)}.get(variant, (8, _WIDTH))
    table = case_run.values(_vocabulary(case_run, share), width, scale=width**-0.5)
    leading = {"two_axes": (6,), "long": (_LONG, 3)}.get(variant, (2 * case_run.degree, 2))
    x, grad = case_run.values(*leading, width), case_run.values(*leading, len(table))
    bias = case_run.values(len(table)) if "bias" in words else None
    if variant == "nan":
        x[-1, 0, -1] = np.nan
    y, gradients = reference.linear(x, table.T, bias)
    dx, dweight, dbias = gradients(grad)
    input_axis = 0 if variant == "sequence_parallel" else None
    output_axis = None if "gathered" in words else -1
    axis = 1 if "upright" in words else 0
    whole, dwhole = (table.T, dweight) if axis else (table, dweight.T)
    owner = "ColumnParallelLinear" if axis else "VocabParallelEmbedding"
    options = {"gather_output": False} if axis else {}
    weight = build(case_run, owner, case_run.dtype, *whole.shape, **options).weight
    weight.stop_gradient = variant == "frozen_weight"
    parameters = [(weight, case_run.share(whole, axis))]
    assign(parameters)
    given = case_run.tensor(case_run.share(x, input_axis), trained=variant != "frozen_input")
    addend = None if bias is None else case_run.tensor(case_run.share(bias, 0), trained=True)
    arguments = axis == 0, output_axis is not None
    case_run.running = (
        f"parallel_matmul({case_run.dtype}{list(given.shape)}, {list(weight.shape)}, "
        f"{arguments[0]}, {arguments[1]}, bias={addend if addend is None else list(addend.shape)})"
    )

    def forward(x: Tensor) -> Tensor:
        is_split = input_axis == 0
        return mpu.parallel_matmul(x, weight, *arguments, bias=addend, sequence_parallel=is_split)

    y, is_whole = case_run.share(y, output_axis), output_axis is None
    out = used(case_run, forward, given, parameters)
    case_run.compare("output", out, y, replicated=is_whole)
    if list(out.shape) == list(y.shape):
        out.backward(case_run.tensor(case_run.share(grad, output_axis)))
    if variant != "frozen_input":
        case_run.compare("input gradient", given.grad, case_run.share(dx, input_axis))
    if variant != "frozen_weight":
        case_run.compare("weight gradient", weight.grad, case_run.share(dwhole, axis))
    if addend is not None:
        case_run.compare("bias gradient", addend.grad, case_run.share(dbias, 0))
    with paddle.no_grad():
        case_run.compare("output without gradients", forward(given), y, replicated=is_whole)
    check_intact(case_run, parameters)
    case_run.expect("parallel_matmul")
